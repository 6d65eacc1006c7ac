"""A client's half of a private set intersection: Diffie-Hellman on P-256, by x-coordinates alone.

A value is hashed to a point, which its owner multiplies by a secret number. A few clients each
multiply that by a key of their own, and the owner divides its number out of each result and hashes
them together. Equal values so get equal tokens, and making the token of a guess takes every key.
"""

import hashlib
import hmac
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from cryptography.hazmat.primitives.asymmetric import ec

from unalike.data.table.names import canonical

_CURVE = ec.SECP256R1()
_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551


@dataclass(frozen=True)
class Blinder:
    """Points are in hexadecimal. With no `secret`, as in a simulation, they are plain hashes."""

    secret: bytes | None = field(default=None, repr=False)

    def shuffled(self, column: str, values: Iterable[str]) -> list[str]:
        """In an order that is the same each time, and says nothing of the values."""
        if self.secret is None:
            return list(values)
        return sorted(values, key=lambda value: self._derived("order", column, canonical(value)))

    def blind(self, column: str, values: Iterable[str]) -> list[str]:
        points = (self._point(column, canonical(value)) for value in values)
        return self._times(self._number("blind"), points)

    def key(self, points: Iterable[str]) -> list[str]:
        return self._times(self._number("key"), points)

    def tokens(self, keyed: Sequence[Iterable[str]]) -> list[str]:
        """`keyed` has this client's points as each holder of a key returned them."""
        inverse = pow(self._number("blind"), -1, _ORDER)
        unblinded = zip(*(self._times(inverse, points) for points in keyed), strict=True)
        return [_hashed("token", *points)[:32] for points in unblinded]

    def _derived(self, *use: str) -> bytes:
        return hmac.digest(self.secret or b"", json.dumps(["survey", *use]).encode(), "sha512")

    def _number(self, use: str) -> int:
        return int.from_bytes(self._derived(use)) % (_ORDER - 1) + 1

    def _point(self, column: str, value: str) -> str:
        hashes = (_hashed("point", column, value, attempt) for attempt in count())
        return next(x for x in hashes if self.secret is None or is_point(x))

    def _times(self, number: int, points: Iterable[str]) -> list[str]:
        if self.secret is None:
            return list(points)
        key = ec.derive_private_key(number, _CURVE)
        return [key.exchange(ec.ECDH(), _decoded(point)).hex() for point in points]


def is_point(x: str) -> bool:
    with suppress(ValueError):
        return _decoded(x) is not None
    return False


def _decoded(x: str) -> ec.EllipticCurvePublicKey:
    """Either of the two points with this x, whose multiples have the same x too."""
    return ec.EllipticCurvePublicKey.from_encoded_point(_CURVE, b"\2" + bytes.fromhex(x))


def _hashed(*parts: str | int) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
