"""Bodies: bytes of any size, which never have to fit in memory."""

import hashlib
import io
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

from unalike.core.files import writing

# Both the largest body that stays in memory and the unit of streaming: 500 of them are 33 MB.
PIECE = 1 << 16
Piece = bytes | bytearray | memoryview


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
