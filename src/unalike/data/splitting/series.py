"""A table that is a series in time, which a split at random would flatter."""

import re
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from unalike.core.errors import InputError, quoted
from unalike.data.config.settings import DataSettings
from unalike.data.table.cells import Cells
from unalike.data.table.names import heading
from unalike.data.table.parsing import DATE, Floats
from unalike.data.table.table import Ints

_TIME = re.compile(
    "(date_?)?time(_?(stamp|step|index|idx|point))?|date|day|week|month|quarter|year|hour|step"
    "|period|t|ts|ds|dt|datum|zeit|tag|woche|monat|jahr|jour|semaine|mois|année|fecha|d[ií]a|data"
    "|日期|时间|日付|дата"
)
_BIRTH = re.compile("birth|^dob$|born|geburt|naissance|nacimiento|nascita|出生")
_FEWEST_TIMES, _FEWEST_ROWS, _MOST_INPUTS = 8, 24, 8


def refuse_series(
    cells: Cells,
    target: str,
    inputs: Sequence[str],
    clients: Iterable[Ints],
    groups: Ints | None,
    settings: DataSettings,
) -> None:
    """`clients` has each one's rows, in the file's order. Rows of one group may be alike."""
    dated = (cells.kinds[:-1] == DATE).mean(1) > 0
    clocks = [
        at
        for at, name in enumerate(cells.columns)
        if (dated[at] or _TIME.fullmatch(heading(name)))
        and name != target
        and not _BIRTH.search(heading(name))
        and not settings.confirms(name)
    ]
    others = [name for name in inputs if cells.index(name) not in clocks][:_MOST_INPUTS]
    for own in clients if clocks else ():
        for at in clocks:
            name, rows = cells.columns[at], own[~np.isnan(cells.values[at, own])]
            times = cells.values[at, rows]
            plain = dated[at] and _TIME.fullmatch(heading(name))
            if len(rows) < _FEWEST_ROWS or not (plain or _in_order(times)):
                continue
            numbers = cells.as_numbers([target, *others], rows)
            alike = _dependence(numbers, times, rows if groups is None else groups[rows])
            # What only counts the rows, or is constant, says nothing.
            moving = alike[1:][[not _only_rises(values, times) for values in numbers[1:]]]
            if alike[0] >= 0.25 or 2 * np.sum(moving >= 0.5) > len(moving):
                what = quoted(target) if alike[0] >= 0.25 else "most inputs"
                raise InputError(
                    f"{cells.table.place(int(rows[0]))}, and on: rows that are close in "
                    f"{quoted(name)} are alike in {what}, as in a series, so a split at random "
                    f"would flatter every score. To test on the latest rows, set data.time = "
                    f"{quoted(name)} for the whole run. If the model is not for later rows, set "
                    f"data.confirm = [{quoted(name)}]."
                )


def _in_order(times: Floats) -> bool:
    """Rising or falling, perhaps in several series one after another."""
    steps = np.sign(np.diff(times))
    return bool(abs(steps.sum()) >= max(0.8 * np.count_nonzero(steps), _FEWEST_TIMES - 1))


def _only_rises(values: Floats, times: Floats) -> bool:
    steps = np.diff(values[np.argsort(times, kind="stable")])
    return not ((steps > 0).any() and (steps < 0).any())


def _ranks(values: Floats) -> Floats:
    return pl.Series(values).rank().to_numpy()


def _dependence(numbers: Floats, times: Floats, people: Ints) -> Floats:
    """For each column, the correlation of ranks one time apart, beyond that of ranks far apart.

    It is 0 where chance could explain it. Where rows share a time, as several shops' do, the
    first is paired with the first of another time, and so on.
    """
    order = np.argsort(times, kind="stable")
    _, first, moment = np.unique(times[order], return_index=True, return_inverse=True)
    sizes, place = np.bincount(moment), np.arange(len(order)) - first[moment]
    columns = np.nan_to_num(numbers[:, order])
    ranks, people = np.array([*map(_ranks, columns)]), people[order]

    def apart(*lags: int) -> Floats:
        steps = []
        for lag in lags:
            ours = np.flatnonzero(place < np.append(sizes, np.zeros(lag))[moment + lag])
            theirs = first[moment[ours] + lag] + place[ours]
            steps.append((ranks[:, ours] - ranks[:, theirs])[:, people[ours] != people[theirs]])
        return np.hstack(steps) ** 2

    near, far = apart(1), apart(*(max(len(sizes) // part, 2) for part in (2, 3, 5)))
    if len(sizes) < _FEWEST_TIMES or near.shape[1] < _FEWEST_ROWS or not far.size:
        return np.zeros(len(numbers))
    # Far lags alone would take two groups of rows that happen to differ for a trend.
    usual = np.minimum(far.mean(1), 2 * ranks.var(1))
    alike = 1 - near.mean(1) / np.maximum(usual, 1e-9)
    varied = (ranks != np.median(ranks, axis=1, keepdims=True)).sum(1) >= _FEWEST_ROWS
    return alike * (varied & (usual > 0) & (alike > 4.5 / near.shape[1] ** 0.5))
