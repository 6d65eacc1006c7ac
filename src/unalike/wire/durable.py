"""Small files that are whole or absent after a kill or a power cut, and private to their owner."""

import errno
import json
import os
import sys
from pathlib import Path
from typing import Any

from unalike.core.errors import InputError

_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)


def sync(descriptor: int) -> None:
    """Return once the drive has stored the file. Every durable write comes through here."""
    if sys.platform == "darwin":
        import fcntl

        # There, fsync leaves the bytes in the drive's cache.
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            # Some network file systems have only fsync.
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(descriptor)


def replace_file(path: Path, content: bytes, mode: int = 0o600) -> None:
    draft = path.with_name(f".{path.name}.part")
    # A draft that a kill left would keep its old mode.
    draft.unlink(missing_ok=True)
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
            file.flush()
            sync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Put the folder's names on the disk. Windows cannot open a folder."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def write_record(path: Path, record: dict[str, Any], mode: int = 0o600) -> None:
    replace_file(path, json.dumps({"format": 1} | record, indent=1).encode() + b"\n", mode)


def read_record(path: Path, *keys: str) -> list[Any]:
    """The values that `write_record` stored under `keys`."""
    try:
        record = json.loads(path.read_bytes())
        if record["format"] == 1:
            return [record[key] for key in keys]
    except PermissionError:
        raise InputError(f"{path} may not be read. Run this as the user who owns it.") from None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        raise damaged(path) from None
    raise InputError(f"{path} was written by another version of unalike. Use that version.")


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is missing or damaged. Restore it from a backup.")
