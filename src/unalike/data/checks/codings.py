"""Clients that write the same few values in different ways, such as 0 and 1, and 1 and 2."""

from collections import Counter
from collections.abc import Collection, Mapping
from itertools import combinations

from unalike.core.errors import InputError, listed, quoted
from unalike.data.table.names import canonical, is_number, natural, polarity

Coding = frozenset[str]

_FEWEST_ROWS = 20
_PLACEHOLDERS = {"-", "--", "*", "unknown", "unk", "missing", "-9", "-99", "-999", "99", "999"}
_DIFFERENT = 'If they are different classes, set data.task = "classification".'


def codings(held: Mapping[str, Collection[str]]) -> dict[Coding, list[str]]:
    """The largest sets of values that a client has, the commonest first, each with its clients."""
    most = max(map(len, held.values()), default=0)
    found: dict[Coding, list[str]] = {}
    for client, own in held.items():
        if len(own) == most > 1:
            found.setdefault(frozenset(own), []).append(client)
    return dict(sorted(found.items(), key=lambda item: (-len(item[1]), "0" not in item[0])))


def are_spellings(found: Collection[Coding]) -> bool:
    """Whether these are pairs with nothing in common, or ways to number the same values."""
    if len(found) < 2:
        return False
    size = len(next(iter(found)))
    numberings = [{str(n + first) for n in range(size)} for first in (0, 1)] + [{"-1", "1"}]
    numeric = [{*map(canonical, own)} for own in found if all(map(is_number, own))]
    words = [own for own in found if not all(map(is_number, own))]
    if not all(own in numberings for own in numeric):
        return False
    return not words or (size == 2 and not any(a & b for a, b in combinations(words, 2)))


def refuse_other_labels(name: str, tallies: Mapping[str, Counter[str]], table: bool) -> None:
    """`tallies` has each client's rows by label. Arrays and images are often dealt by class."""
    found = codings(tallies)
    labels = {label for own in tallies.values() for label in own}
    if len(labels) == 3 and (odd := [own for own in labels if canonical(own) in _PLACEHOLDERS]):
        rest = labels - {odd[0]}
        if {*map(polarity, rest)} == {0, 1} or {*map(canonical, rest)} == {"1", "2"}:
            raise InputError(
                f"{quoted(name)} is {listed(sorted(rest))} or {quoted(odd[0])}. If that marks a "
                f"missing label, set data.missing = [{quoted(odd[0])}]. {_DIFFERENT}"
            )
    # A small client may lack a class by chance.
    large = all(max(tallies[c].total() for c in own) >= _FEWEST_ROWS for own in found.values())
    if not (large or len({len(own) for own in tallies.values()}) == 1):
        return
    if not are_spellings(found) or not (table or len(labels) <= 4 or all(map(is_number, labels))):
        return
    (usual, _), *others = found.items()
    # Labels that one number stands for in two codings can be mended only where they are.
    clash = any(own & usual for own, _ in others)
    ranked = {own: _ranked(sum(map(tallies.__getitem__, found[own]), Counter())) for own in found}
    pairs = [pair for own, _ in others for pair in zip(ranked[own], ranked[usual])]
    pairs = pairs[: len(usual)] if clash else pairs
    line = f"data.labels = {{ {', '.join(f'{quoted(a)} = {quoted(b)}' for a, b in pairs)} }}"
    where = "; ".join(
        f"{listed(sorted(own, key=natural))} at {listed(its)}" for own, its in found.items()
    )
    remedy = f"Check which is which, and set {line}."
    if clash:
        remedy = (
            f"Check which is which, and convert the file of {listed(others[0][1])}. A real site "
            f"may instead set {line} for itself."
        )
    raise InputError(f"{quoted(name)} is {where}. {remedy} {_DIFFERENT}")


def other_values(column: str, where: str) -> InputError:
    return InputError(
        f"{quoted(column)} is {where}. If those mean the same, write them alike in every file. "
        f"If they do not, set data.confirm = [{quoted(column)}]."
    )


def _ranked(tally: Counter[str]) -> list[str]:
    """No before yes, as far as words, numbers or else counts can tell."""
    if all(map(is_number, tally)):
        return sorted(tally, key=float)
    known = {*map(polarity, tally)} == {0, 1}
    return sorted(tally, key=lambda label: bool(polarity(label)) if known else -tally[label])
