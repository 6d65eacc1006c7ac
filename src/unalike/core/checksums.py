"""A CRC-32 in the metadata of a safetensors file, to show damage on the disk.

It has a fixed place, so a file is checked with no parsing. It covers all but that place.
"""

import zlib
from collections.abc import Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open

Bytes = bytes | bytearray | memoryview

_OPENING = b'{"__metadata__":{"crc32":"'
# Its last byte stands for the header's own brace. It adds 40, which keeps the tensors aligned.
_FIELD = _OPENING + b'%08x"}    %s'
_ADDED = len(_FIELD % (0, b""))
_COVERED = 8 + _ADDED + 1
_NO_TENSORS = (8).to_bytes(8, "little") + b"{}      "


def with_checksum(pieces: Sequence[Bytes]) -> list[Bytes]:
    """The same file with a checksum. The first of `pieces` holds at least the whole header."""
    first, *rest = pieces if pieces and len(pieces[0]) else [_NO_TENSORS]
    length = (int.from_bytes(first[:8], "little") + _ADDED).to_bytes(8, "little")
    covered, crc = [memoryview(first)[9:], *rest], zlib.crc32(length)
    for piece in covered:
        crc = zlib.crc32(piece, crc)
    field = _FIELD % (crc, b" " if first is _NO_TENSORS else b",")
    return [length + field, *covered]


def verified(content: bytearray) -> memoryview:
    """The file as `with_checksum` was given it, in the same memory. Raises ValueError.

    A file without a checksum is returned as it is.
    """
    view = memoryview(content)
    if not content.startswith(_OPENING, 8):
        return view
    length = int.from_bytes(view[:8], "little") - _ADDED
    crc = zlib.crc32(view[_COVERED:], zlib.crc32(view[:8]))
    if length < 0 or not _matches(view[:_COVERED], crc):
        raise ValueError("the checksum does not match")
    view[_ADDED:_COVERED] = length.to_bytes(8, "little") + b"{"
    return view[_ADDED:]


def is_sound(path: str | Path) -> bool:
    """Whether the file is there and matches its checksum. Without one, only its form is judged."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            start = file.read(_COVERED)
            length, crc = int.from_bytes(start[:8], "little"), zlib.crc32(start[:8])
            if not start.startswith(_OPENING, 8):
                with safe_open(path, "numpy") as older:
                    return older.metadata() is None
            while block := file.read(1 << 20):
                crc = zlib.crc32(block, crc)
    except (FileNotFoundError, SafetensorError):
        return False
    return length > _ADDED and _matches(start, crc)


def _matches(start: Bytes, crc: int) -> bool:
    return start[8:] in (_FIELD % (crc, b","), _FIELD % (crc, b" "))
