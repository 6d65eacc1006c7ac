"""From a long table to its windows. Its rows are split first, so no window spans two splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import JsonValue

from unalike.core.errors import InputError, listed, quoted
from unalike.core.forms.form import DataForm
from unalike.data.config.settings import DataSettings
from unalike.data.rows import SPLITS
from unalike.data.sources import Source
from unalike.data.splitting.assignment import read_codes, read_times, split_dataset
from unalike.data.table import limits
from unalike.data.table.cells import Cells
from unalike.data.table.parsing import WORD, Floats
from unalike.data.table.table import Ints, Table

Values = Callable[[Cells, Ints], Floats]
"""The channels of some rows, as (rows, channels)."""

_TIME = "@time"


@dataclass(frozen=True)
class Timeline:
    """`rows` series after series, each in the order of time. `fresh` marks where a stretch starts.

    `pauses` are the rows that come after one.
    """

    rows: Ints
    fresh: NDArray[np.bool_]
    pauses: Ints

    @classmethod
    def of(cls, cells: Cells, time: str, rows: Ints, series: Sequence[Ints], pause: float) -> Self:
        """Each of `series` has a code for every row of the table. Equal codes make a series."""
        times = read_times(cells, time, rows, "data.windows")
        rows = rows[np.lexsort([times[rows], *(codes[rows] for codes in reversed(series))])]
        fresh = _find_changes(rows, series)
        steps = np.diff(times[rows], prepend=np.nan)
        if len(again := np.flatnonzero(~fresh & (steps == 0))):
            first, second = sorted(rows[again[0] - 1 : again[0] + 1].tolist())
            raise InputError(
                f"{cells.describe(time, second)}, as at {cells.table.place(first)}, so their order "
                "is in doubt. If they are of two series, name the column that says which in "
                "data.windows.series. Otherwise use a finer time, or a count of the rows."
            )
        paused = np.zeros_like(fresh)
        for start, stop in pairwise([*np.flatnonzero(fresh).tolist(), len(rows)]):
            if len(own := steps[start + 1 : stop]):
                # The lower median is a step that occurs. Rounding must not decide a tie.
                usual = np.quantile(own, 0.5, method="lower")
                paused[start + 1 : stop] = own > pause * usual * (1 - 1e-3)
        return cls(rows, fresh | paused, rows[paused])

    def parted(self, codes: Sequence[Ints]) -> "Timeline":
        """A stretch also ends wherever one of these changes."""
        return Timeline(self.rows, self.fresh | _find_changes(self.rows, codes), self.pauses)

    @property
    def ages(self) -> Ints:
        """For each place, how many rows of its stretch come before it."""
        places = np.arange(len(self.rows))
        return places - np.maximum.accumulate(places * self.fresh)

    def ends(self, labelled: NDArray[np.bool_], length: int, strides: Ints) -> Ints:
        """The places at which whole windows end: at labelled rows, as early as strides allow."""
        possible = np.flatnonzero(labelled & (self.ages >= length - 1))
        stretch = np.cumsum(self.fresh)[possible]
        following = np.minimum(
            possible.searchsorted(possible + strides[possible]),
            stretch.searchsorted(stretch, "right"),
        )
        chosen, at = [], 0
        while at < len(possible):
            chosen.append(at)
            at = following[at]
        return possible[chosen]

    def windows(self, values: Floats, ends: Ints, length: int) -> Floats:
        """As (ends, channels, length). A stretch's first row stands in for those before it."""
        advice = "Raise data.windows.stride, or give fewer rows."
        cells = len(ends) * length * values.shape[1]
        limits.check(cells, limits.CELLS // 8, "The set of windows", "values", advice)
        places = ends[:, None] - np.minimum(np.arange(length)[::-1], self.ages[ends, None])
        return values[places].transpose(0, 2, 1)


def _find_changes(rows: Ints, codes: Sequence[Ints]) -> NDArray[np.bool_]:
    """Whether each row is the first, or differs from the one before in some code."""
    changed = np.arange(len(rows)) == 0
    for own in codes:
        changed[1:] |= np.diff(own[rows]) != 0
    return changed


def describe_windows(settings: DataSettings) -> dict[str, JsonValue]:
    """All that it takes to cut new rows."""
    keys = settings.windows
    assert keys is not None
    if (time := keys.time or settings.time) is None:
        raise InputError("data.windows needs the rows' order. Name its column in data.time.")
    if settings.partition:
        raise InputError(
            "data.partition would scatter a series. Name the column of clients in data.client."
        )
    series: list[JsonValue] = [name for name in (keys.series, settings.group) if name]
    return {"length": keys.length, "time": time, "series": series, "pause": keys.pause}


def cut_windows(
    source: Source,
    form: DataForm,
    values: Values,
    settings: DataSettings,
    seed: int,
    notices: list[str],
    site: str | None,
) -> Source:
    """A source with a row for each window. All but its inputs are those of its last row."""
    keys, table, roles = settings.windows, source.table, source.roles
    assert keys is not None
    time, *series = (table.require(name, "data.windows") for name in form.order_columns)
    in_time = {} if roles.keys() & {"split", "group"} else {"time": time}
    used = {*roles.values(), time, *table.find_all(form.names("channels"))}
    steps = replace(source, table=table.only(used), roles=in_time | roles)
    plain = settings.model_copy(update={"schema": None})
    dataset = split_dataset(steps, plain, seed, notices, site, steps=True)
    cells, traits, layout = dataset.cells, dataset.keys, dataset.layout
    split, owner, period = np.zeros((3, len(table)), np.int64)
    split[layout.order], owner[layout.order] = layout.splits_and_owners
    if dataset.periods is not None:
        period[layout.order] = dataset.periods

    clients = len(layout.names)
    codes = [owner, *(read_codes(table, name, layout.order) for name in series)]
    line = Timeline.of(cells, time, layout.order, codes, keys.pause).parted([split, period])
    _report_pauses(table, line, notices)
    # Held-out windows do not overlap each other either, or a row would be scored many times.
    stride = keys.stride or keys.length
    strides = np.where(split[line.rows] == 0, stride, max(stride, keys.length))
    labelled = cells.kinds[cells.index(roles["target"]), line.rows] >= WORD
    ends = line.ends(labelled, keys.length, strides)
    ends = ends[np.argsort(table.origin_of(line.rows[ends]), kind="stable")]
    last = line.rows[ends]
    counts = np.bincount(split[last] * clients + owner[last], minlength=3 * clients).reshape(
        3, clients
    )
    _check_counts(table, counts, np.diff(layout.bounds), layout.names, keys.length, notices)

    kept = {role: name for role, name in roles.items() if role in ("target", "client")}
    if settings.periods:
        kept["periods.column"] = roles.get("periods.column") or roles["time"]
    picked = _pick_rows(table, list(kept.values()), last)
    if settings.guarded and (traits.times is not None or traits.groups is None):
        # As numbers: a few of the dates might not show whether the day or the month comes first.
        kept["time"], times = _TIME, pl.Series(cells.values[cells.index(time), last])
        picked = replace(picked, parts=picked.parts | {_TIME: [times]})
    return replace(
        source,
        table=picked,
        roles=kept,
        x=line.windows(values(cells, line.rows), ends, keys.length),
        splits=split[last],
        strata={name: (words, own[last]) for name, (words, own) in source.strata.items()},
        groups=traits.groups[last] if "group" in roles and traits.groups is not None else None,
        identifiers={name: column.picked(last) for name, column in source.identifiers.items()},
        form=form,
        positions=last - table.edges[table.origin_of(last)],
    )


def cut_new_windows(
    cells: Cells, form: DataForm, values: Values, client: str | None, notices: list[str]
) -> tuple[Floats, pl.Series]:
    """For each row the window that ends there, and how many rows that is made of."""
    table, rows = cells.table, np.arange(len(cells.table))
    length, pause = form.channel_shape[1], float(str(form.facts["pause"]))
    time, *series = form.order_columns
    codes = [read_codes(table, name, rows) for name in table.find_all([client or "", *series])]
    line = Timeline.of(cells, table.require(time, "it puts the rows in order"), rows, codes, pause)
    _report_pauses(table, line, notices)
    ends = np.argsort(line.rows)
    sizes = np.minimum(line.ages[ends] + 1, length)
    if short := np.count_nonzero(sizes < length):
        notices.append(
            f"{short:,} of {len(rows):,} rows come too early in their series to end a window of "
            f'{length:,} (see "window_rows"). The first row stands in for those before it.'
        )
    return line.windows(values(cells, line.rows), ends, length), pl.Series("window_rows", sizes)


def _report_pauses(table: Table, line: Timeline, notices: list[str]) -> None:
    if len(line.pauses):
        notices.append(
            f"No window spans a pause in time (data.windows.pause): there are {len(line.pauses):,}"
            f", the first before {table.place(int(line.pauses.min()))}."
        )


def _check_counts(
    table: Table, windows: Ints, rows: Ints, names: Sequence[str], length: int, notices: list[str]
) -> None:
    """`windows` and `rows` are counts by split and client."""
    for split, made, held in zip(SPLITS, windows, rows):
        lack = f"no {length:,} {split} rows follow one another and end in a target"
        if split == "train" and not made.any():
            raise InputError(f"In {table.name}, {lack}. Lower data.windows.length.")
        if short := [name for name, some, any_ in zip(names, made, held) if any_ and not some]:
            notices.append(
                f"At {listed(short)}, {lack}, so there is no {quoted(split)} window. Lower "
                "data.windows.length, or change data.split."
            )


def _pick_rows(table: Table, columns: Sequence[str], rows: Ints) -> Table:
    """`rows` come origin after origin."""
    own = np.split(rows, table.origin_of(rows).searchsorted(np.arange(1, len(table.origins))))
    origins = [
        replace(origin, lines=origin.lines[some - start])
        for origin, some, start in zip(table.origins, own, table.edges)
    ]
    return Table({n: [table.text(n).gather(rows)] for n in columns}, origins, notices=table.notices)
