"""Files that are whole or absent, whenever the process dies."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from unalike.core.errors import InputError
from unalike.wire.durable import sync, sync_folder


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


def damaged(path: str | Path) -> InputError:
    return InputError(f"{path} is missing or damaged. Restore it, or run again.")
