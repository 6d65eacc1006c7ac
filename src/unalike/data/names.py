"""When two texts are one value, and the order of clients, columns and classes."""

import re
import unicodedata
from collections.abc import Iterable

_DIGITS = re.compile(r"([0-9]+)")
_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0*")


def natural(name: str) -> tuple[list[str | tuple[int, str]], str]:
    """A sort key that puts "2" before "10", and lets letter case only break ties."""
    parts = _DIGITS.split(name.casefold())
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if index % 2 else part
        for index, part in enumerate(parts)
    ], name


def canonical(text: str) -> str:
    """One spelling for what programs write in several: 1 and 1.0, TRUE and true, accents."""
    if whole := _WHOLE.fullmatch(text):
        return whole[1]
    if text.lower() in ("true", "false"):
        return text.lower()
    return unicodedata.normalize("NFC", text)


def lookalikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Two names that differ only in case, spacing, width, a full stop or leading zeros."""
    seen: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", canonical(name)).casefold()
        plain = "".join(c for c in plain if c.isprintable() and c != " ").rstrip(".")
        first = seen.setdefault(plain.lstrip("+0") if is_number(plain) else plain, name)
        if first != name:
            return first, name
    return None


def is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text) is not None
