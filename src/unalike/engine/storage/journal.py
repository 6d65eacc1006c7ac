"""A JSON Lines file that only grows, and that a resume cuts back to its checkpoint."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unalike.core.errors import InputError
from unalike.core.files import json_line, writing


class Journal:
    def __init__(self, path: Path, size: int | None = None) -> None:
        """Keep the first `size` bytes, or by default every whole line. `crc` is their CRC-32."""
        self.path, self.crc = path, 0
        with path.open("a+b") as file:
            if size is None:
                size = path.read_bytes().rfind(b"\n") + 1
            if file.tell() < size:
                raise InputError(f"{path} has been cut short. Restore it, or run again.")
            file.truncate(size)
            file.seek(0)
            while block := file.read(1 << 20):
                self.crc = zlib.crc32(block, self.crc)
        self.size = size

    def append(self, record: dict[str, Any]) -> None:
        line = json_line(record)
        with writing(self.path), self.path.open("ab") as file:
            self.size += file.write(line)
        self.crc = zlib.crc32(line, self.crc)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        with self.path.open("rb") as file:
            yield from map(json.loads, file)
