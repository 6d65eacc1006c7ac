"""A file's bytes, unpacked within the limits."""

import gzip
import io
import zipfile
import zlib
from pathlib import Path

from unalike.core.errors import InputError, printable
from unalike.data.table import limits

ZIP, GZIP = b"PK\x03\x04", b"\x1f\x8b"
DAMAGED = (OSError, EOFError, ValueError, RuntimeError, zlib.error, zipfile.BadZipFile)
"""What gzip and zipfile raise. InputError is a ValueError too, so let it pass first."""


def read_content(path: Path) -> bytes:
    """The bytes, gunzipped if need be. A zip archive stays one, but its size is checked."""
    name = printable(path.name)
    try:
        content = path.read_bytes()
        size = len(content)
        if content.startswith(GZIP):
            unpacked = io.BytesIO()
            with gzip.open(io.BytesIO(content)) as stream:
                while block := stream.read(1 << 22):
                    unpacked.write(block)
                    limits.check_unpacked(name, size, unpacked.tell())
            content = unpacked.getvalue()
        if content.startswith(ZIP):
            members = zipfile.ZipFile(io.BytesIO(content)).infolist()
            limits.check_unpacked(name, size, sum(member.file_size for member in members))
    except InputError:
        raise
    except DAMAGED as error:
        reason = getattr(error, "strerror", None) or "it is damaged or cut short"
        raise InputError(f"Cannot read {printable(str(path))}: {reason}. Check the file.") from None
    return content
