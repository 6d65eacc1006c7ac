"""What both sides agree on: the version, the limits, and how a head and a body are framed."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from unalike.deploy.https.bodies import Body, Filling

VERSION = 1
HEAD_LIMIT = 1 << 20
# A larger body is offered before it is sent, so that a refusal costs no upload.
OFFER_ABOVE = 1 << 20
# Seconds. A poll ends well within the minute of silence that proxies commonly allow.
LONGEST_POLL = 25
SILENCE = 60
# The `fault` of a site that cannot read the state that a task names.
STATE_LOST = "its state is lost"

PROTOCOL = "Unalike-Protocol"
SITE = "Unalike-Site"
TASK = "Unalike-Task"
RETRIES = "Unalike-Retries"
LOG = "Unalike-Log"
LABEL = ("Unalike-Head-Size", "Unalike-Head-Sha256", "Unalike-Body-Size", "Unalike-Body-Sha256")

Head = dict[str, Any]


class Damaged(Exception):
    """The bytes that came are not those that were announced."""


class Malformed(ValueError):
    """A head that is too large, or is not a JSON object."""


class PayloadHeader(NamedTuple):
    """What a message announces of itself, ahead of its bytes."""

    head_size: int
    head_sha256: str
    size: int
    sha256: str

    @classmethod
    def read(cls, headers: Mapping[str, str]) -> "PayloadHeader":
        """The label in `headers`, whose keys are in lower case."""
        values = [headers.get(name.lower(), "") for name in LABEL]
        for name, value in zip(LABEL, values):
            if not re.fullmatch("[0-9]{1,18}" if "Size" in name else "[0-9a-f]{64}", value):
                raise Damaged(f"The header {name} is missing or malformed.")
        return cls(int(values[0]), values[1], int(values[2]), values[3])

    def headers(self) -> dict[str, str]:
        return dict(zip(LABEL, map(str, self)))

    @property
    def length(self) -> int:
        return self.head_size + self.size


class Payload(NamedTuple):
    """A task or a reply. On the wire it is `text`, the head as JSON, and then the body."""

    head: Head
    text: bytes
    body: Body
    label: PayloadHeader

    @classmethod
    def of(cls, head: Head, body: Body) -> "Payload":
        try:
            text = json.dumps(head, allow_nan=False, separators=(",", ":")).encode()
        except ValueError as error:
            raise Malformed(f"The head is not JSON: {error}. Send null instead.") from None
        if len(text) > HEAD_LIMIT:
            raise Malformed(oversized("head", len(text), HEAD_LIMIT))
        label = PayloadHeader(len(text), hashlib.sha256(text).hexdigest(), body.size, body.sha256)
        return cls(dict(head), text, body, label)

    def pieces(self) -> Iterator[bytes]:
        pieces = self.body.pieces()
        # One write carries the whole of a small message.
        yield self.text + next(pieces, b"")
        yield from pieces

    def headers(self) -> dict[str, str]:
        return self.label.headers() | {
            "Content-Type": "application/octet-stream",
            "Content-Length": str(self.label.length),
        }


class Arrival:
    """A parcel on its way in, held to its label."""

    def __init__(self, label: PayloadHeader, spool: Path) -> None:
        if label.head_size > HEAD_LIMIT:
            raise Damaged(oversized("head", label.head_size, HEAD_LIMIT))
        self._label = label
        self._text = bytearray()
        self._filling = Filling(spool)

    def add(self, piece: bytes) -> None:
        lacking = self._label.head_size - len(self._text)
        if self._filling.size + len(piece) - lacking > self._label.size:
            raise Damaged(f"More came than the {self._label.length:,} bytes announced.")
        self._text += piece[:lacking]
        self._filling.add(memoryview(piece)[lacking:])

    def seal(self) -> Payload:
        text, body = bytes(self._text), self._filling.seal()
        if (length := len(text) + body.size) != self._label.length:
            raise Damaged(f"Only {length:,} of {self._label.length:,} bytes came.")
        if self._label != (len(text), hashlib.sha256(text).hexdigest(), body.size, body.sha256):
            raise Damaged("The bytes do not have the SHA-256 that was announced.")
        return Payload(_parsed(text), text, body, self._label)

    def __enter__(self) -> "Arrival":
        return self

    def __exit__(self, *_: object) -> None:
        self._filling.__exit__()


def oversized(part: str, size: int, most: int) -> str:
    return f"The {part} has {size:,} bytes, and at most {most:,} are allowed."


def _parsed(text: bytes) -> Head:
    try:
        head = json.loads(text.decode(), parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError):
        head = None
    if not isinstance(head, dict):
        raise Malformed("The head is not a JSON object in UTF-8 with finite numbers.")
    return head


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
