"""A split at `data.test_from`: later rows test, and all earlier ones train and validate."""

from contextlib import suppress
from dataclasses import replace
from datetime import date

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError, quoted
from unalike.core.seeds import stream
from unalike.data.cells import Cells
from unalike.data.config.settings import DataSettings, parse_moment
from unalike.data.splitting.splits import RowAssignment, SplitKeys, split_rows
from unalike.data.table.parsing import DATE
from unalike.data.table.table import Ints
from unalike.disclosure.persons import first_equal

_TEST = 2


def read_cut_off(given: float | str, cells: Cells, column: str, row: int) -> float:
    """In the units of the column of times, whose kind shows in `row`."""
    dated = cells.kinds[cells.index(column), row] == DATE
    if dated == isinstance(given, str):
        return parse_moment(given)
    if isinstance(given, int):
        with suppress(ValueError):  # Beside dates, it is a year or such as 20240131.
            return parse_moment(date.fromisoformat(f"{given}0101"[:8]).isoformat())
    holds, wanted = ("dates", "a date like 2024-01-31") if dated else ("numbers", "such a number")
    raise InputError(
        f"data.test_from is {given}, and {quoted(column)} holds {holds} in {cells.table.name}. "
        f"Give {wanted}."
    )


def split_at(
    cut: float,
    dealt: RowAssignment,
    keys: SplitKeys,
    settings: DataSettings,
    seed: int,
    notices: list[str],
) -> RowAssignment:
    """With the splits. A group that has rows on both sides keeps those of one side only."""
    assert keys.times is not None and not isinstance(settings.split, str)
    late, (train, validation, test) = keys.times[dealt.rows] >= cut, settings.split
    if keys.groups is not None:
        kept = _keep_one_side(dealt, keys.groups[dealt.rows], late, test, seed)
        if not kept.all():
            keep = "remove data.group" if settings.group else "set data.group = false"
            notices.append(
                f"Left out rows so that no group is on both sides of data.test_from: "
                f"{np.sum(~kept & late):,} after it, and {np.sum(~kept & ~late):,} before. To "
                f"split by time alone, {keep}."
            )
        dealt, late = replace(dealt, rows=dealt.rows[kept], owner=dealt.owner[kept]), late[kept]
    splits = np.full(len(late), _TEST)
    if not late.all():
        early = RowAssignment(dealt.names, dealt.rows[~late], dealt.owner[~late])
        shares = settings.model_copy(update={"split": [train, validation, 0]})
        splits[~late] = split_rows(shares, early, keys, seed)
    return replace(dealt, splits=splits)


def refuse_one_side(dealt: RowAssignment, settings: DataSettings, table: str) -> None:
    """Of all clients together. One of them may well have rows on one side only."""
    assert dealt.splits is not None
    late = dealt.splits == _TEST
    if late.all() or not late.any():
        side, use, way = (
            ("before", "train", "a later") if late.all() else ("from", "test", "an earlier")
        )
        raise InputError(
            f"{table} has no row {side} {settings.test_from}{' on' * (side == 'from')}, so there "
            f"is none to {use} on. Give data.test_from {way} time."
        )


def _keep_one_side(
    dealt: RowAssignment, groups: Ints, late: NDArray[np.bool_], share: float, seed: int
) -> NDArray[np.bool_]:
    """Such a group keeps its earlier rows. But in a panel all groups are such, and none would test.

    So some keep their later rows instead, by lot, until `share` of a client's later groups do.
    """
    kept = np.ones(len(late), np.bool_)
    for name, places in zip(dealt.names, dealt.places()):
        group = np.unique(first_equal(groups[places]), return_inverse=True)[1]
        before, after = (np.bincount(group, side) > 0 for side in (~late[places], late[places]))
        tests, both = after & ~before, np.flatnonzero(before & after)
        lacking = max(round(share * after.sum()) - int(tests.sum()), 0)
        tests[stream(seed, "cut-off", name.casefold()).permutation(both)[:lacking]] = True
        kept[places] = tests[group] == late[places]
    return kept
