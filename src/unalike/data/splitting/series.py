"""A table that is a series in time, which a split at random would flatter."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from unalike.core.errors import InputError, quoted
from unalike.data.config.settings import DataSettings
from unalike.data.splitting.people import People
from unalike.data.table.cells import Cells
from unalike.data.table.names import heading
from unalike.data.table.parsing import DATE, Floats
from unalike.data.table.table import Ints

_CALENDAR = (
    "date|datetime|timestamp|day|week|month|quarter|qtr|year|yr|period|season|vintage|cohort|datum"
    "|woche|monat|quartal|jahr|jour|semaine|mois|année|fecha|d[ií]a|mes|año|日期|日付|дата"
)
_COUNTER = "(_?(no|nr|num|number|index|idx|id|stamp|step|point))?"
CALENDAR_COLUMN = re.compile(f"(?!.*per_)(.*_)?({_CALENDAR}){_COUNTER}")
"""Headings such as `visit_year` and `arrival_date_num`, but not `cigarettes_per_day`."""
_BARE_TIME = re.compile(
    f"({_CALENDAR}|(date_)?time|hour|step|t|ts|ds|dt|zeit|tag|data|时间){_COUNTER}"
)
"""With a word before them, as in `lead_time`, the last of these are seldom times."""
_BIRTH = re.compile("birth|^dob$|born|geburt|naissance|nacimiento|nascita|出生")
_FEWEST_TIMES, _FEWEST_ROWS, _MOST_INPUTS = 8, 24, 8
_TREND_DEGREE = 4


@np.errstate(over="ignore", invalid="ignore")
def refuse_series(
    cells: Cells,
    target: str,
    inputs: Sequence[str],
    clients: Sequence[Ints],
    people: People,
    settings: DataSettings,
) -> None:
    """`clients` has each one's rows, in the file's order. Rows of one group may be alike."""
    no_times = {target, *people.columns.values()}
    columns = list(_possible_times(cells, no_times, max(clients, key=len), settings))
    times_by_name = {name for name, named, _ in columns if named}
    others = [name for name in inputs if name not in times_by_name][:_MOST_INPUTS]
    for own in clients:
        for name, named, shuffled_too in columns:
            times = cells.values[cells.index(name), own]
            rows, times = own[~np.isnan(times)], times[~np.isnan(times)]
            if len(rows) < _FEWEST_ROWS:
                continue
            # A target may well rise with a column such as age, by which a file may be sorted.
            surely_time = named and (shuffled_too or _in_order(times) or _is_regular(times))
            numbers = cells.as_numbers([target, *others], rows)
            groups = rows if people.groups is None else people.groups[rows]
            alike = _dependence(numbers, times, groups, detrend=not surely_time)
            # What only counts the rows, or is constant, says nothing.
            moving = alike[1:][[not _only_rises(values, times) for values in numbers[1:]]]
            in_target = alike[0] >= (0.25 if surely_time else 0.5)
            in_target &= surely_time or not _only_rises(numbers[0], times)
            if in_target or 2 * np.sum(moving >= 0.5) > len(moving):
                raise InputError(
                    f"{cells.table.place(int(rows[0]))}, and on: rows that are close in "
                    f"{quoted(name)} are alike in {quoted(target) if in_target else 'most inputs'}"
                    ", as in a series, so a split at random would flatter every score. To test on "
                    f"the latest rows, set data.time = {quoted(name)} for the whole run. If the "
                    f"model is not for later rows, set data.confirm = [{quoted(name)}]."
                )


def names_time(name: str) -> bool:
    return any(own.fullmatch(heading(name)) for own in (CALENDAR_COLUMN, _BARE_TIME))


def _possible_times(
    cells: Cells, no_times: set[str], rows: Ints, settings: DataSettings
) -> Iterator[tuple[str, bool, bool]]:
    """Each column that could count time in `rows`, whether its name or its dates say that it does,
    and whether both do. Those that say so come first.
    """
    unnamed = []
    for at, name in enumerate(cells.columns):
        plain, dated = heading(name), bool((cells.kinds[at] == DATE).any())
        if (
            cells.index(name) < 0
            or name in no_times
            or _BIRTH.search(plain)
            or settings.confirms(name)
        ):
            continue
        times = cells.values[at, rows]
        if dated or names_time(name):
            yield name, True, dated and bool(_BARE_TIME.fullmatch(plain))
        elif _in_order(times := times[~np.isnan(times)]) or _is_regular(times):
            unnamed.append((name, False, False))
    yield from unnamed


def _in_order(times: Floats) -> bool:
    """Rising or falling, perhaps in several series one after another."""
    steps = np.sign(np.diff(times))
    return bool(abs(steps.sum()) >= max(0.8 * np.count_nonzero(steps), _FEWEST_TIMES - 1))


def _is_regular(times: Floats) -> bool:
    """Whether the values come at even steps, each as often as the last, as no measurement does."""
    distinct, counts = np.unique(times, return_counts=True)
    if len(distinct) < _FEWEST_ROWS:
        return False
    steps = np.diff(distinct)
    return bool(np.mean((steps < 1.2 * steps.min()) & (np.diff(counts) == 0)) >= 0.7)


def _only_rises(values: Floats, times: Floats) -> bool:
    steps = np.diff(values[np.argsort(times, kind="stable")])
    return not ((steps > 0).any() and (steps < 0).any())


def _series_labels(inputs: Floats, times: Floats) -> Iterator[Floats]:
    """The inputs that, as a shop's name does, have one row a value at each time, and few values."""
    _, moment, sizes = np.unique(times, return_inverse=True, return_counts=True)
    for values in inputs if sizes.max() > 1 else ():
        labels, label = np.unique(values, return_inverse=True)
        if len(labels) <= sizes.max() and np.bincount(moment * len(labels) + label).max() == 1:
            yield values


def _dependence(numbers: Floats, times: Floats, people: Ints, detrend: bool) -> Floats:
    """For each column, the correlation of ranks one time apart, beyond that of ranks far apart.

    It is 0 where chance could explain it. Where rows share a time, as several shops' do, the
    first is paired with the first of another time, and so on. With `detrend`, a smooth curve is
    taken out first, which leaves a random walk alike and makes noise of a mere effect of `times`.
    """
    order = np.lexsort([*_series_labels(numbers[1:], times), times])
    _, first, moment = np.unique(times[order], return_index=True, return_inverse=True)
    sizes, place = np.bincount(moment), np.arange(len(order)) - first[moment]
    if len(sizes) < (_FEWEST_ROWS if detrend else _FEWEST_TIMES):
        return np.zeros(len(numbers))
    columns, people = np.nan_to_num(numbers[:, order]), people[order]
    ranks = np.array([pl.Series(own).rank().to_numpy() for own in columns])
    varied = (ranks != np.median(ranks, axis=1, keepdims=True)).sum(1) >= _FEWEST_ROWS
    if detrend:
        # No curve follows the steps of a column with few values.
        varied &= [len(np.unique(own)) >= _FEWEST_ROWS for own in ranks]
        curves = np.polynomial.legendre.legvander(2 * moment / moment[-1] - 1, _TREND_DEGREE)
        ranks -= (curves @ np.linalg.lstsq(curves, ranks.T, rcond=None)[0]).T

    def apart(*lags: int) -> Floats:
        steps = []
        for lag in lags:
            ours = np.flatnonzero(place < np.append(sizes, np.zeros(lag))[moment + lag])
            theirs = first[moment[ours] + lag] + place[ours]
            steps.append((ranks[:, ours] - ranks[:, theirs])[:, people[ours] != people[theirs]])
        return np.hstack(steps) ** 2

    near, far = apart(1), apart(*(max(len(sizes) // part, 2) for part in (2, 3, 5)))
    if near.shape[1] < _FEWEST_ROWS or not far.size:
        return np.zeros(len(numbers))
    # Far lags alone would take two groups of rows that happen to differ for a trend.
    usual = np.minimum(far.mean(1), 2 * ranks.var(1))
    alike = 1 - near.mean(1) / np.maximum(usual, 1e-9)
    return alike * (varied & (usual > 1e-6) & (alike > 4.5 / near.shape[1] ** 0.5))
