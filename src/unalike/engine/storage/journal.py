"""A JSON Lines file that only grows, and that a resume cuts back to its checkpoint."""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from unalike.core.errors import InputError
from unalike.core.files import json_line, writing


@dataclass
class Journal:
    """The writer. `size` is the file's bytes, and `crc` their CRC-32."""

    path: Path
    size: int
    crc: int

    @classmethod
    def open(cls, path: Path, size: int | None = None) -> Self:
        """Keep the first `size` bytes, or by default every whole line."""
        with path.open("a+b") as file:
            if size is None:
                size = path.read_bytes().rfind(b"\n") + 1
            if file.tell() < size:
                raise InputError(f"{path} has been cut short. Restore it, or run again.")
            file.truncate(size)
        return cls(path, size, compute_crc(path, size) or 0)

    def append(self, record: dict[str, Any]) -> None:
        line = json_line(record)
        with writing(self.path), self.path.open("ab") as file:
            self.size += file.write(line)
        self.crc = zlib.crc32(line, self.crc)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self.path.open("rb") as file:
            yield from map(json.loads, file)


def compute_crc(path: Path, size: int) -> int | None:
    """Of the first `size` bytes, if there are that many."""
    crc = 0
    with suppress(FileNotFoundError), path.open("rb") as file:
        while block := file.read(min(size, 1 << 20)):
            crc, size = zlib.crc32(block, crc), size - len(block)
    return None if size else crc
