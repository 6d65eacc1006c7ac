"""A run's folder on one node. Workers hold a shared lock on it for as long as they live."""

import fcntl
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

_PREFIX = "unalike-ray-"
_SECONDS_UNTIL_STALE = 600


def claim(name: str) -> Path:
    """Make the folder, and clear away those of runs that were killed before they could."""
    folder = _path(name)
    folder.mkdir(mode=0o700, exist_ok=True)
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)
    for other in folder.parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            found = other.lstat()
            if found.st_uid == os.getuid() and time.time() - found.st_mtime > _SECONDS_UNTIL_STALE:
                _remove(other, fcntl.LOCK_NB)
    return folder


def release(name: str) -> None:
    """Remove the folder, once the last worker that could write to it has ended."""
    with suppress(FileNotFoundError):
        _remove(_path(name), 0)


def _path(name: str) -> Path:
    return Path(tempfile.gettempdir(), _PREFIX + name)


def _remove(folder: Path, flags: int) -> None:
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | flags)
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.close(lock)
