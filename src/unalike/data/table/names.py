"""When two texts are one value, and the order of clients, columns and classes."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Set
from functools import lru_cache

from unalike.core.errors import InputError, listed, quoted, suggestion

_DIGITS = re.compile(r"([0-9]+)")
_WHOLE = re.compile(r"(-?(?:0|[1-9][0-9]*))(?:\.0*|,00?)?")
_FRACTION = re.compile(r"(-?[0-9]+)[.,]([0-9]+)(?:e0)?")
_SIMPLE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")
_JOINS = re.compile(r"(?<=.)[ _-](?=.)|[\u0300-\u036f]")
_UNSEEN = dict.fromkeys(map(ord, "\u200b\u200e\u200f\ufeff\u00ad"))

MISSING = ("", "?", "NA", "n/a", "#N/A", "NULL", "NaN", "<NA>")
DOTS = (".", "._", *(f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz"))
"""How SAS and Stata write a missing value."""

TRUTH = {
    **dict.fromkeys(("yes", "y", "true", "t", "ja", "wahr", "oui", "vrai", "sí", "si", "是"), "1"),
    **dict.fromkeys(("no", "n", "false", "f", "nein", "falsch", "non", "faux", "否"), "0"),
}
_ANSWERS = ("yes", "no", "true", "false")
_POLARITY = {
    **dict.fromkeys(("1", "+1", "+", "pos", "positive", "positiv", "positif", "present"), 1),
    **dict.fromkeys(("0", "-1", "-", "neg", "negative", "negativ", "négatif", "absent"), 0),
}
_SPLITS = {"train": 0, "training": 0, "validation": 1, "valid": 1, "val": 1, "test": 2}


def natural(name: str) -> tuple[list[str | tuple[int, str]], str]:
    """A sort key that puts "2" before "10", and lets letter case only break ties."""
    parts = _DIGITS.split(name.casefold())
    return [
        (len(part.lstrip("0")), part.lstrip("0")) if index % 2 else part
        for index, part in enumerate(parts)
    ], name


@lru_cache(maxsize=1 << 14)
def canonical(text: str) -> str:
    """One spelling of a value, whatever its letter case, spacing, width and closing full stop.

    1, 1.0 and 1,0 are one value. 007 and 7 are two, as are 250.1 and 250.10: they may be codes.
    """
    if _SIMPLE.fullmatch(text):
        return text.lower()
    if whole := _WHOLE.fullmatch(text):
        return whole[1]
    if fraction := _FRACTION.fullmatch(text):
        return f"{fraction[1]}.{fraction[2]}"
    folded = " ".join(unicodedata.normalize("NFKC", text).translate(_UNSEEN).casefold().split())
    return folded.removesuffix(".") or folded


@lru_cache(maxsize=1 << 18)
def heading(name: str) -> str:
    """One spelling of a column's name. Spaces count as underscores, and so do R's full stops."""
    return canonical(name).replace(" ", "_").replace(".", "_")


def spellings(tally: Mapping[str, int], key: Callable[[str], str] = canonical) -> dict[str, str]:
    """For each key among these texts, its most frequent spelling."""
    chosen: dict[str, str] = {}
    for text in sorted(tally, key=lambda text: (-tally[text], len(text), text)):
        chosen.setdefault(key(text), text)
    return chosen


def label_key(labels: Iterable[str]) -> Callable[[str], str]:
    """What makes two labels one. Where all say yes or no, so do Y, true and 1."""
    keys = set(map(canonical, labels))
    if keys <= {*TRUTH, "0", "1"} and not are_initials(keys):
        return lambda label: TRUTH.get(canonical(label), canonical(label))
    return canonical


def polarity(label: str) -> int | None:
    """1 for a label that says yes, and 0 for one that says no."""
    key = canonical(label)
    return _POLARITY.get(TRUTH.get(key, key))


def are_initials(keys: Set[str]) -> bool:
    """Whether letters stand for other things than yes and no: F beside N does, without T and Y."""
    return (keys >= {"f", "n"}) != (keys >= {"t", "y"})


def are_codes(values: Iterable[str]) -> bool:
    """Whether NA would be at home among these values, as it is beside EU or APAC."""
    others = [value for value in values if value != "NA" and value.lower() not in TRUTH]
    codes = [value for value in others if re.fullmatch("[A-Z]{2,5}", value)]
    return 2 * len(codes) > len(others)


def lookalikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Two names that differ only in spaces, joining marks, accents or leading zeros."""
    seen: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFD", canonical(name))
        bare = plain.lstrip("+0") if is_number(plain) else _JOINS.sub("", plain)
        if (first := seen.setdefault(bare, name)) != name:
            return first, name
    return None


def split_named(word: str) -> int:
    """The split that a word stands for, or -1."""
    return _SPLITS.get(word.lower(), -1)


def is_number(text: str) -> bool:
    return re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text) is not None


def order_classes(tally: Mapping[str, int], positive: str | None, target: str) -> list[str]:
    """Labels in index order. Of two, the positive comes last: as given, or else the rarer."""
    key = label_key(tally)
    classes = sorted(tally, key=lambda label: natural(key(label)))
    if all(is_number(key(label)) for label in classes):
        classes.sort(key=lambda label: float(key(label)))
    if positive is None:
        swap = len(classes) == 2 and tally[classes[0]] < tally[classes[1]]
    elif len(classes) != 2:
        raise InputError(
            f"data.positive is for two classes, and {quoted(target)} has {len(classes)}: "
            f"{listed(classes)}. Remove data.positive, or merge labels with data.labels."
        )
    elif key(positive) not in map(key, classes):
        raise InputError(
            f"data.positive is {quoted(positive)}, which is not a class of {quoted(target)}. "
            + suggestion(positive, classes)
        )
    else:
        swap = key(positive) == key(classes[0])
    return classes[::-1] if swap else classes


def find_placeholders(cells: Iterable[str]) -> set[str]:
    """Those of an identifier column's distinct `cells` that name no person, such as NA or no.

    Taking a name for a placeholder would count each of its rows as a person. So a word in the
    letter case of the column's names is a name: Na is beside Li, and NA is beside LI. Letters and
    short words such as "si" are answers only among answers.
    """
    lowered = {cell: cell.lower() for cell in cells}
    blank = {*DOTS, *(word.lower() for word in MISSING)}
    if all(word in TRUTH or word in blank for word in lowered.values()):
        return set(lowered)
    found = {cell for cell, word in lowered.items() if word in blank or word in _ANSWERS}
    for is_cased in (str.istitle, str.isupper, str.islower):
        alike = {cell for cell in found if cell.isalpha() and is_cased(cell)}
        if alike and any(is_cased(c) and not _DIGITS.search(c) for c in lowered.keys() - found):
            found -= alike
    return found
