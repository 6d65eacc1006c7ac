"""What both sides agree on: the version, the limits, and how a head and a body are framed."""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from unalike.core.errors import printable
from unalike.deploy.https.bodies import Body, BodyWriter, Piece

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
ANNOUNCED = ("Unalike-Head-Size", "Unalike-Head-Sha256", "Unalike-Body-Size", "Unalike-Body-Sha256")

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
        values = [headers.get(name, "") for name in ANNOUNCED]
        for name, value in zip(ANNOUNCED, values):
            if not re.fullmatch("[0-9]{1,18}" if "Size" in name else "[0-9a-f]{64}", value):
                raise Damaged(f"The header {name} is missing or malformed.")
        return cls(int(values[0]), values[1], int(values[2]), values[3])

    def headers(self) -> dict[str, str]:
        return dict(zip(ANNOUNCED, map(str, self)))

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


class PayloadReader(BodyWriter):
    """Takes a payload's bytes as they arrive, and holds them to what its header announced."""

    def __init__(self, header: PayloadHeader, spool: Path) -> None:
        if header.head_size > HEAD_LIMIT:
            raise Damaged(oversized("head", header.head_size, HEAD_LIMIT))
        super().__init__(spool)
        self._header = header
        self._text = bytearray()

    def add(self, piece: Piece) -> None:
        lacking = self._header.head_size - len(self._text)
        if self.size + len(piece) - lacking > self._header.size:
            raise Damaged(f"More came than the {self._header.length:,} bytes announced.")
        self._text += piece[:lacking]
        super().add(memoryview(piece)[lacking:])

    def finish(self) -> Payload:
        text, body = bytes(self._text), self.seal()
        if (length := len(text) + body.size) != self._header.length:
            raise Damaged(f"Only {length:,} of {self._header.length:,} bytes came.")
        if self._header != (len(text), hashlib.sha256(text).hexdigest(), body.size, body.sha256):
            raise Damaged("The bytes do not have the SHA-256 that was announced.")
        return Payload(_parse_head(text), text, body, self._header)


def read_error(status: int, content: bytes) -> tuple[str, str]:
    """A refusal's word for programs, and its message for people."""
    try:
        record = json.loads(content)
        return str(record["error"]), printable(str(record["message"])[:4000])
    except (ValueError, KeyError, TypeError, RecursionError):
        return "", f"HTTP status {status}"


def oversized(part: str, size: int, most: int) -> str:
    return f"The {part} has {size:,} bytes, and at most {most:,} are allowed."


def _parse_head(text: bytes) -> Head:
    try:
        head = json.loads(text.decode(), parse_float=_parse_finite, parse_constant=_parse_finite)
    except (ValueError, RecursionError):
        head = None
    if not isinstance(head, dict):
        raise Malformed("The head is not a JSON object in UTF-8 with finite numbers.")
    return head


def _parse_finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
