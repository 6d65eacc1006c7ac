"""Small files that are whole or absent after a kill or a power cut, and private to their owner."""

import errno
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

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


@contextmanager
def writing(path: str | Path) -> Iterator[None]:
    """Name `path` in what the system raises: a full disk names no file, and a draft is no help."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def replacing(
    path: Path, draft: Path, mode: int = 0o666, durable: bool = True
) -> Iterator[BinaryIO]:
    """`draft`, open. It takes the name `path` once it is whole, and is removed otherwise.

    A `durable` file is on the disk before it takes the name, and so survives a power cut too.
    """
    with writing(path):
        # A draft that a kill left would keep its old mode.
        draft.unlink(missing_ok=True)
        try:
            with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
                yield file
                if durable:
                    file.flush()
                    sync(file.fileno())
            draft.replace(path)
        except BaseException:
            with suppress(OSError):
                draft.unlink()
            raise
        if durable:
            sync_folder(path.parent)


def replace_file(path: Path, content: bytes, mode: int = 0o600) -> None:
    with replacing(path, path.with_name(f".{path.name}.part"), mode) as file:
        file.write(content)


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
