"""The secure sum that survives dropouts. A client's half is `Masker`, the server's `secure_sum`.

| Stage    | The question holds                          | The reply holds                        |
|----------|---------------------------------------------|----------------------------------------|
| `KEYS`   | `left`, and the client's `seat`             | two public `keys`, announced `entries` |
| `SHARES` | `left`, and the neighbours' `keys`          | `sealed` shares, and their `prints`    |
| `MASKED` | `left`, shares `sealed` for it, `entries`   | the masked `vector`                    |
| `UNMASK` | `left`                                      | one of its two `shares` of each peer   |

`seat` is the client's node in the graph, and `left` marks the nodes that have answered so far.
A table has a row for each client of its neighbourhood, with zeros where nothing is to be said.
"""

import hashlib
import math
import secrets
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import numpy as np
import torch
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

from unalike.aggregation.secure import vector
from unalike.aggregation.secure.graph import graph_for
from unalike.aggregation.secure.sums import Sums, decode_sums, require_clients
from unalike.aggregation.secure.vector import Ring, Vector
from unalike.core.channels import Channels, check_reply
from unalike.core.errors import InputError
from unalike.core.messages import Message, Tensors, digest
from unalike.disclosure.declarations import SECURE_CHANNEL, STAGES

KEYS, SHARES, MASKED, UNMASK = STAGES
SEED_BYTES = 16
"""Keys are derived from seeds, which halves what must be split into shares."""
KEY_BYTES = 32
PRINT_BYTES = 16
SEALED_BYTES = 2 * SEED_BYTES + 16

_HEADER_BYTES = 256
_ZEROS = memoryview(bytes(8 * vector.MASK_PIECE))
# Every key seals one text or makes one mask, so the nonces can be fixed.
_NONCE, _COUNTER = bytes(12), bytes(16)

Form = Mapping[str, tuple[torch.dtype, tuple[int, ...]]]
Converse = Callable[[str, Mapping[str, Message]], Iterable[tuple[str, Message]]]
"""Puts one stage's question to the named clients, and yields the replies of those that answer."""
_Tables = dict[int, list[bytes]]


def reply_form(stage: str, question: Tensors) -> Form:
    """The tensors of a reply. `entries` may be shorter."""
    rows = graph_for(len(question["left"])).neighbours + 1
    if stage == KEYS:
        return {
            "keys": (torch.uint8, (2 * KEY_BYTES,)),
            "entries": (torch.uint8, (vector.MOST_ANNOUNCED_BYTES,)),
        }
    if stage == SHARES:
        return {
            "sealed": (torch.uint8, (rows, SEALED_BYTES)),
            "prints": (torch.uint8, (rows, 2 * PRINT_BYTES)),
        }
    if stage == MASKED:
        length = Vector(vector.parse_specs(as_bytes(question["entries"]))).length
        return {"vector": (torch.int64, (length,))}
    return {"shares": (torch.uint8, (rows, SEED_BYTES))}


def most_reply_bytes(stage: str, message: Message) -> int:
    """An upper bound on the encoded size of an honest reply to this question."""
    form = reply_form(stage, message[SECURE_CHANNEL]).values()
    return _HEADER_BYTES + sum(dtype.itemsize * math.prod(shape) for dtype, shape in form)


def has_form(reply: Message, form: Form) -> bool:
    if reply.keys() != {SECURE_CHANNEL} or reply[SECURE_CHANNEL].keys() != form.keys():
        return False
    for name, (dtype, shape) in form.items():
        tensor = reply[SECURE_CHANNEL][name]
        shorter = name == "entries" and tensor.dim() == 1 and len(tensor) < shape[0]
        if tensor.dtype != dtype or not (tensor.shape == shape or shorter):
            return False
    return True


def as_tensor(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, dtype=np.uint8).copy())


def as_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def as_table(rows: Iterable[bytes | None], width: int) -> Tensor:
    return as_tensor(b"".join(row or bytes(width) for row in rows)).view(-1, width)


def as_rows(table: Tensor) -> list[bytes]:
    return [row.tobytes() for row in table.numpy()]


class KeyPair:
    def __init__(self, seed: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(_derive(seed, "key pair"))
        self.public = self._private.public_key().public_bytes_raw()

    def secret_with(self, public: bytes) -> bytes:
        """Raises ValueError for a key of low order, with which the secret would be known to all."""
        return self._private.exchange(X25519PublicKey.from_public_bytes(public))


def add_own_mask(masked: Ring, seed: bytes, sign: int) -> None:
    _add_stream(masked, _derive(seed, "own mask"), sign)


def add_pair_mask(masked: Ring, secret: bytes, node: int, other: int) -> None:
    """Add the mask of `node`, which cancels the one that `other` adds."""
    key = _derive(secret, f"mask of {min(node, other)} and {max(node, other)}")
    _add_stream(masked, key, 1 if node < other else -1)


def seal(shares: bytes, secret: bytes, dealer: int, holder: int) -> bytes:
    return _cipher(secret, dealer, holder).encrypt(_NONCE, shares, None)


def unseal(text: bytes, secret: bytes, dealer: int, holder: int) -> bytes | None:
    try:
        return _cipher(secret, dealer, holder).decrypt(_NONCE, text, None)
    except InvalidTag:
        return None


def fingerprint(share: bytes) -> bytes:
    """By this the server knows a true share. One false share would spoil the whole sum."""
    return hashlib.sha256(b"unalike share" + share).digest()[:PRINT_BYTES]


def _cipher(secret: bytes, dealer: int, holder: int) -> ChaCha20Poly1305:
    return ChaCha20Poly1305(_derive(secret, f"shares from {dealer} to {holder}"))


def _derive(secret: bytes, purpose: str) -> bytes:
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=f"unalike {purpose}".encode()).derive(secret)


def _add_stream(masked: Ring, key: bytes, sign: int) -> None:
    stream = Cipher(algorithms.AES(key), modes.CTR(_COUNTER)).encryptor()
    vector.add_mask(masked, lambda _, size: stream.update(_ZEROS[:size]), sign)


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
        self._terms = vector.terms_of(reply, weight, channels)
        self._announcement = vector.announce_specs(reply, channels)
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
        if left.dtype != torch.bool or left.dim() != 1 or not 0 < len(left) <= vector.MOST_CLIENTS:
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
        if not vector.WIDE.holds(self._weight):
            raise Declined("its weight is out of the secure sum's range")
        for term in self._terms:
            if not term.in_range():
                raise Declined(
                    f"{term.spec.name!r} on channel {term.spec.channel!r} is out of the secure "
                    f"sum's range: times its weight, it must be finite and below "
                    f"{term.spec.code.limit:.1e} in size"
                )
        if len(self._announcement) > vector.MOST_ANNOUNCED_BYTES:
            raise Declined("it has too many tensors of undeclared form for a secure sum")
        keys = KeyPair(self._pair_seed).public + KeyPair(self._seal_seed).public
        return {"keys": as_tensor(keys), "entries": as_tensor(self._announcement)}

    def _shares(self, question: Tensors) -> Tensors:
        keys = self._neighbours_rows(question, "keys", 2 * KEY_BYTES)
        pairing, sealing = KeyPair(self._pair_seed), KeyPair(self._seal_seed)
        self._pair_secrets = {s: pairing.secret_with(k[:KEY_BYTES]) for s, k in keys.items()}
        self._seal_secrets = {s: sealing.secret_with(k[KEY_BYTES:]) for s, k in keys.items()}
        if not self._own_shares:
            split = partial(Shamir.split, self._graph.threshold, len(self._neighbourhood))
            shares = zip(split(self._own_seed), split(self._pair_seed))
            self._own_shares = [own + pair for (_, own), (_, pair) in shares]
        sealed = (
            seal(both, self._seal_secrets[node], self._node, node) if node in keys else None
            for node, both in zip(self._neighbourhood, self._own_shares)
        )
        prints = (
            fingerprint(both[:SEED_BYTES]) + fingerprint(both[SEED_BYTES:])
            for both in self._own_shares
        )
        return {
            "sealed": as_table(sealed, SEALED_BYTES),
            "prints": as_table(prints, 2 * PRINT_BYTES),
        }

    def _masked(self, question: Tensors) -> Tensors:
        sealed = self._neighbours_rows(question, "sealed", SEALED_BYTES)
        form = Vector(vector.parse_specs(as_bytes(question["entries"])))
        masked = form.encode(self._terms, self._weight)
        add_own_mask(masked, self._own_seed, 1)
        for node in sealed:
            add_pair_mask(masked, self._pair_secrets[node], self._node, node)
        # Shares that do not open are passed over: the dealer's other holders may be enough.
        self._held = {
            node: unseal(text, self._seal_secrets[node], node, self._node)
            for node, text in sealed.items()
        }
        self._held[self._node] = self._own_shares[self._neighbourhood.index(self._node)]
        return {"vector": torch.from_numpy(masked)}

    def _unmask(self, question: Tensors) -> Tensors:
        """A share of each survivor's own seed, and of each dropout's pair seed."""
        survived = question["left"].numpy()
        shares = {
            node: both[:SEED_BYTES] if survived[node] else both[SEED_BYTES:]
            for node, both in self._held.items()
            if both
        }
        return {"shares": as_table(map(shares.get, self._neighbourhood), SEED_BYTES)}

    def _neighbours_rows(self, question: Tensors, name: str, width: int) -> dict[int, bytes]:
        table, left = question[name], question["left"].numpy()
        if table.dtype != torch.uint8 or table.shape != (len(self._neighbourhood), width):
            raise ValueError(f"{name!r} has the wrong form")
        rows = zip(self._neighbourhood, as_rows(table))
        return {node: row for node, row in rows if left[node] and node != self._node}


def secure_sum(converse: Converse, channels: Mapping[str, Channels], min_clients: int) -> Sums:
    """Reduce the replies of the clients that `channels` names, as `Inbox` would, in four stages.

    A client that is silent or whose reply is malformed has dropped out. Raises `TooFew`.
    """
    if len(channels) > vector.MOST_CLIENTS:
        raise InputError(
            f"A secure sum takes at most {vector.MOST_CLIENTS:,} clients, and {len(channels):,} "
            "were asked. Lower schedule.fraction."
        )
    require_clients(len(channels), max(min_clients, 1))
    staged = _StagedSum(converse, channels, min_clients)
    form, keys = staged.gather_keys()
    sealed, prints = staged.gather_shares(keys)
    total, survivors = staged.add_vectors(form, sealed)
    for node, seed in staged.recover_seeds(prints, survivors).items():
        if node in survivors:
            add_own_mask(total, seed, -1)
            continue
        # The masks that a dropout would have added cancel those that its neighbours did add.
        pairing = KeyPair(seed)
        for other in survivors.intersection(staged.graph.neighbourhood(node)):
            add_pair_mask(total, pairing.secret_with(keys[other][:KEY_BYTES]), node, other)
    summed = {staged.names[node] for node in survivors}
    return decode_sums(form, total, channels, [name for name in channels if name in summed])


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
        declared = vector.gather_declared(self._channels.values())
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
                announced[node] = vector.check_announced(as_bytes(reply["entries"]), own)
        room, nodes = vector.agree_on_specs(declared, announced)
        return Vector(room), {node: keys[node] for node in nodes}

    def gather_shares(self, keys: Mapping[int, bytes]) -> tuple[_Tables, _Tables]:
        """Each dealer's sealed shares and their fingerprints, in the order of its neighbourhood."""

        def question(node: int) -> Tensors:
            return {"keys": as_table(map(keys.get, self.graph.neighbourhood(node)), 2 * KEY_BYTES)}

        sealed, prints = {}, {}
        for node, reply in self._ask(SHARES, keys, question):
            sealed[node], prints[node] = as_rows(reply["sealed"]), as_rows(reply["prints"])
        return sealed, prints

    def add_vectors(self, form: Vector, sealed: _Tables) -> tuple[Ring, set[int]]:
        room = as_tensor(vector.dump_specs(form.specs))

        def question(node: int) -> Tensors:
            rows = (
                sealed[dealer][self.graph.place(node, of=dealer)] if dealer in sealed else None
                for dealer in self.graph.neighbourhood(node)
            )
            return {"sealed": as_table(rows, SEALED_BYTES), "entries": room}

        total, survivors = np.zeros(form.length, dtype=np.int64), set()
        for node, reply in self._ask(MASKED, sealed, question):
            total += reply["vector"].numpy()
            survivors.add(node)
        return total, survivors

    def recover_seeds(self, prints: _Tables, survivors: set[int]) -> dict[int, bytes]:
        """Each survivor's own seed, and the pair seed of each dealer that then dropped out."""
        shares: dict[int, list[tuple[int, bytes]]] = {dealer: [] for dealer in prints}
        for node, reply in self._ask(UNMASK, survivors, lambda node: {}):
            for dealer, share in zip(self.graph.neighbourhood(node), as_rows(reply["shares"])):
                if dealer in prints:
                    place = self.graph.place(node, of=dealer)
                    both = prints[dealer][place]
                    expected = both[:PRINT_BYTES] if dealer in survivors else both[PRINT_BYTES:]
                    if fingerprint(share) == expected:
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
