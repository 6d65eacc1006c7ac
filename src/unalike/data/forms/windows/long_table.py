"""From a long table to its windows. Its rows are split first, so no window spans two splits."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import polars as pl
from pydantic import JsonValue

from unalike.core.errors import InputError, listed, quoted
from unalike.core.forms.form import DataForm
from unalike.data.config.settings import DataSettings
from unalike.data.forms.windows.channels import find
from unalike.data.forms.windows.cutting import Timeline
from unalike.data.rows import SPLITS
from unalike.data.sources import Source
from unalike.data.splitting.assignment import hold
from unalike.data.splitting.partitions import read_names
from unalike.data.splitting.periods import in_periods
from unalike.data.splitting.row_order import OUT_OF_TIME
from unalike.data.table.cells import Cells
from unalike.data.table.parsing import WORD, Floats
from unalike.data.table.table import Ints, Table

Values = Callable[[Cells, Ints], Floats]
"""The channels of some rows, as (rows, channels)."""

_TIME = "@time"


def facts(settings: DataSettings) -> dict[str, JsonValue]:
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


def overlap(settings: DataSettings) -> bool:
    keys = settings.windows
    return bool(keys and keys.stride and keys.stride < keys.length)


def marking_columns(form_facts: dict[str, JsonValue]) -> list[str]:
    """That of time, and then those that tell series apart."""
    series = form_facts["series"]
    assert isinstance(series, list)
    return [str(form_facts["time"]), *map(str, series)]


def cut(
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
    time, *series = (table.require(name, "data.windows") for name in marking_columns(form.facts))
    in_time = {} if roles.keys() & {"split", "group"} else {"time": time}
    used = {*roles.values(), time, *find(table, channels_of(form))}
    steps = replace(source, table=table.without(set(table.columns) - used), roles=in_time | roles)
    # What there is to say of targets and clients is said again of the windows.
    plain = settings.model_copy(update={"schema": None})
    said: list[str] = []
    cells, traits, layout, _ = hold(steps, plain, seed, said, site, unlabelled=True)
    notices += [notice for notice in said if notice.startswith(OUT_OF_TIME)]
    period = np.zeros(len(table), np.int64)
    if settings.periods:
        layout, arrived = in_periods(steps, cells, traits, layout, plain, seed)
        period[layout.order] = arrived
    cells.confirm(layout.order[: layout.bounds[0, -1]])
    notices += cells.notices

    clients, place = len(layout.names), np.zeros(len(table), np.int64)
    place[layout.order] = np.repeat(np.arange(3 * clients), np.diff(layout.bounds).ravel())
    split, owner = np.divmod(place, clients)
    codes = [owner, *(_codes(table, name, layout.order) for name in series)]
    line = Timeline.of(cells, time, layout.order, codes, keys.pause).parted([split, period])
    _report_pauses(table, line, notices)
    # Held-out windows do not overlap each other either, or a row would be scored many times.
    stride = keys.stride or keys.length
    strides = np.where(split[line.rows] == 0, stride, max(stride, keys.length))
    labelled = cells.kinds[cells.index(roles["target"]), line.rows] >= WORD
    ends = line.ends(labelled, keys.length, strides)
    ends = ends[np.argsort(table.origin_of(line.rows[ends]), kind="stable")]
    last = line.rows[ends]
    counts = np.bincount(place[last], minlength=3 * clients).reshape(3, clients)
    _check_counts(table, counts, np.diff(layout.bounds), layout.names, keys.length, notices)

    kept = {role: name for role, name in roles.items() if role in ("target", "client")}
    if settings.periods:
        kept["periods.column"] = roles.get("periods.column") or roles["time"]
    picked = _picked(table, list(kept.values()), last)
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


def new_windows(
    cells: Cells, form: DataForm, values: Values, client: str | None, notices: list[str]
) -> tuple[Floats, pl.Series]:
    """For each row the window that ends there, and how many rows that is made of."""
    table, rows = cells.table, np.arange(len(cells.table))
    length, pause = form.facts["length"], form.facts["pause"]
    assert isinstance(length, int)
    assert isinstance(pause, int | float)
    time, *series = marking_columns(form.facts)
    codes = [_codes(table, name, rows) for name in find(table, [client or "", *series])]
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


def channels_of(form: DataForm) -> list[str]:
    channels = form.facts["channels"]
    assert isinstance(channels, list)
    return list(map(str, channels))


def _codes(table: Table, column: str, rows: Ints) -> Ints:
    codes = np.zeros(len(table), np.int64)
    codes[rows] = read_names(table, column, rows)[1]
    return codes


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


def _picked(table: Table, columns: Sequence[str], rows: Ints) -> Table:
    """`rows` come origin after origin."""
    own = np.split(rows, table.origin_of(rows).searchsorted(np.arange(1, len(table.origins))))
    origins = [
        replace(origin, lines=origin.lines[some - start])
        for origin, some, start in zip(table.origins, own, table.edges)
    ]
    return Table({n: [table.text(n).gather(rows)] for n in columns}, origins, notices=table.notices)
