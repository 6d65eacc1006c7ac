"""Named tensors as safetensors files, from PyTorch or from NumPy. It does not import PyTorch.

The safetensors package reads whatever may be malformed. Writing is done here, for three reasons.
The package sorts the tensors, and their order decides how sums over them round. It copies them,
which holds a large model twice. And it builds each header anew, so that it takes ten times as long
for a message of six small tensors, of which a round may carry thousands.

A CRC-32 in the metadata shows damage on the disk. It has a fixed place, so a file is checked with
no parsing. It covers all but that place.
"""

import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from unalike.core.errors import InputError, quoted
from unalike.core.files import damaged, replacing

Bytes = bytes | bytearray | memoryview
Framework = Literal["numpy", "torch"]
Source = bytes | Path
"""A file's content, or where it is. No bytes at all stand for no tensors."""

_NAMES = {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_NAMES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)} | {"U8": "uint8", "BOOL": "bool"}
TORCH_DTYPES = _NAMES | {"BF16": "bfloat16"}
"""The types that the engine computes with, by their code in a header."""
_NUMPY_DTYPES = _NAMES | {f"U{bits}": f"uint{bits}" for bits in (16, 32, 64)}
CODES = {f"torch.{name}": code for code, name in TORCH_DTYPES.items()}
CODES |= {name: code for code, name in _NUMPY_DTYPES.items()}


class HeaderEntry(NamedTuple):
    """One tensor. Its bytes are `begin:end` of the whole file."""

    key: str
    code: str
    shape: tuple[int, ...]
    begin: int
    end: int


def pieces(tensors: Mapping[str, Any]) -> list[Bytes]:
    """The file, in pieces that share the tensors' memory."""
    if not tensors:
        return []
    forms = tuple((key, tensor.dtype, tensor.shape) for key, tensor in tensors.items())
    return [write_header(forms), *map(raw_bytes, tensors.values())]


@lru_cache(maxsize=256)
def write_header(forms: tuple[tuple[str, Any, tuple[int, ...]], ...]) -> bytes:
    """For tensors of these keys, types and shapes, whose `raw_bytes` follow in this order."""
    header, offset = {}, 0
    for key, dtype, shape in forms:
        if (code := CODES.get(str(dtype))) is None:
            raise InputError(f"{quoted(key)} is {dtype}, which cannot be stored. Make it float32.")
        end = offset + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": code, "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text if header else b""


def raw_bytes(tensor: Any) -> memoryview:
    """The memory of a contiguous tensor or array on the CPU, and otherwise a copy."""
    if not isinstance(tensor, (np.ndarray, np.generic)):
        if tensor.itemsize == 2:
            # NumPy has no bfloat16.
            tensor = tensor.view(import_module("torch").int16)
        tensor = tensor.numpy(force=True)
    return tensor.ravel().data


def header_of(source: Bytes | Path) -> bytes:
    if not isinstance(source, Path):
        return bytes(source[: 8 + int.from_bytes(source[:8], "little")])
    with source.open("rb") as file:
        start = file.read(8)
        return start + file.read(int.from_bytes(start, "little"))


def parse_header(header: bytes) -> list[HeaderEntry]:
    """In the order of writing, which the package does not keep."""
    start = len(header)
    return [
        HeaderEntry(key, e["dtype"], tuple(e["shape"]), *(start + at for at in e["data_offsets"]))
        for key, e in json.loads(header[8:] or "{}").items()
        if key != "__metadata__"
    ]


def read_forms(source: Source) -> dict[str, tuple[np.dtype[Any], tuple[int, ...]]]:
    """Each array's type and shape. Raises ValueError."""
    with _opened(source, "numpy"):
        entries = parse_header(header_of(source))
        return {entry.key: (np.dtype(_NUMPY_DTYPES[entry.code]), entry.shape) for entry in entries}


def read(source: Source, framework: Framework = "numpy") -> Iterator[tuple[str, Any]]:
    """A tensor at a time, in the order of writing. A file is mapped. Raises ValueError."""
    with _opened(source, framework) as get_tensor:
        for entry in parse_header(header_of(source)):
            yield entry.key, get_tensor(entry.key)


def load_arrays(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size and not is_sound(path):
            raise damaged(path)
        return dict(read(path))
    except (FileNotFoundError, ValueError):
        raise damaged(path) from None


def save_arrays(path: Path, arrays: Mapping[str, Any], checksum: bool = False) -> None:
    """The file is whole or absent after a kill or a power cut."""
    with replacing(path) as file:
        file.writelines(with_checksum(pieces(arrays)) if checksum else pieces(arrays))


@contextmanager
def _opened(source: Source, framework: Framework) -> Iterator[Callable[[str], Any]]:
    """Once the package has checked every type, shape and offset."""
    try:
        if isinstance(source, Path) and source.stat().st_size:
            with safe_open(source, framework) as file:
                yield file.get_tensor
        else:
            content = source.read_bytes() if isinstance(source, Path) else source
            tensors = import_module(f"safetensors.{framework}").load(content) if content else {}
            yield tensors.__getitem__
    except (SafetensorError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(str(error)[:200]) from None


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
