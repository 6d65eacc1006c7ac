"""A reply that a site holds back, to mask it once it is known who else has one."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unalike.core.files import writing

LOST = "it no longer holds its reply"


class HeldReplies:
    """The latest to the method and the latest to the engine, in files, so that they outlast a kill.

    They are not flushed. One that a power cut has damaged counts as lost.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def hold(self, task: Mapping[str, Any], reply: bytes | bytearray | memoryview) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        head = {"task": task, "sha256": hashlib.sha256(reply).hexdigest()}
        path = self._file(task["op"])
        with writing(path), path.open("wb") as file:
            file.writelines([json.dumps(head).encode() + b"\n", reply])

    def find(self, of: str) -> tuple[dict[str, Any], bytes] | None:
        """The task that `name_of` calls `of`, and the reply to it."""
        with suppress(FileNotFoundError, KeyError, ValueError):
            line, _, reply = self._file(of.partition(" ")[2]).read_bytes().partition(b"\n")
            head = json.loads(line)
            if (name_of(head["task"]), head["sha256"]) == (of, hashlib.sha256(reply).hexdigest()):
                return head["task"], reply
        return None

    def drop(self, op: str) -> None:
        self._file(op).unlink(missing_ok=True)

    def _file(self, op: str) -> Path:
        return self._folder / ("engine" if op.startswith("@") else "method")


def name_of(task: Mapping[str, Any]) -> str:
    return f"{task['training']} {task['op']} {task['tick']}"
