"""The lines that a guard proposes where a client's file is unlike the others, and its error.

Each line is one assignment, which works in the experiment file and after `--set` alike.
"""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from difflib import SequenceMatcher

from unalike.core.errors import InputError, listed, printable, quoted
from unalike.data.config.mapping import MappingKeys
from unalike.data.table.names import canonical, heading, is_number, polarity

CONVERSIONS = (2.20462, 2.54, 3.28084, 7, 10, 12, 18.016, 24, 38.67, 60, 88.4, 100, 1e3, 1e6)
"""Between common units: of weight, length, time, glucose, cholesterol and creatinine."""

_NEAR_A_CONVERSION = 0.15
_ALIKE = 0.6
_MOST_PAIRS = 2500


class Mismatch(InputError):
    """A file is unlike what the federation expects. `kind` is one of `readiness.PROBLEMS`."""

    def __init__(self, message: str, kind: str = "", column: str | None = None) -> None:
        super().__init__(message)
        self.kind, self.column = kind, column


def rename_lines(client: str | None, pairs: Mapping[str, str]) -> str:
    return ", ".join(_line(client, "rename", old, _text(new)) for old, new in pairs.items())


def recode_line(client: str | None, column: str, pairs: Mapping[str, str]) -> str:
    values = ", ".join(f"{_key(old)} = {_text(new)}" for old, new in pairs.items())
    return _line(client, "recode", column, f"{{ {values} }}")


def scale_line(client: str | None, column: str, ratio: float, keys: MappingKeys) -> str:
    """For numbers that are `ratio` times too large, even after any factor that `keys` give them."""
    factors = keys.scale or {}
    now = next((own for name, own in factors.items() if heading(name) == heading(column)), 1)
    wanted = now / ratio
    known = [1, *CONVERSIONS, *(1 / own for own in CONVERSIONS)]
    nearest = min(known, key=lambda own: abs(math.log(own / abs(wanted))))
    if abs(math.log(nearest / abs(wanted))) > _NEAR_A_CONVERSION:
        nearest = float(f"{abs(wanted):.3g}")
    return _line(client, "scale", column, f"{math.copysign(nearest, wanted):.16g}")


def propose_renames(client: str | None, spare: Collection[str], lacking: Collection[str]) -> str:
    """A sentence, after a space. `spare` are the client's columns that the others do not have."""
    pairs, first = pair_names(spare, lacking), next(iter(lacking))
    words = f" If only the names differ, set {rename_lines(client, pairs)}." * bool(pairs)
    if first not in pairs.values() and (others := [name for name in spare if name not in pairs]):
        line = rename_lines(client, {"COLUMN": first})
        words += (
            f" If {quoted(first)} is one of {listed(others, 30)}, put that for COLUMN in {line}."
        )
    return words


def pair_names(own: Collection[str], wanted: Collection[str]) -> dict[str, str]:
    """Which of the `wanted` column names each of a client's `own` seems to stand for."""
    return _pair(own, wanted, lambda a, b: _likeness(heading(a), heading(b)))


def pair_values(own: Sequence[str], wanted: Sequence[str]) -> dict[str, str]:
    """Which of the `wanted` values each of a client's `own` seems to stand for.

    Where neither words nor numbers tell, two pairs go by their order: give the commoner first.
    """
    if len(own) == len(wanted):
        first, second = _rank(own), _rank(wanted)
        if first and second:
            return {old: new for old, new in zip(first, second) if canonical(old) != canonical(new)}
    shared = {*map(canonical, own)} & {*map(canonical, wanted)}
    own, wanted = ([v for v in some if canonical(v) not in shared] for some in (own, wanted))

    def likeness(old: str, new: str) -> float:
        old, new = canonical(old), canonical(new)
        return _likeness(old, new) + _ALIKE * (old[:1] == new[:1] and not is_number(old))

    return _pair(own, wanted, likeness) or (
        dict(zip(own, wanted)) if len(own) == len(wanted) == 2 else {}
    )


def _rank(values: Sequence[str]) -> list[str] | None:
    if all(map(is_number, values)):
        return sorted(values, key=float)
    if len(values) == 2 and {*map(polarity, values)} == {0, 1}:
        return sorted(values, key=lambda value: bool(polarity(value)))
    return None


def _pair(
    own: Iterable[str], wanted: Iterable[str], likeness: Callable[[str, str], float]
) -> dict[str, str]:
    """The most alike first. One that is left over on each side makes a pair too."""
    own, wanted, pairs = list(own), list(wanted), dict[str, str]()
    if len(own) * len(wanted) > _MOST_PAIRS:
        return {}
    for score, old, new in sorted((-likeness(a, b), a, b) for a in own for b in wanted):
        if -score >= _ALIKE and old in own and new in wanted:
            pairs[old] = new
            own.remove(old)
            wanted.remove(new)
    return pairs | ({own[0]: wanted[0]} if len(own) == len(wanted) == 1 else {})


def _likeness(first: str, second: str) -> float:
    short, long = sorted((first, second), key=len)
    within = long.startswith(short) or short in long.split("_")
    return SequenceMatcher(None, first, second).ratio() + _ALIKE * (within and len(short) > 2)


def _line(client: str | None, key: str, column: str, value: str) -> str:
    table = "data" if client is None else f"data.sites.{_key(client)}"
    return f"`{table}.{key}.{_key(column)} = {value}`"


def _key(name: str) -> str:
    return name if re.fullmatch("[A-Za-z0-9_-]+", name) else _text(name)


def _text(text: str) -> str:
    """As TOML. A shell's quote and a backtick are escaped, so that the line can be pasted."""
    written = json.dumps(text, ensure_ascii=False)
    return "".join(f"\\U{ord(c):08x}" if c in "`'" or c != printable(c) else c for c in written)
