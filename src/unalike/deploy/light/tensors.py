"""Safetensors in NumPy, a tensor at a time, so that a large model is never held twice."""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from unalike.core.checksums import is_sound, with_checksum
from unalike.core.errors import InputError, quoted
from unalike.core.files import damaged, replacing
from unalike.deploy.light.trainer import Array

Forms = Mapping[str, tuple[np.dtype[np.generic], tuple[int, ...]]]

_TYPES = {f"F{8 * n}": np.dtype(f"<f{n}") for n in (2, 4, 8)}
_TYPES |= {f"I{8 * n}": np.dtype(f"<i{n}") for n in (1, 2, 4, 8)}
_TYPES |= {f"U{8 * n}": np.dtype(f"<u{n}") for n in (1, 2, 4, 8)} | {"BOOL": np.dtype("?")}
_CODES = {dtype: code for code, dtype in _TYPES.items()}


def forms(file: BinaryIO) -> Forms:
    """Each tensor's type and shape, in the order of the data. Raises ValueError."""
    if not (size := file.seek(0, os.SEEK_END)):
        return {}
    file.seek(0)
    length, found, offset = int.from_bytes(file.read(8), "little"), {}, 0
    try:
        header = json.loads(file.read(min(length, size)))
        names = (key for key in header if key != "__metadata__")
        for key in sorted(names, key=lambda key: header[key]["data_offsets"]):
            dtype, shape = _TYPES[header[key]["dtype"]], tuple(header[key]["shape"])
            end = offset + math.prod(shape) * dtype.itemsize
            if header[key]["data_offsets"] != [offset, end] or end < offset:
                raise ValueError("the offsets do not fit the shapes")
            found[key], offset = (dtype, shape), end
    except (KeyError, TypeError) as error:
        raise ValueError(f"the header cannot be read at {error}") from None
    if 8 + length + offset != size:
        raise ValueError("the length is not the header's")
    return found


def read(file: BinaryIO) -> Iterator[tuple[str, Array]]:
    for key, (dtype, shape) in forms(file).items():
        array = np.empty(shape, dtype)
        file.readinto(_raw(array))  # type: ignore[attr-defined]
        yield key, array


def pieces(declared: Forms, arrays: Iterable[Array]) -> Iterator[bytes | memoryview]:
    """A file of the `arrays`, whose forms are `declared`. With none, it is empty."""
    header, offset = {}, 0
    for key, (dtype, shape) in declared.items():
        if dtype not in _CODES:
            raise InputError(f"The weight {quoted(key)} is {dtype}. Let get() give it as float32.")
        end = offset + math.prod(shape) * dtype.itemsize
        header[key] = {"dtype": _CODES[dtype], "shape": list(shape), "data_offsets": [offset, end]}
        offset = end
    if header:
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        yield len(text).to_bytes(8, "little") + text
        yield from map(_raw, arrays)


def whole(arrays: Mapping[str, Array]) -> Iterator[bytes | memoryview]:
    return pieces({key: (own.dtype, own.shape) for key, own in arrays.items()}, arrays.values())


def load(path: Path) -> dict[str, Array]:
    try:
        if path.stat().st_size and not is_sound(path):
            raise damaged(path)
        with path.open("rb") as file:
            return dict(read(file))
    except (FileNotFoundError, ValueError):
        raise damaged(path) from None


def save(path: Path, arrays: Mapping[str, Array], checksum: bool = False) -> None:
    """Whole or absent after a kill or a power cut."""
    with replacing(path, path.with_name(f".{path.name}.part")) as file:
        file.writelines(with_checksum([*whole(arrays)]) if checksum else whole(arrays))


def digest(arrays: Mapping[str, Array]) -> str:
    """As every run's digest: of names, types, shapes and values, in the order of the names."""
    summed = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        summed.update(json.dumps([name, _CODES[array.dtype], list(array.shape)]).encode())
        summed.update(_raw(array))
    return summed.hexdigest()


def _raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
