"""A client's half of the secure sum of four stages, which survives dropouts."""

import secrets

import torch
from Crypto.Protocol.SecretSharing import Shamir
from torch import Tensor

from unalike.aggregation.secure import ciphers, specs
from unalike.aggregation.secure.ciphers import (
    KEY_BYTES,
    PRINT_BYTES,
    SEALED_BYTES,
    SEED_BYTES,
    KeyPair,
)
from unalike.aggregation.secure.fixed_point import MOST_CLIENTS, WIDE
from unalike.aggregation.secure.graph import graph_for
from unalike.aggregation.secure.stages import as_bytes, as_rows, as_table, as_tensor
from unalike.aggregation.secure.vector import Vector, terms_of
from unalike.core.channels import Channels, check_reply
from unalike.core.messages import Message, Tensors, digest
from unalike.disclosure.declarations import SECURE_CHANNEL, STAGES


class Declined(Exception):
    """The client will not answer. The text gives the reason, and none of the client's numbers."""


class Masker:
    """One client's half of one sum. It holds secrets: keep it in memory, and use it once."""

    def __init__(
        self, name: str, reply: Message, weight: float, channels: Channels, min_clients: int
    ) -> None:
        check_reply(reply, channels)
        self.name = name
        self._weight, self._min_clients = weight, min_clients
        self._terms = terms_of(reply, weight, channels)
        self._announcement = specs.announce(reply, channels)
        # The server may recover the first seed or the second, and never the third.
        self._own_seed = secrets.token_bytes(SEED_BYTES)
        self._pair_seed = secrets.token_bytes(SEED_BYTES)
        self._seal_seed = secrets.token_bytes(SEED_BYTES)
        self._answered: list[str] = []
        self._left: list[Tensor] = []
        self._own_shares: list[bytes] = []

    def answer(self, stage: str, message: Message) -> Message:
        """The same question always gets the same answer. Raises `Declined`."""
        if stage not in STAGES[: len(self._answered) + 1]:
            raise Declined("the stages of the secure sum were asked out of order")
        step = STAGES.index(stage)
        try:
            question = message[SECURE_CHANNEL]
            asked = digest(question)
            # In the last stage, this is what keeps the server from both shares of one peer.
            if step < len(self._answered) and asked != self._answered[step]:
                raise Declined(f"{stage} was asked twice, with other content")
            self._check_left(step, question)
            reply = (self._keys, self._shares, self._masked, self._unmask)[step](question)
        except (KeyError, ValueError, TypeError, OverflowError) as error:
            raise Declined(f"the question {stage} is malformed: {error}") from error
        if step == len(self._answered):
            self._answered.append(asked)
            self._left.append(question["left"].clone())
        return {SECURE_CHANNEL: reply}

    def _check_left(self, step: int, question: Tensors) -> None:
        left = question["left"]
        if left.dtype != torch.bool or left.dim() != 1 or not 0 < len(left) <= MOST_CLIENTS:
            raise ValueError("it does not mark the clients that are left")
        if step == 0:
            node = question["seat"]
            if node.dtype != torch.int64 or node.dim() or not 0 <= node < len(left):
                raise ValueError("it gives no seat")
            self._graph, self._node = graph_for(len(left)), int(node)
            self._neighbourhood = self._graph.neighbourhood(self._node)
        elif left.shape != self._left[0].shape or (left & ~self._left[step - 1]).any():
            raise Declined("it was told of clients that had dropped out or never took part")
        if not left[self._node]:
            raise Declined("it was told that it had dropped out")
        count, needed = int(left.sum()), self._graph.needed(self._min_clients)
        if count < needed:
            raise Declined(f"{count} clients are left in the secure sum, and {needed} are needed")
        near, needed = int(left[self._neighbourhood].sum()), self._graph.threshold
        if near < needed:
            raise Declined(f"{near} holders of its shares are left, and {needed} are needed")

    def _keys(self, question: Tensors) -> Tensors:
        # Declining now spares the others the recovery of this client's masks.
        if not WIDE.holds(self._weight):
            raise Declined("its weight is out of the secure sum's range")
        for term in self._terms:
            if not term.in_range():
                raise Declined(
                    f"{term.spec.name!r} on channel {term.spec.channel!r} is out of the secure "
                    f"sum's range: times its weight, it must be finite and below "
                    f"{term.spec.code.limit:.1e} in size"
                )
        if len(self._announcement) > specs.MOST_ANNOUNCED_BYTES:
            raise Declined("it has too many tensors of undeclared form for a secure sum")
        keys = KeyPair(self._pair_seed).public + KeyPair(self._seal_seed).public
        return {"keys": as_tensor(keys), "entries": as_tensor(self._announcement)}

    def _shares(self, question: Tensors) -> Tensors:
        keys = self._neighbours_rows(question, "keys", 2 * KEY_BYTES)
        pairing, sealing = KeyPair(self._pair_seed), KeyPair(self._seal_seed)
        self._pair_secrets = {s: pairing.secret_with(k[:KEY_BYTES]) for s, k in keys.items()}
        self._seal_secrets = {s: sealing.secret_with(k[KEY_BYTES:]) for s, k in keys.items()}
        if not self._own_shares:
            own, pair = self._split(self._own_seed), self._split(self._pair_seed)
            self._own_shares = [one + other for one, other in zip(own, pair)]
        sealed = (
            ciphers.seal(both, self._seal_secrets[node], self._node, node) if node in keys else None
            for node, both in zip(self._neighbourhood, self._own_shares)
        )
        prints = (
            ciphers.fingerprint(both[:SEED_BYTES]) + ciphers.fingerprint(both[SEED_BYTES:])
            for both in self._own_shares
        )
        return {
            "sealed": as_table(sealed, SEALED_BYTES),
            "prints": as_table(prints, 2 * PRINT_BYTES),
        }

    def _masked(self, question: Tensors) -> Tensors:
        sealed = self._neighbours_rows(question, "sealed", SEALED_BYTES)
        form = Vector(specs.parse(as_bytes(question["entries"])))
        vector = form.encode(self._terms, self._weight)
        ciphers.add_own_mask(vector, self._own_seed, 1)
        for node in sealed:
            ciphers.add_pair_mask(vector, self._pair_secrets[node], self._node, node)
        # Shares that do not open are passed over: the dealer's other holders may be enough.
        self._held = {
            node: ciphers.unseal(text, self._seal_secrets[node], node, self._node)
            for node, text in sealed.items()
        }
        self._held[self._node] = self._own_shares[self._neighbourhood.index(self._node)]
        return {"vector": torch.from_numpy(vector)}

    def _unmask(self, question: Tensors) -> Tensors:
        """A share of each survivor's own seed, and of each dropout's pair seed."""
        survived = question["left"].numpy()
        shares = {
            node: both[:SEED_BYTES] if survived[node] else both[SEED_BYTES:]
            for node, both in self._held.items()
            if both
        }
        return {"shares": as_table(map(shares.get, self._neighbourhood), SEED_BYTES)}

    def _split(self, seed: bytes) -> list[bytes]:
        return [
            share
            for _, share in Shamir.split(self._graph.threshold, len(self._neighbourhood), seed)
        ]

    def _neighbours_rows(self, question: Tensors, name: str, width: int) -> dict[int, bytes]:
        table, left = question[name], question["left"].numpy()
        if table.dtype != torch.uint8 or table.shape != (len(self._neighbourhood), width):
            raise ValueError(f"{name!r} has the wrong form")
        rows = zip(self._neighbourhood, as_rows(table))
        return {node: row for node, row in rows if left[node] and node != self._node}
