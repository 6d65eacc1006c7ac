"""The server's half of a secure sum."""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from Crypto.Protocol.SecretSharing import Shamir

from unalike.aggregation.masking.fixed_point import MOST_CLIENTS, Ring
from unalike.aggregation.masking.vector import Vector
from unalike.aggregation.secure import ciphers, entries
from unalike.aggregation.secure.ciphers import (
    KEY_BYTES,
    PRINT_BYTES,
    SEALED_BYTES,
    SEED_BYTES,
    KeyPair,
)
from unalike.aggregation.secure.entries import message_of
from unalike.aggregation.secure.graph import graph_for
from unalike.aggregation.secure.stages import (
    KEYS,
    MASKED,
    SHARES,
    UNMASK,
    as_bytes,
    as_rows,
    as_table,
    as_tensor,
    has_form,
    reply_form,
)
from unalike.core.channels import Channels
from unalike.core.errors import InputError
from unalike.core.messages import Message, Tensors
from unalike.disclosure.declarations import CHANNEL

Converse = Callable[[str, Mapping[str, Message]], Iterable[tuple[str, Message]]]
"""Puts one stage's question to the named clients, and yields the replies of those that answer."""


@dataclass(frozen=True)
class Sums:
    """Each channel's mean or sum, the total weight, and the clients whose input is in them."""

    reduced: Message
    weight: float
    clients: list[str]


class TooFew(Exception):
    """Too many clients dropped out. No client's input was revealed."""


def secure_sum(converse: Converse, channels: Mapping[str, Channels], least: int) -> Sums:
    """Reduce the replies of the clients that `channels` names, as `Inbox` would.

    A client that is silent or whose reply is malformed has dropped out. Raises `TooFew`.
    """
    if len(channels) > MOST_CLIENTS:
        raise InputError(
            f"A secure sum takes at most {MOST_CLIENTS:,} clients, and {len(channels):,} were "
            "asked. Lower schedule.fraction."
        )
    require(len(channels), max(least, 1))
    table = _Table(converse, channels, least)
    vector, keys = table.gather_keys()
    sealed, prints = table.gather_shares(keys)
    total, survivors = table.add_vectors(vector, sealed)
    for seat, seed in table.recover_seeds(prints, survivors).items():
        if seat in survivors:
            ciphers.add_own_mask(total, seed, -1)
            continue
        # The masks that a dropout would have added cancel those that its neighbours did add.
        pairing = KeyPair(seed)
        for other in survivors.intersection(table.graph.circle(seat)):
            ciphers.add_pair_mask(total, pairing.secret_with(keys[other][:KEY_BYTES]), seat, other)
    summed = {table.names[seat] for seat in survivors}
    return sums_of(vector, total, channels, [name for name in channels if name in summed])


def sums_of(
    vector: Vector, total: Ring, channels: Mapping[str, Channels], clients: list[str]
) -> Sums:
    """From a `total` whose masks are gone."""
    arrays, weight = vector.decode(total)
    reduced = message_of(arrays)
    declared = (channel for own in channels.values() for channel in own)
    return Sums({channel: reduced.get(channel, {}) for channel in declared}, weight, clients)


class _Table:
    """The clients in their seats, and the four exchanges with them."""

    def __init__(self, converse: Converse, channels: Mapping[str, Channels], least: int) -> None:
        self._converse, self._channels = converse, channels
        self.names = secrets.SystemRandom().sample(list(channels), len(channels))
        self.graph = graph_for(len(channels))
        self._needed = self.graph.needed(least)

    def gather_keys(self) -> tuple[Vector, dict[int, bytes]]:
        declared = entries.declared_by(self._channels.values())
        probe = KeyPair(secrets.token_bytes(SEED_BYTES))
        keys, announced = {}, {}
        everyone = range(len(self.names))
        for seat, reply in self._ask(KEYS, everyone, lambda seat: {"seat": torch.tensor(seat)}):
            with suppress(ValueError):
                keys[seat] = as_bytes(reply["keys"])
                # A bad key that was passed on would make all its neighbours decline.
                probe.secret_with(keys[seat][:KEY_BYTES])
                probe.secret_with(keys[seat][KEY_BYTES:])
                own = self._channels[self.names[seat]]
                announced[seat] = entries.announced(as_bytes(reply["entries"]), own)
        room, seats = entries.agreed(declared, announced)
        return Vector(room), {seat: keys[seat] for seat in seats}

    def gather_shares(
        self, keys: Mapping[int, bytes]
    ) -> tuple[dict[int, list[bytes]], dict[int, list[bytes]]]:
        """Each dealer's sealed shares and their fingerprints, in the order of its circle."""

        def question(seat: int) -> Tensors:
            return {"keys": as_table(map(keys.get, self.graph.circle(seat)), 2 * KEY_BYTES)}

        sealed, prints = {}, {}
        for seat, reply in self._ask(SHARES, keys, question):
            sealed[seat], prints[seat] = as_rows(reply["sealed"]), as_rows(reply["prints"])
        return sealed, prints

    def add_vectors(
        self, vector: Vector, sealed: Mapping[int, list[bytes]]
    ) -> tuple[Ring, set[int]]:
        room = as_tensor(entries.written(vector.entries))

        def question(seat: int) -> Tensors:
            rows = (
                sealed[dealer][self.graph.place(seat, of=dealer)] if dealer in sealed else None
                for dealer in self.graph.circle(seat)
            )
            return {"sealed": as_table(rows, SEALED_BYTES), "entries": room}

        total, survivors = np.zeros(vector.length, dtype=np.int64), set()
        for seat, reply in self._ask(MASKED, sealed, question):
            total += reply["vector"].numpy()
            survivors.add(seat)
        return total, survivors

    def recover_seeds(
        self, prints: Mapping[int, list[bytes]], survivors: set[int]
    ) -> dict[int, bytes]:
        """Each survivor's own seed, and the pair seed of each dealer that then dropped out."""
        shares: dict[int, list[tuple[int, bytes]]] = {dealer: [] for dealer in prints}
        for seat, reply in self._ask(UNMASK, survivors, lambda seat: {}):
            for dealer, share in zip(self.graph.circle(seat), as_rows(reply["shares"])):
                if dealer in prints:
                    place = self.graph.place(seat, of=dealer)
                    both = prints[dealer][place]
                    expected = both[:PRINT_BYTES] if dealer in survivors else both[PRINT_BYTES:]
                    if ciphers.fingerprint(share) == expected:
                        shares[dealer].append((place + 1, share))
        threshold = self.graph.threshold
        require(min(map(len, shares.values())), threshold, "holders of one client's shares")
        return {dealer: Shamir.combine(some[:threshold]) for dealer, some in shares.items()}

    def _ask(
        self, stage: str, seats: Collection[int], question: Callable[[int], Tensors]
    ) -> Iterator[tuple[int, Tensors]]:
        """The first reply of each seat, if well formed. Nothing is asked of too few."""
        require(len(seats), self._needed)
        left = torch.zeros(len(self.names), dtype=torch.bool)
        left[list(seats)] = True
        waiting = dict(sorted((self.names[seat], seat) for seat in seats))
        asked = {name: {CHANNEL: {"left": left} | question(seat)} for name, seat in waiting.items()}
        form = reply_form(stage, next(iter(asked.values()))[CHANNEL])
        for name, reply in self._converse(stage, asked):
            seat = waiting.pop(name, None)
            if seat is not None and has_form(reply, form):
                yield seat, reply[CHANNEL]


def require(left: int, needed: int, who: str = "clients") -> None:
    if left < needed:
        raise TooFew(f"too few {who} for a secure sum: {left} left, and {needed} needed")
