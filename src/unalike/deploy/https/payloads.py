"""What both sides agree on: the version, the limits, and how a task or a reply is framed.

Each is a payload: a small JSON head, and a body of any size that never has to fit in memory.
"""

import hashlib
import io
import json
import math
import os
import re
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

from unalike.core.errors import printable
from unalike.core.files import writing

# Both the largest body that stays in memory and the unit of streaming: 500 of them are 33 MB.
PIECE = 1 << 16
Piece = bytes | bytearray | memoryview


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


class Body:
    """Bytes in memory, or in the file `path`, which goes when the body is garbage collected."""

    def __init__(self, content: bytes | Path, size: int, sha256: str) -> None:
        self.size = size
        self.sha256 = sha256
        self.path = content if isinstance(content, Path) else None
        self._held = content if isinstance(content, bytes) else b""
        if self.path:
            weakref.finalize(self, _remove, self.path, os.getpid())

    @classmethod
    def of(cls, pieces: Iterable[Piece], spool: Path) -> "Body":
        """The pieces end to end, hashed once, and in a file under `spool` if they are large."""
        with BodyWriter(spool) as writer:
            for piece in pieces:
                writer.add(piece)
            return writer.seal()

    def open(self) -> BinaryIO:
        return self.path.open("rb") if self.path else io.BytesIO(self._held)

    def read(self) -> bytes:
        return self.path.read_bytes() if self.path else self._held

    def pieces(self) -> Iterator[bytes]:
        with self.open() as file:
            while piece := file.read(PIECE):
                yield piece

    def __repr__(self) -> str:
        return f"Body(size={self.size}, sha256={self.sha256!r})"


EMPTY = Body(b"", 0, hashlib.sha256().hexdigest())


class BodyWriter:
    """Builds a body from pieces. Unless it is sealed, it leaves nothing behind."""

    def __init__(self, spool: Path) -> None:
        self.size = 0
        self._spool = spool
        self._hash = hashlib.sha256()
        self._held = bytearray()
        self._file: BinaryIO | None = None
        self._path: Path | None = None

    def add(self, piece: Piece) -> None:
        self.size += memoryview(piece).nbytes
        self._hash.update(piece)
        if self.size <= PIECE:
            self._held += piece
            return
        if self._file is None:
            self._spool.mkdir(parents=True, exist_ok=True)
            descriptor, name = tempfile.mkstemp(".body", dir=self._spool)
            self._file, self._path = os.fdopen(descriptor, "wb"), Path(name)
        with writing(self._spool):
            self._file.writelines([self._held, piece])
        self._held.clear()

    def seal(self) -> Body:
        if self._file:
            with writing(self._spool):
                self._file.close()
        body = Body(self._path or bytes(self._held), self.size, self._hash.hexdigest())
        self._path = None
        return body

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file and self._path:
            # On a full disk, closing fails just as the write did.
            with suppress(OSError):
                self._file.close()
            self._path.unlink(missing_ok=True)


def empty_spool(spool: Path) -> None:
    """Remove the bodies that a killed process left."""
    spool.mkdir(parents=True, exist_ok=True)
    for path in spool.glob("*.body"):
        path.unlink(missing_ok=True)


def _remove(path: Path, owner: int) -> None:
    # A forked worker collects its copy of a body that the parent still needs.
    if os.getpid() == owner:
        with suppress(OSError):
            path.unlink()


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
        pieces = self.body.pieces()
        # One write carries the whole of a small message.
        yield self.text + next(pieces, b"")
        yield from pieces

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


def describe_excess(part: str, size: int, most: int) -> str:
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
