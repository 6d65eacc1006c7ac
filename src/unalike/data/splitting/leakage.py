"""Data on which a test would flatter any model. Each client judges its own rows.

An input may be the target in other words. A column may name people, whatever it is called: it has
many values, each in a few alike rows. The rows may be a series in time, which a split at random
tears apart. Harmless data, such as postcodes, can look just the same. So these checks only refuse,
and the user says which it is.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed, quoted
from unalike.data.cells import Cells
from unalike.data.config.outcome import OUTCOME_KEYS
from unalike.data.splitting.follow_up import refuse_follow_up
from unalike.data.splitting.people import ParsedSource, People
from unalike.data.splitting.splits import RowOrder
from unalike.data.table.names import heading
from unalike.data.table.parsing import DATE, NUMBER, PADDED, WORD, Floats
from unalike.data.table.table import Ints
from unalike.disclosure.persons import names_things

_FEWEST_PEOPLE, _MOST_ROWS, _GOOD_TEST = 30, 400, 0.93
_MOST_CLASSES = _FEWEST_STEPS = 20
_FEWEST_VALUES, _FEW_ROWS, _LARGEST_CLIENTS = 15, 30, 4
_ALIKE, _VERY_ALIKE = 0.1, 0.5
"""The correlation of a value's targets that matters, where it has few rows and where many."""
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


def refuse_leaks(parsed: ParsedSource, people: People, layout: RowOrder) -> None:
    cells, target = parsed.cells, parsed.target
    if not (inputs := [name for name in parsed.inputs if not parsed.settings.confirms(name)]):
        return
    # Clients too small to tell by themselves may do so together.
    trained = [*layout.train_by_client.values(), *[layout.train] * (len(layout.names) > 1)]
    clients = [*map(people.one_row_each, trained)]
    # So many in a row would be right by chance at hardly any client, if a test is a good one.
    streak = math.log(0.05 / len(clients)) / math.log(_GOOD_TEST)
    for rows in (rows for rows in clients if len(rows) >= _FEWEST_PEOPLE):
        y = cells.as_numbers([target], rows)[0]
        order = np.argsort(y, kind="stable")
        rows, y = rows[order], y[order]
        starts = np.flatnonzero(np.diff(y, prepend=np.nan) != 0)
        sizes = np.diff(starts, append=len(y))
        if len(starts) > _MOST_CLASSES and (cells.kinds[cells.index(target), rows] != WORD).all():
            some = starts[:: len(starts) // _MOST_ROWS + 1]
            leaking = _rise_together(cells.as_numbers(inputs, rows[some]), y[some])
        elif len(y) - sizes.max() >= 10 and len(y) - len(starts) >= 20:
            label = np.arange(len(starts)).repeat(sizes)
            kept = np.arange(len(y)) - starts[label] < max(_MOST_ROWS // len(starts), 5)
            numbers = cells.as_numbers(inputs, rows[kept])
            # A cell that is filled for just one class gives that away too.
            forms = numbers, np.isnan(numbers) * 1.0
            leaking = np.logical_or(*(_follow_classes(own, label[kept], streak) for own in forms))
        else:
            continue
        if names := [inputs[at] for at in np.flatnonzero(leaking).tolist()]:
            written = f"[{', '.join(map(quoted, names))}]"
            raise InputError(
                f"{cells.table.place(int(rows.min()))}, and on: the target {quoted(target)} is all "
                f"but copied in {listed(names)}, so any model would seem perfect. To leave it out, "
                f"set data.ignore = {written}. If it is truly known before the target is, set "
                f"data.confirm = {written}."
            )
    refuse_follow_up(parsed, inputs, clients)


def _rise_together(numbers: Floats, y: Floats) -> NDArray[np.bool_]:
    """Whether each column is the rising `y` on another scale, or but for rounding."""
    with np.errstate(all="ignore"):
        steps, known = np.diff(numbers, axis=1), ~np.isnan(numbers)
        up, down = (steps > 0).sum(1), (steps < 0).sum(1)
        ordered = (np.maximum(up, down) >= _FEWEST_STEPS) & (50 * np.minimum(up, down) <= up + down)
        counts = known.sum(1, keepdims=True)
        ours, theirs = (
            np.where(known, own - np.where(known, own, 0).sum(1, keepdims=True) / counts, 0)
            for own in (numbers, y)
        )
        left = 1 - (ours * theirs).sum(1) ** 2 / (ours**2).sum(1) / (theirs**2).sum(1)
    # One wild row would make any two columns correlate.
    return ordered | ((left < 1e-5) & (np.abs(up - down) >= _FEWEST_STEPS))


def _follow_classes(numbers: Floats, label: Ints, streak: float) -> NDArray[np.bool_]:
    """Whether each column has a value of its own for each class. `label` rises from 0."""
    starts, known = np.flatnonzero(np.diff(label, prepend=-1)), ~np.isnan(numbers)
    with np.errstate(all="ignore"):
        counts = np.add.reduceat(known, starts, axis=1, dtype=np.int64)
        low, high = (end.reduce(numbers, axis=1, keepdims=True) for end in (np.fmin, np.fmax))
        values = np.where(known, (numbers - low) / (high - low), 0)
        sums, squares = np.add.reduceat(values, starts, axis=1), (values**2).sum(1)
        means, filled = sums / counts, counts.sum(1)
        within = squares - np.nansum(sums * means, axis=1)
        left = within / (squares - sums.sum(1) ** 2 / filled)
        distinct = np.fmin.reduce(np.diff(np.sort(means, axis=1)), axis=1) > 1e-9
    # A yes or no that is wrong in one row of forty leaves a tenth unexplained.
    marks = (len(starts) == 2) & ((values == 0) | (values == 1)).all(1)
    enough = (filled - counts.max(1) >= 10) & (filled >= _FEWEST_PEOPLE)
    # It takes some 25 more rows to make up for each wrong one.
    enough &= ~marks | (filled >= streak + 25 * left * filled / 4)
    return enough & distinct & (left <= np.where(marks, 0.1, 0.003))


@np.errstate(over="ignore", invalid="ignore")
def refuse_repeats(parsed: ParsedSource, clients: Sequence[Ints]) -> None:
    """`clients` has each one's rows, one for each person that is known already."""
    clients = sorted(clients, key=len, reverse=True)
    rows, sizes = np.concatenate(clients), [len(own) for own in clients]
    owner, target = np.repeat(np.arange(len(sizes)), sizes), parsed.target
    y = pl.Series(parsed.cells.as_numbers([target], rows)[0]).rank().to_numpy()
    y = y - (np.bincount(owner, y) / sizes)[owner]
    # Small clients show it only together, and numbers that start anew at each only apart.
    edges = np.cumsum([0, *sizes[: _LARGEST_CLIENTS * (len(sizes) > 1)]]).tolist()
    parts = [slice(None), *(slice(*ends) for ends in pairwise(edges))]
    found = []
    for column, codes, numeric in _coded_columns(parsed, rows):
        alike = max(_correlation(codes[own], y[own], owner[own], numeric) for own in parts)
        if alike and not _is_a_common_effect(codes, y, owner):
            found.append((alike, column))
    if found:
        name = quoted(max(found)[1])
        raise InputError(
            f"{parsed.source.table.name}: {name} has many values that repeat, and rows with the "
            f"same one are alike in {quoted(target)}. If it names people, a model would be tested "
            f"on those that it has seen: set data.group = {name} for the whole run. If it is a "
            f"category that new rows will have too, set data.confirm = [{name}]; or, if all rows "
            "are independent, data.group = false."
        )


def _coded_columns(parsed: ParsedSource, rows: Ints) -> Iterator[tuple[str, Floats, bool]]:
    """Those of texts or whole numbers, unused ones too: name, codes, and whether numbers."""
    source, settings, cells = parsed.source, parsed.settings, parsed.cells
    table = (source.whole or source.table).without(source.roles.values())
    categories = settings.schema.categories if settings.schema else settings.categories
    forced = set(map(heading, categories))
    names = [
        name
        for name in table.columns
        if not (settings.confirms(name) or heading(name) in forced)
        and not (names_things(name) or _names_time(name))
    ]
    unused = [name for name in names if cells.index(name) < 0]
    more = Cells(table, unused, settings, unused)
    for name in names:
        own = cells if cells.index(name) >= 0 else more
        kinds, codes = own.kinds[own.index(name), rows], own.values[own.index(name), rows]
        if numeric := 2 * np.sum(kinds == NUMBER) > np.sum(kinds >= WORD):
            if (codes > np.floor(codes)).any():
                continue
        elif np.isin(kinds, (WORD, PADDED)).any():
            codes = np.where(kinds >= WORD, own.distinct(name)[1][rows], np.nan)
        else:
            continue
        if np.nanmax(codes) - np.nanmin(codes) >= _FEWEST_VALUES - 1:
            yield name, codes, bool(numeric)


def _correlation(codes: Floats, y: Floats, owner: Ints, numeric: bool) -> float:
    """Of the targets of one value's rows at a client. It is 0 unless the values could be people's,
    and it is large enough to matter and beyond chance.
    """
    values, counts = np.unique(codes, return_counts=True)
    # One frequent value may stand for nobody, as "unknown" does.
    nobody = values[counts.argmax()] if 5 * counts.max() > len(y) else np.nan
    kept = ~np.isnan(codes) & (codes != nobody)
    codes, y, owner = codes[kept], y[kept], owner[kept]
    if 2 * len(y) < len(kept) or not y.std() or (numeric and not _are_serial_numbers(codes)):
        return 0.0
    _, value, counts = np.unique(codes, return_inverse=True, return_counts=True)
    if _FEWEST_VALUES * (counts * (counts - 1)).sum() > len(y) * (len(y) - 1):
        return 0.0
    person = np.unique(owner * len(counts) + value, return_inverse=True)[1]
    sizes = np.bincount(person)
    y, repeated = (y - y.mean()) / y.std(), sizes > 1
    if repeated.sum() < 10 or 3 * sizes[repeated].sum() < len(y):
        return 0.0
    sums = np.bincount(person, y)
    # For each value, its rows times the mean product of two of their targets.
    products = (sums**2 - np.bincount(person, y**2)) / np.maximum(sizes - 1, 1)
    if numeric:
        # Rows of one age are no more alike than those a year apart.
        products -= sums * np.convolve(sums / sizes, [0.5, 0, 0.5], "same")
    products, sizes = products[repeated], sizes[repeated]
    total, chance = products.sum(), np.sqrt(np.sum(2 * sizes / (sizes - 1) + numeric))
    # The second bound keeps a few values of a rare class from deciding.
    significant = total > max(4.5 * chance, 2 * np.sqrt(np.sum(products**2)))
    least = _ALIKE if np.median(counts[value]) <= _FEW_ROWS else _VERY_ALIKE
    return float(total / sizes.sum() * (significant and total >= least * sizes.sum()))


def _are_serial_numbers(numbers: Floats) -> bool:
    """Long, or spread evenly over their range, as counts and amounts are not."""
    found = np.quantile(numbers, shares := np.linspace(0, 1, 5))
    low, span = found[0], found[-1] - found[0]
    return bool(low >= 10_000 or (np.abs(found - low - shares * span) < 0.15 * span).all())


def _is_a_common_effect(codes: Floats, y: Floats, owner: Ints) -> bool:
    """Whether the values come in many rows at several clients, and mean the same at each."""
    known = ~np.isnan(codes)
    value, y, owner = np.unique(codes[known], return_inverse=True)[1], y[known], owner[known]
    if np.median(np.bincount(value)[value]) <= _FEW_ROWS:
        return False
    own = np.unique(owner * len(codes) + value, return_inverse=True)[1]
    # Sums over the pairs of rows with one value: at one client, and at two.
    (within, across), (near, far) = (
        np.diff([np.sum(np.bincount(key, each) ** 2) for key in (np.arange(len(y)), own, value)])
        for each in (y, np.ones_like(y))
    )
    return bool(2 * far > near and 2 * across * near > within * far)


@np.errstate(over="ignore", invalid="ignore")
def refuse_series(parsed: ParsedSource, people: People, clients: Sequence[Ints]) -> None:
    """`clients` has each one's rows, in the file's order. Rows of one group may be alike."""
    cells, target = parsed.cells, parsed.target
    columns = _find_times(parsed, people, max(clients, key=len))
    times_by_name = {name for name, named, _ in columns if named}
    others = [name for name in parsed.inputs if name not in times_by_name][:_MOST_INPUTS]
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


def _names_time(name: str) -> bool:
    return any(own.fullmatch(heading(name)) for own in (CALENDAR_COLUMN, _BARE_TIME))


def _find_times(parsed: ParsedSource, people: People, rows: Ints) -> list[tuple[str, bool, bool]]:
    """Each column that could count time in `rows`, whether its name or its dates say that it does,
    and whether both do. Those that say so come first.
    """
    cells, no_times = parsed.cells, {parsed.target, *people.columns.values()}
    no_times.update(name for key, name in parsed.source.roles.items() if key in OUTCOME_KEYS)
    named, unnamed = [], []
    for at, name in enumerate(cells.columns):
        plain, dated = heading(name), bool((cells.kinds[at] == DATE).any())
        exempt = name in no_times or _BIRTH.search(plain) or parsed.settings.confirms(name)
        if exempt or cells.index(name) < 0:
            continue
        times = cells.values[at, rows]
        if dated or _names_time(name):
            named.append((name, True, dated and bool(_BARE_TIME.fullmatch(plain))))
        elif _in_order(times := times[~np.isnan(times)]) or _is_regular(times):
            unnamed.append((name, False, False))
    return named + unnamed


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
