"""What both sides agree on: the version, the limits, and how a task or a reply is framed.

Each is a payload: a small JSON head, and a body of any size that never has to fit in memory.
"""

import hashlib
import json
import math
import os
import re
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any, NamedTuple, Self

from unalike.core.errors import printable
from unalike.core.files import writing

# Both the largest body that stays in memory and the unit of streaming: 500 of them are 33 MB.
PIECE = 1 << 16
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
Piece = bytes | bytearray | memoryview


@dataclass(frozen=True, eq=False)
class Body:
    """Bytes in memory, or in the file `path`, which goes when the body is garbage collected."""

    size: int
    sha256: str
    held: bytes = field(default=b"", repr=False)
    path: Path | None = None

    @classmethod
    def of(cls, pieces: Iterable[Piece], spool: Path) -> "Body":
        """The pieces end to end, hashed once, and in a file under `spool` if they are large."""
        with BodyWriter(spool) as writer:
            for piece in pieces:
                writer.add(piece)
            return writer.seal()

    def read(self) -> bytes:
        return self.path.read_bytes() if self.path else self.held


EMPTY = Body(0, hashlib.sha256().hexdigest())


class BodyWriter:
    """Builds a body from pieces. Unless it is sealed, it leaves nothing behind."""

    def __init__(self, spool: Path) -> None:
        self._spool, self.size = spool, 0
        self._hash, self._held = hashlib.sha256(), bytearray()
        self._file: IO[bytes] | None = None

    def add(self, piece: Piece) -> None:
        self.size += memoryview(piece).nbytes
        self._hash.update(piece)
        if self.size <= PIECE:
            self._held += piece
            return
        if self._file is None:
            self._spool.mkdir(parents=True, exist_ok=True)
            self._file = NamedTemporaryFile(suffix=".body", dir=self._spool, delete=False)  # noqa: SIM115
        with writing(self._spool):
            self._file.writelines([self._held, piece])
        self._held.clear()

    def seal(self) -> Body:
        path = Path(self._file.name) if self._file else None
        body = Body(self.size, self._hash.hexdigest(), bytes(self._held), path)
        if self._file:
            with writing(self._spool):
                self._file.close()
            weakref.finalize(body, _remove, self._file.name, os.getpid())
            self._file = None
        return body

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            # On a full disk, closing fails just as the write did.
            with suppress(OSError):
                self._file.close()
            _remove(self._file.name, os.getpid())


def empty_spool(spool: Path) -> None:
    """Remove the bodies that a killed process left."""
    spool.mkdir(parents=True, exist_ok=True)
    for path in spool.glob("*.body"):
        path.unlink(missing_ok=True)


def _remove(path: str, owner: int) -> None:
    # A forked worker collects its copy of a body that the parent still needs.
    if os.getpid() == owner:
        with suppress(OSError):
            Path(path).unlink()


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
    header: PayloadHeader

    @classmethod
    def of(cls, head: Head, body: Body) -> "Payload":
        try:
            text = json.dumps(head, allow_nan=False, separators=(",", ":")).encode()
        except ValueError as error:
            raise Malformed(f"The head is not JSON: {error}. Send null instead.") from None
        if len(text) > HEAD_LIMIT:
            raise Malformed(describe_excess("head", len(text), HEAD_LIMIT))
        header = PayloadHeader(len(text), hashlib.sha256(text).hexdigest(), body.size, body.sha256)
        return cls(dict(head), text, body, header)

    def pieces(self) -> Iterator[bytes]:
        # One write carries the whole of a small message.
        yield self.text + self.body.held
        if self.body.path:
            with self.body.path.open("rb") as file:
                while piece := file.read(PIECE):
                    yield piece

    def headers(self) -> dict[str, str]:
        return self.header.headers() | {
            "Content-Type": "application/octet-stream",
            "Content-Length": str(self.header.length),
        }


class PayloadReader(BodyWriter):
    """Takes a payload's bytes as they arrive, and holds them to what its header announced."""

    def __init__(self, header: PayloadHeader, spool: Path) -> None:
        if header.head_size > HEAD_LIMIT:
            raise Damaged(describe_excess("head", header.head_size, HEAD_LIMIT))
        super().__init__(spool)
        self._header, self._text = header, bytearray()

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
        with suppress(ValueError, RecursionError):
            head = json.loads(text.decode(), parse_float=_parse_float, parse_constant=_parse_float)
            if isinstance(head, dict):
                return Payload(head, text, body, self._header)
        raise Malformed("The head is not a JSON object in UTF-8 with finite numbers.")


def read_error(status: int, content: bytes) -> tuple[str, str]:
    """A refusal's word for programs, and its message for people."""
    try:
        record = json.loads(content)
        return str(record["error"]), printable(str(record["message"])[:4000])
    except (ValueError, KeyError, TypeError, RecursionError):
        return "", f"HTTP status {status}"


def describe_excess(part: str, size: int, most: int) -> str:
    return f"The {part} has {size:,} bytes, and at most {most:,} are allowed."


def _parse_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
