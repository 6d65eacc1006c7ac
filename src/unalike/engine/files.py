"""Files that are whole or absent, whenever the process dies."""

import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from unalike.core.errors import InputError
from unalike.wire.durable import sync, sync_folder

_CHECKSUM = b'{"crc32": "%08x",'
_CHECKSUM_SIZE = len(_CHECKSUM % 0)


def replace_file(path: Path, content: bytes, durable: bool = True) -> None:
    """A `durable` file is on the disk before it takes the name, and so survives a power cut too."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.part")
    with draft.open("wb") as file:
        file.write(content)
        if durable:
            file.flush()
            sync(file.fileno())
    draft.replace(path)
    if durable:
        sync_folder(path.parent)


def flush(paths: Iterable[Path]) -> None:
    """Force these files to the disk, and their names."""
    paths = list(paths)
    for path in paths:
        with path.open("r+b") as file:
            sync(file.fileno())
    for folder in {path.parent for path in paths}:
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
