"""The coordinator's half of a secure sum: in one round trip, or in four stages."""

import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from Crypto.Protocol.SecretSharing import Shamir

from unalike.aggregation.secure import ciphers, specs
from unalike.aggregation.secure.ciphers import (
    KEY_BYTES,
    PRINT_BYTES,
    SEALED_BYTES,
    SEED_BYTES,
    KeyPair,
)
from unalike.aggregation.secure.fixed_point import MOST_CLIENTS, Ring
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
from unalike.aggregation.secure.vector import TensorSpec, Vector
from unalike.core.channels import Channel, Channels
from unalike.core.errors import InputError
from unalike.core.messages import Message, Tensors
from unalike.disclosure.declarations import SECURE_CHANNEL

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


class OneTripSum:
    """A sum that needs every vector, of the clients that `channels` names with public `keys`."""

    def __init__(
        self,
        keys: Mapping[str, str],
        channels: Mapping[str, Channels],
        room: list[TensorSpec],
        min_clients: int,
    ) -> None:
        self.channels, self._keys, self._vector = channels, keys, Vector(room)
        self._label = secrets.token_hex(16)
        # Keys are random, so their order is one that nobody chose, and that lasts the run.
        self._ordered = sorted(keys[name] for name in channels)
        self._nodes = {key: node for node, key in enumerate(self._ordered)}
        self._graph = graph_for(len(channels)).with_at_least(min_clients - 1)
        # Only its form is used, so it takes no memory.
        like = torch.zeros((), dtype=torch.int64).expand(self._vector.length + 1)
        self.reply: Channels = {SECURE_CHANNEL: Channel({"vector": like}, "sum")}

    def group(self, name: str) -> dict[str, Any]:
        """What `SiteKey.masked` takes at this client."""
        own = self._keys[name]
        near = (self._ordered[node] for node in self._graph.neighbourhood(self._nodes[own]))
        neighbours, room = [key for key in near if key != own], self._vector.specs
        return {"sum": self._label, "key": own, "neighbours": neighbours, "entries": room}

    def add(self, replies: Iterable[Message]) -> Sums:
        """Raises TooFew unless they are everyone's."""
        total = np.zeros(self._vector.length + 1, np.int64)
        for reply in replies:
            total += reply[SECURE_CHANNEL]["vector"].numpy()
        if total[-1]:
            raise TooFew("the masks of a secure sum did not cancel, as a site's vector is lacking")
        return _decode_sums(self._vector, total[:-1], self.channels, list(self.channels))


def secure_sum(converse: Converse, channels: Mapping[str, Channels], min_clients: int) -> Sums:
    """Reduce the replies of the clients that `channels` names, as `Inbox` would, in four stages.

    A client that is silent or whose reply is malformed has dropped out. Raises `TooFew`.
    """
    if len(channels) > MOST_CLIENTS:
        raise InputError(
            f"A secure sum takes at most {MOST_CLIENTS:,} clients, and {len(channels):,} were "
            "asked. Lower schedule.fraction."
        )
    require_clients(len(channels), max(min_clients, 1))
    staged = _StagedSum(converse, channels, min_clients)
    vector, keys = staged.gather_keys()
    sealed, prints = staged.gather_shares(keys)
    total, survivors = staged.add_vectors(vector, sealed)
    for node, seed in staged.recover_seeds(prints, survivors).items():
        if node in survivors:
            ciphers.add_own_mask(total, seed, -1)
            continue
        # The masks that a dropout would have added cancel those that its neighbours did add.
        pairing = KeyPair(seed)
        for other in survivors.intersection(staged.graph.neighbourhood(node)):
            ciphers.add_pair_mask(total, pairing.secret_with(keys[other][:KEY_BYTES]), node, other)
    summed = {staged.names[node] for node in survivors}
    return _decode_sums(vector, total, channels, [name for name in channels if name in summed])


def _decode_sums(
    vector: Vector, total: Ring, channels: Mapping[str, Channels], clients: list[str]
) -> Sums:
    """From a `total` whose masks are gone."""
    arrays, weight = vector.decode(total)
    reduced: Message = {channel: {} for own in channels.values() for channel in own}
    for spec, array in arrays.items():
        values, dtype = torch.from_numpy(array), getattr(torch, spec.dtype)
        values = values if dtype.is_floating_point else values.round()
        tensor = values.to(dtype, copy=True, memory_format=torch.contiguous_format)
        reduced[spec.channel][spec.name] = tensor
    return Sums(reduced, weight, clients)


class _StagedSum:
    """The clients in random order, and the four exchanges with them."""

    def __init__(
        self, converse: Converse, channels: Mapping[str, Channels], min_clients: int
    ) -> None:
        self._converse, self._channels = converse, channels
        self.names = secrets.SystemRandom().sample(list(channels), len(channels))
        self.graph = graph_for(len(channels))
        self._needed = self.graph.needed(min_clients)

    def gather_keys(self) -> tuple[Vector, dict[int, bytes]]:
        declared = specs.gather_declared(self._channels.values())
        probe = KeyPair(secrets.token_bytes(SEED_BYTES))
        keys, announced = {}, {}
        everyone = range(len(self.names))
        for node, reply in self._ask(KEYS, everyone, lambda node: {"seat": torch.tensor(node)}):
            with suppress(ValueError):
                keys[node] = as_bytes(reply["keys"])
                # A bad key that was passed on would make all its neighbours decline.
                probe.secret_with(keys[node][:KEY_BYTES])
                probe.secret_with(keys[node][KEY_BYTES:])
                own = self._channels[self.names[node]]
                announced[node] = specs.check_announced(as_bytes(reply["entries"]), own)
        room, nodes = specs.agree(declared, announced)
        return Vector(room), {node: keys[node] for node in nodes}

    def gather_shares(
        self, keys: Mapping[int, bytes]
    ) -> tuple[dict[int, list[bytes]], dict[int, list[bytes]]]:
        """Each dealer's sealed shares and their fingerprints, in the order of its neighbourhood."""

        def question(node: int) -> Tensors:
            return {"keys": as_table(map(keys.get, self.graph.neighbourhood(node)), 2 * KEY_BYTES)}

        sealed, prints = {}, {}
        for node, reply in self._ask(SHARES, keys, question):
            sealed[node], prints[node] = as_rows(reply["sealed"]), as_rows(reply["prints"])
        return sealed, prints

    def add_vectors(
        self, vector: Vector, sealed: Mapping[int, list[bytes]]
    ) -> tuple[Ring, set[int]]:
        room = as_tensor(specs.dump(vector.specs))

        def question(node: int) -> Tensors:
            rows = (
                sealed[dealer][self.graph.place(node, of=dealer)] if dealer in sealed else None
                for dealer in self.graph.neighbourhood(node)
            )
            return {"sealed": as_table(rows, SEALED_BYTES), "entries": room}

        total, survivors = np.zeros(vector.length, dtype=np.int64), set()
        for node, reply in self._ask(MASKED, sealed, question):
            total += reply["vector"].numpy()
            survivors.add(node)
        return total, survivors

    def recover_seeds(
        self, prints: Mapping[int, list[bytes]], survivors: set[int]
    ) -> dict[int, bytes]:
        """Each survivor's own seed, and the pair seed of each dealer that then dropped out."""
        shares: dict[int, list[tuple[int, bytes]]] = {dealer: [] for dealer in prints}
        for node, reply in self._ask(UNMASK, survivors, lambda node: {}):
            for dealer, share in zip(self.graph.neighbourhood(node), as_rows(reply["shares"])):
                if dealer in prints:
                    place = self.graph.place(node, of=dealer)
                    both = prints[dealer][place]
                    expected = both[:PRINT_BYTES] if dealer in survivors else both[PRINT_BYTES:]
                    if ciphers.fingerprint(share) == expected:
                        shares[dealer].append((place + 1, share))
        threshold = self.graph.threshold
        require_clients(min(map(len, shares.values())), threshold, "holders of one client's shares")
        return {dealer: Shamir.combine(some[:threshold]) for dealer, some in shares.items()}

    def _ask(
        self, stage: str, nodes: Collection[int], question: Callable[[int], Tensors]
    ) -> Iterator[tuple[int, Tensors]]:
        """The first reply of each node, if well formed. Nothing is asked of too few."""
        require_clients(len(nodes), self._needed)
        left = torch.zeros(len(self.names), dtype=torch.bool)
        left[list(nodes)] = True
        waiting = dict(sorted((self.names[node], node) for node in nodes))
        asked = {
            name: {SECURE_CHANNEL: {"left": left} | question(node)}
            for name, node in waiting.items()
        }
        form = reply_form(stage, next(iter(asked.values()))[SECURE_CHANNEL])
        for name, reply in self._converse(stage, asked):
            node = waiting.pop(name, None)
            if node is not None and has_form(reply, form):
                yield node, reply[SECURE_CHANNEL]


def require_clients(left: int, needed: int, who: str = "clients") -> None:
    if left < needed:
        raise TooFew(f"too few {who} for a secure sum: {left} left, and {needed} needed")
