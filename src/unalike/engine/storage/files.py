"""Files that are whole or absent, whenever the process dies."""

import json
import os
import zlib
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, BinaryIO

from unalike.core.errors import InputError
from unalike.core.files import replacing, sync, sync_folder, writing

_CHECKSUM = b'{"crc32": "%08x",'
_CHECKSUM_SIZE = len(_CHECKSUM % 0)


def replaced(path: Path, durable: bool = True) -> AbstractContextManager[BinaryIO]:
    """A file to write in pieces. See `replacing`."""
    return replacing(path, path.with_name(f".{path.name}.{os.getpid()}.part"), durable=durable)


def replace_file(path: Path, content: bytes, durable: bool = True) -> None:
    with replaced(path, durable) as file:
        file.write(content)


def flush(paths: Iterable[Path]) -> None:
    """Force these files to the disk, and their names."""
    paths = list(paths)
    for path in paths:
        with writing(path), path.open("r+b") as file:
            sync(file.fileno())
    for folder in {path.parent for path in paths}:
        with writing(folder):
            sync_folder(folder)


def write_json(path: Path, value: Any, durable: bool = True) -> None:
    replace_file(path, json_line(value, indent=1), durable)


def json_line(value: Any, indent: int | None = None) -> bytes:
    return json.dumps(value, indent=indent, allow_nan=False).encode() + b"\n"


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise damaged(path) from error


def write_checked_json(path: Path, fields: dict[str, Any], durable: bool = True) -> None:
    """The first key is a checksum of the bytes after it: a changed digit leaves valid JSON."""
    rest = json_line(fields)[1:]
    replace_file(path, _CHECKSUM % zlib.crc32(rest) + rest, durable)


def read_checked_json(path: Path) -> dict[str, Any]:
    """A file without a checksum is taken as it is."""
    content = path.read_bytes()
    try:
        fields = dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise damaged(path) from error
    expected = _CHECKSUM % zlib.crc32(content[_CHECKSUM_SIZE:])
    if fields.pop("crc32", None) is not None and not content.startswith(expected):
        raise damaged(path)
    return fields


def damaged(path: str | Path) -> InputError:
    if "checkpoints" in Path(path).parts:
        return InputError(f"{path} is missing or damaged. Restore it, or try `unalike resume`.")
    return InputError(f"{path} is missing or damaged. Restore it, or run again.")
