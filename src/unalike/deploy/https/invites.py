"""The one file that a site is given: who it is, where to call, whom to trust, and its secret."""

import json
import re
import ssl
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from unalike.core.errors import InputError
from unalike.core.files import PRIVATE, write_json

_LARGEST = 1 << 21


@dataclass(frozen=True)
class Invite:
    name: str
    url: str
    certificate: str | None = field(repr=False)  # PEM to trust, or None for the system's roots
    secret: str = field(repr=False)
    offer: dict[str, Any] = field(default_factory=dict, repr=False)  # what it is asked to join

    @classmethod
    def read(cls, path: Path | str) -> "Invite":
        """The invite in a file. A byte order mark or UTF-16, as Notepad may save it, is fine."""
        try:
            with Path(path).open("rb") as file:
                record = json.loads(file.read(_LARGEST))
        except OSError as error:
            raise _unusable(path, f"it cannot be read ({error.strerror})") from None
        except (ValueError, RecursionError):
            # No cause is attached, since it would hold the file's text, and so the secret.
            raise _unusable(path, "it is not JSON, or is cut short") from None
        if not isinstance(record, dict) or "format" not in record:
            raise _unusable(path, "it is another kind of JSON file")
        if not isinstance(record["format"], int | float):
            raise _unusable(path, 'its "format" is damaged')
        if record["format"] != 1:
            raise InputError(
                f"{path} is an invite from another version of unalike. "
                "Install the version that the coordinator runs."
            )
        for key, is_sound in _FIELDS.items():
            if key not in record or not is_sound(record[key]):
                raise _unusable(path, f'its "{key}" is missing or damaged')
        if not isinstance(offer := record.get("offer", {}), dict):
            raise _unusable(path, 'its "offer" is damaged')
        return cls(**{key: record[key] for key in _FIELDS}, offer=offer)

    def write(self, path: Path) -> None:
        write_json(path, {"format": 1} | asdict(self), mode=PRIVATE)


def is_url(url: object) -> bool:
    """Whether `url` is https://HOST[:PORT][/PATH] and no more."""
    if not isinstance(url, str) or not re.fullmatch(r"[!-~]+", url) or re.search("[@?#]", url):
        return False
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        return parts.scheme == "https" and bool(host) and parts.port != 0
    except ValueError:
        return False


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name != "" and name.isprintable()


def is_trust(text: object) -> bool:
    """Whether `text` is certificates in PEM that `ssl` can load, or None."""
    if not isinstance(text, str):
        return text is None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError, TypeError):
        return False
    return True


def _is_secret(secret: object) -> bool:
    return isinstance(secret, str) and bool(re.fullmatch("[!-~]{1,512}", secret))


_FIELDS = {"name": _is_name, "url": is_url, "certificate": is_trust, "secret": _is_secret}


def _unusable(path: Path | str, fault: str) -> InputError:
    return InputError(
        f"{path} is not a usable invite: {fault}. "
        "Give the file exactly as the coordinator's operator sent it, or ask for it again."
    )
