"""The log of what was sent and accepted: JSON Lines, each holding the hash of the line before.

`log.head` beside it names the last line known to be on the disk, so that a cut end shows too.
"""

import hashlib
import json
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from unalike.core.errors import InputError
from unalike.core.files import read_record, sync, write_json, writing
from unalike.deploy.https.payloads import Head, PayloadHeader

Entry = dict[str, Any]

_HEAD = ".head"
_START = "0" * 64
_SEAL = b',"hash":"%s"}\n'
_SEAL_SIZE = len(_SEAL % _START.encode())
_QUOTED = ("kind", "op", "round", "sends")
_QUOTE_LIMIT = 1 << 14
# Seconds. Waiting for the disk at every line would cost more than the round trip that it records.
_SYNC_EVERY = 1.0


class AuditLog:
    """The writer of one log, for any number of threads. It will not extend a broken chain."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.RLock()
        self._lines, self._hash, self._size = 0, _START, 0
        self._synced = time.monotonic()

    @classmethod
    def open(cls, path: Path) -> Self:
        """Start a log, or check the one that is there and go on after its last whole line."""
        log, head = cls(path), path.with_suffix(_HEAD)
        if not head.exists() and not (path.exists() and path.stat().st_size):
            log.sync()
        try:
            for entry, length in _walk(path):
                log._lines, log._hash, log._size = entry["n"], entry["hash"], log._size + length
        except InputError as error:
            remedy = f"To go on with a new log, move it and {head.name} elsewhere."
            raise InputError(f"{error} {remedy}") from None
        os.truncate(path, log._size)
        return log

    @property
    def mark(self) -> str:
        """The number and hash of the last line, for the other side to record."""
        with self._lock:
            return f"{self._lines}:{self._hash}"

    def add(self, event: str, **facts: Any) -> None:
        """Append a line, leaving out the facts that are None."""
        with self._lock:
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            entry = {"n": self._lines + 1, "time": now, "event": event}
            entry |= {key: value for key, value in facts.items() if value is not None}
            text = json.dumps(entry | {"previous": self._hash}, separators=(",", ":")).encode()
            digest = hashlib.sha256(text).hexdigest()
            line = text[:-1] + _SEAL % digest.encode()
            with writing(self.path), self.path.open("ab") as file:
                # A full disk or an interrupt may have left a line that was never counted.
                if file.tell() > self._size:
                    file.truncate(self._size)
                file.write(line)
            self._lines, self._hash, self._size = self._lines + 1, digest, self._size + len(line)
            if time.monotonic() - self._synced > _SYNC_EVERY:
                # The line stands, so its deed must go ahead. A full disk stops a later one.
                with suppress(OSError):
                    self.sync()

    def sync(self) -> None:
        with self._lock:
            # The log goes first: a head that a power cut left ahead of it would look like a cut.
            with writing(self.path), self.path.open("ab") as file:
                sync(file.fileno())
            head = {"format": 1, "n": self._lines, "hash": self._hash}
            write_json(self.path.with_suffix(_HEAD), head, mode=0o644)
            self._synced = time.monotonic()

    def close(self) -> None:
        # On a full disk the fault to report is the one that ended the work.
        with suppress(OSError):
            self.sync()


def describe_payload(header: PayloadHeader | None, head: Head | None = None) -> Entry:
    """What the log says of a task or a reply."""
    facts = {key: _bound(head[key]) for key in _QUOTED if head and key in head}
    if header:
        facts.update(head_sha256=header.head_sha256, body_sha256=header.sha256, size=header.size)
    return facts


def parse_mark(text: str | None) -> str | None:
    """The other side's `AuditLog.mark`, if `text` is one."""
    return text if text and re.fullmatch("[1-9][0-9]{0,17}:[0-9a-f]{64}", text) else None


def verify(path: Path, witness: Path | None = None) -> list[Entry]:
    """The entries of a log, or an InputError that names the first line at fault.

    `witness` is the other side's log. With it, a log that was written afresh is caught as well.
    """
    entries = [entry for entry, _ in _walk(path)]
    sites = {entry.get("site") for entry in entries}
    for seen, _ in _walk(witness) if witness else ():
        if (mark := parse_mark(seen.get("peer"))) and (seen.get("site") in sites or not sites):
            number, digest = int(mark[:-65]), mark[-64:]
            if number > len(entries) or entries[number - 1]["hash"] != digest:
                fault = f"is not the line that {witness}, line {seen['n']}, recorded"
                raise _break_at(path, number, fault)
    return entries


def _walk(path: Path) -> Iterator[tuple[Entry, int]]:
    # The head is read first, since the log may be growing.
    head = path.with_suffix(_HEAD)
    known_lines, known_hash = read_record(head, "n", "hash") if head.exists() else (None, None)
    number, previous = 0, _START
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Restore it.") from None
    with file:
        for line in file:
            if not line.endswith(b"\n"):
                break
            number += 1
            if (entry := _unseal(line)) is None:
                raise _break_at(path, number, "was changed")
            if entry.get("n") != number:
                raise _break_at(path, number, "was removed or moved: another stands in its place")
            if entry.get("previous") != previous:
                raise _break_at(path, max(number - 1, 1), "was replaced, or else the next line was")
            previous = entry["hash"]
            if number == known_lines and previous != known_hash:
                raise _break_at(path, number, f"is not the line that {head.name} recorded")
            yield entry, len(line)
    if not isinstance(known_lines, int):
        fault = f"is missing or damaged, so the end of {path.name} cannot be checked"
        raise InputError(f"{head} {fault}. Restore it.")
    if number < known_lines:
        raise _break_at(path, number + 1, f"was removed or cut: the log had {known_lines:,} lines")


def _unseal(line: bytes) -> Entry | None:
    digest = hashlib.sha256(line[:-_SEAL_SIZE] + b"}").hexdigest()
    try:
        return json.loads(line) if line.endswith(_SEAL % digest.encode()) else None
    except ValueError:
        return None


def _bound(value: Any) -> Any:
    # The other side chose it, and must not be able to fill the log or make it too deep to read.
    try:
        text = json.dumps(value)
    except RecursionError:
        return "..."
    plain = len(text) <= _QUOTE_LIMIT and text.count("[") + text.count("{") <= 500
    return value if plain else text[:_QUOTE_LIMIT] + "..."


def _break_at(path: Path, number: int, fault: str) -> InputError:
    return InputError(
        f"{path}, line {number} {fault}. Restore the log, or compare it with the other side's."
    )
