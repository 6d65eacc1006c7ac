"""Which rows of a user's data are used, who holds each, and in which split."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from unalike.core.errors import InputError, listed, quoted
from unalike.data.cells import Cells
from unalike.data.config.settings import DataSettings, PeriodKeys
from unalike.data.io.image_folders import ImageFolder
from unalike.data.sources import Source
from unalike.data.splitting.cut_off import read_cut_off, refuse_one_side, split_at
from unalike.data.splitting.leakage import refuse_leaks, refuse_repeats, refuse_series
from unalike.data.splitting.outcomes import read_events, rows_with_outcomes
from unalike.data.splitting.partitions import BY_LABEL, partition_rows, read_names
from unalike.data.splitting.people import (
    ParsedSource,
    People,
    find_parted,
    find_people,
    undeclared_columns,
)
from unalike.data.splitting.splits import RowAssignment, RowOrder, SplitKeys, lay_out, read_splits
from unalike.data.table import limits
from unalike.data.table.names import are_codes, canonical, label_key, lookalikes
from unalike.data.table.parsing import DATE, NA, NUMBER, PADDED, WORD, Floats
from unalike.data.table.table import Ints, Table, factorised


@dataclass(frozen=True)
class SplitDataset(ParsedSource):
    """Every simulated client's rows, or those of one real `site`, in the order of `layout`.

    `periods` has the period of each row in that order. `left_out` counts each client's training
    rows that were dropped for a rare label.
    """

    seed: int
    site: str | None
    keys: SplitKeys
    layout: RowOrder
    people: People
    periods: Ints | None = None
    left_out: Ints | None = None

    @cached_property
    def min_count(self) -> int:
        """The fewest people behind a figure that leaves a client.

        One user's device has no other people to hide among.
        """
        one_user = self.source.users is not None and not self.source.users.any()
        return self.settings.min_count if self.settings.controlled and not one_user else 1


def split_dataset(
    source: Source,
    settings: DataSettings,
    seed: int,
    notices: list[str],
    site: str | None = None,
    steps: bool = False,
) -> SplitDataset:
    """With `site`, that client alone: its rows where the data names clients, and else all.

    `steps` are rows that windows will be cut from. They need no target, and what there is to say
    of targets and people is said later, of the windows.
    """
    roles, target, remarks = source.roles, source.roles["target"], [] if steps else notices
    table = relabel(source.table, target, settings, remarks)
    cells = _parse(table, source, settings)
    parsed = ParsedSource(source, settings, cells)
    rows = _rows_with_a_target(parsed, remarks)
    rows = np.arange(len(table)) if steps else rows
    if site is not None and "client" in roles:
        rows = _rows_of(site, table, roles["client"], rows)
    outcome = settings.name_outcome(target)
    rows = rows_with_outcomes(outcome, cells, rows, notices)
    labels = _label_codes(cells, target)
    if outcome.event:
        # Each split gets its share of the events.
        labels = np.zeros_like(labels)
        labels[rows] = read_events(outcome, cells, rows)
    keys = SplitKeys(
        labels,
        read_codes(table, roles["group"], rows) if "group" in roles else None,
        read_times(cells, roles["time"], rows) if "time" in roles else None,
    )
    splits = None if source.splits is None else source.splits[rows]
    if "split" in roles:
        splits = read_splits(table, roles["split"], rows)

    # A partition deals people whole, so they are found among all rows first.
    assignment = RowAssignment([site or ""], rows, np.zeros_like(rows), splits)
    if site is None and not settings.partition:
        assignment = _own_clients(source, assignment, settings)
    people = _find_dependence(parsed, keys, assignment, remarks)
    keys = replace(keys, groups=people.groups)
    if site is None and settings.partition:
        if source.clients or "client" in roles:
            raise InputError("This data has clients of its own. Remove data.partition.")
        numeric = settings.task == "regression" or settings.outcome
        if numeric or len(np.unique(keys.labels[rows])) > limits.VALUES:
            refuse_partition_by_label(settings, target)
        assignment = partition_rows(settings.partition, keys, rows, splits, seed)
    if assignment.splits is not None:
        _check_given_splits(parsed, keys, assignment)
    elif settings.test_from is not None:
        cut = read_cut_off(settings.test_from, cells, roles["time"], int(rows[0]))
        assignment = split_at(cut, assignment, keys, settings, seed, notices)
        if site is None:
            refuse_one_side(assignment, settings, table.name)

    layout = lay_out(assignment, keys, settings, seed, notices)
    dataset = SplitDataset(source, settings, cells, seed, site, keys, layout, people)
    if settings.periods:
        dataset = _in_periods(dataset, settings.periods)
    cells.confirm(dataset.layout.train)
    notices += cells.notices
    refuse_leaks(parsed, people, dataset.layout)
    return dataset


def _find_dependence(
    parsed: ParsedSource, keys: SplitKeys, assignment: RowAssignment, notices: list[str]
) -> People:
    """Find the people, and refuse rows that depend on one another in a way that is in doubt."""
    source, settings = parsed.source, parsed.settings
    tested = isinstance(settings.split, str) or settings.split[0] < 1
    tested |= settings.test_from is not None
    checked = bool(settings.guarded and tested and parsed.inputs)
    unordered, undecided = keys.times is None, checked and settings.group is None
    if source.users is not None:
        # A rating's person is its user, whose place is told apart only within a client.
        users = source.users * len(assignment.names)
        users[assignment.rows] += assignment.owner
        people = People(users, keys.groups)
    elif keys.groups is None and (source.identifiers or undecided):
        people = find_people(parsed, assignment, unordered and undecided, notices)
    else:
        people = People(source.groups if keys.groups is None else keys.groups, keys.groups)
    clients = [assignment.rows[own] for own in assignment.places()] if checked else []
    unnamed = [
        people.one_row_each(rows)
        for name, rows in zip(assignment.names, clients)
        if len(rows) and not people.are_named(name)
    ]
    if unnamed and undecided and (unordered or not settings.periods):
        refuse_repeats(parsed, unnamed)
    if checked and unordered and assignment.splits is None and not settings.periods:
        refuse_series(parsed, people, clients)
    return people


def refuse_partition_by_label(settings: DataSettings, target: str) -> None:
    if settings.partition and settings.partition.kind in BY_LABEL:
        raise InputError(
            f"data.partition.kind {quoted(settings.partition.kind)} deals rows by class, and "
            f'{quoted(target)} is not a class. Use "iid", "quantity" or "file".'
        )


def read_codes(table: Table, column: str, rows: Ints) -> Ints:
    """For every row of the table, a number for its cell. Those of `rows` may not be empty."""
    codes = np.zeros(len(table), np.int64)
    codes[rows] = read_names(table, column, rows)[1]
    return codes


def _parse(table: Table, source: Source, settings: DataSettings) -> Cells:
    names = {name for role, name in source.roles.items() if role in ("client", "split", "group")}
    categories = settings.schema.categories if settings.schema else settings.categories
    textual = {table.headings.find(name) or name for name in categories}
    # Unused columns still show the file's form, as they will when new rows are read.
    unused = undeclared_columns(source, settings)
    return Cells(table, table.without([*names, *unused]).columns, settings, textual, unused)


def _rows_of(site: str, table: Table, column: str, rows: Ints) -> Ints:
    names, owner = read_names(table, column, rows)
    own = [index for index, name in enumerate(names) if canonical(name) == canonical(site)]
    if not len(rows := rows[np.isin(owner, own)]):
        raise InputError(
            f"{table.name} has no row with a target where {quoted(column)} is {quoted(site)}: it "
            f"has {listed(names)}. Give data with this name there, or with no such column."
        )
    return rows


def relabel(table: Table, target: str, settings: DataSettings, notices: list[str]) -> Table:
    if not settings.labels:
        return table
    words, codes = factorised(table.text(target))
    labels = {canonical(old): new for old, new in settings.labels.items()}
    found = set(map(canonical, words))
    if unused := [old for old in settings.labels if canonical(old) not in found]:
        notices.append(f"data.labels has {listed(unused)}, which {quoted(target)} never is.")
    new = [settings.labels.get(word, labels.get(canonical(word), word)) for word in words]
    spelled = pl.Series(new, dtype=pl.String)
    return replace(table, parts=table.parts | {target: [spelled.gather(codes)]})


def _rows_with_a_target(parsed: ParsedSource, notices: list[str]) -> Ints:
    source, settings, cells = parsed.source, parsed.settings, parsed.cells
    table, target = cells.table, parsed.target
    kinds, advice = cells.kinds[cells.index(target)], ""
    if (kinds == NA).any():
        known = np.flatnonzero(kinds >= WORD)
        if "split" in source.roles:
            known = known[read_splits(table, source.roles["split"], known) == 0]
        named = "NA" in settings.labels.values() or isinstance(source.x, ImageFolder)
        if settings.schema:
            named = "NA" in (settings.schema.classes or ())
        if named or (not settings.schema and are_codes(cells.tally(target, known))):
            if not named:
                notices.append(_na_as_a_class(cells, target))
            kinds[kinds == NA] = WORD
        elif (kinds == WORD).any() and not settings.schema:
            advice = ' If "NA" is a class, set data.labels = { NA = "NA" }.'
    rows = np.flatnonzero(kinds >= WORD)
    if not len(rows):
        raise InputError(f"{table.name} has no row with a value for {quoted(target)}. Add rows.")
    if len(rows) < len(table):
        notices.append(
            f"Left out rows without {quoted(target)}: {len(table) - len(rows):,} of "
            f"{len(table):,}, the first at {table.place(int((kinds < WORD).argmax()))}.{advice}"
        )
    return rows


def _na_as_a_class(cells: Cells, target: str) -> str:
    """A notice; or an error, where the table also writes NA for a missing number."""
    cell = cells.describe(target, int((cells.kinds[cells.index(target)] == NA).argmax()))
    remedy = 'If it means no label, set data.missing = ["NA"].'
    if any((kinds == NA).any() and (kinds >= NUMBER).any() for kinds in cells.kinds):
        raise InputError(
            f"{cell}, which may be a class, though among numbers it marks a missing value. "
            f'{remedy} If it is a class, set data.labels = {{ NA = "NA" }}.'
        )
    return f"{cell}, which is read as a class. {remedy}"


def read_times(cells: Cells, column: str, rows: Ints, key: str = "data.time") -> Floats:
    """For every row of the table. Those of `rows` must all be numbers, or all dates."""
    kinds = cells.kinds[cells.index(column), rows]
    wanted = [NUMBER, PADDED] if 2 * np.sum(kinds >= NUMBER) > np.sum(kinds >= WORD) else [DATE]
    if len(blank := rows[np.isnan(cells.as_values(column, rows, wanted, ""))]):
        raise InputError(
            f"{cells.describe(column, int(blank[0]))}, so {key} cannot place the row. "
            "Fill it in, or remove the row."
        )
    return cells.values[cells.index(column)]


def _label_codes(cells: Cells, target: str) -> Ints:
    """A number for each row's target, in an order that does not depend on how it is written."""
    kinds, values = cells.kinds[cells.index(target)], cells.values[cells.index(target)]
    if np.isin(kinds[kinds >= WORD], [NUMBER, PADDED]).all():
        numbers, codes = np.unique(np.nan_to_num(values) + 0.0, return_inverse=True)
        keys = pl.Series(numbers).cast(pl.String).str.strip_suffix(".0")
    else:
        words, codes = cells.distinct(target)
        key = label_key(cells.tally(target, np.arange(len(kinds))))
        keys = pl.Series([key(word) for word in words])
    return factorised(keys)[1][codes]


def _own_clients(source: Source, whole: RowAssignment, settings: DataSettings) -> RowAssignment:
    table, roles, rows, splits = source.table, source.roles, whole.rows, whole.splits
    if source.clients:
        return RowAssignment(source.clients, rows, table.origin_of(rows), splits)
    if "client" in roles:
        names, owner = read_names(table, roles["client"], rows)
        if (pair := lookalikes(names)) and not settings.confirms(roles["client"]):
            raise InputError(
                f"{table.name} has the clients {quoted(pair[0])} and {quoted(pair[1])}. If they "
                "are one, spell them alike. If they are two, set data.confirm = "
                f"[{quoted(roles['client'])}]."
            )
        return RowAssignment(names, rows, owner, splits)
    if source.x is None:
        remedy = "Name the column of clients with --client (data.client)"
        remedy += ", give a file for each client"
    elif isinstance(source.x, ImageFolder):
        remedy = "Lay the images out as client/class/file"
    else:
        remedy = 'Give the arrays of each client apart, or a "client" array in a .npz file'
    raise InputError(
        f"{table.name} would be a single client. {remedy}, or deal the rows with data.partition."
    )


def _check_given_splits(parsed: ParsedSource, keys: SplitKeys, assignment: RowAssignment) -> None:
    source = parsed.source
    if "group" in source.roles and keys.groups is not None:
        people = keys.groups[assignment.rows] * len(assignment.names) + assignment.owner
        if len(parted := assignment.rows[find_parted(people, assignment.splits)]):
            raise InputError(
                f"{source.table.describe(source.roles['group'], int(parted[0]))}, which an earlier "
                "row has in another split. Give a group's rows one split, or remove data.group."
            )
    if keys.times is not None and parsed.settings.steps == 1:
        raise InputError("Both data.time and the partition's file give splits. Remove one.")


def _in_periods(dataset: SplitDataset, wanted: PeriodKeys) -> SplitDataset:
    """With each client's split in the order of the periods, and drawn anew within each.

    Splits that the user gave stay, and so do those by group, as a group may span periods.
    """
    source, settings, keys, layout = dataset.source, dataset.settings, dataset.keys, dataset.layout
    seed = dataset.seed
    # In the source's order, so that what is drawn here does not follow from the first draw.
    back = np.argsort(layout.order)
    rows, splits, owner = (own[back] for own in (layout.order, *layout.splits_and_owners))
    periods = _read_periods(dataset, rows, wanted)
    filed = settings.partition is not None and settings.partition.path is not None
    given = filed or source.splits is not None or "split" in source.roles
    if not given and keys.groups is None:
        for period in np.unique(periods).tolist():
            own = periods == period
            names = [f"{name}, period {period}" for name in layout.names]
            drawn = lay_out(RowAssignment(names, rows[own], owner[own]), keys, settings, seed, [])
            splits[rows.searchsorted(drawn.order)] = drawn.splits_and_owners[0]
    times = [keys.times[rows]] if settings.guarded and keys.times is not None else []
    by_period = np.lexsort([*times, periods])
    assignment = RowAssignment(layout.names, rows[by_period], owner[by_period], splits[by_period])
    layout = lay_out(assignment, replace(keys, times=None), settings, seed, [])
    trained = np.bincount(periods[splits == 0], minlength=len(wanted.starts))
    if dataset.site is None and not trained.all():
        raise InputError(
            f"{source.table.name} has no training row in the period that starts at "
            f"{wanted.starts[int(trained.argmin())]}. Remove that from data.periods.starts."
        )
    return replace(dataset, layout=layout, periods=periods[rows.searchsorted(layout.order)])


def _read_periods(dataset: SplitDataset, rows: Ints, keys: PeriodKeys) -> Ints:
    source, cells, settings = dataset.source, dataset.cells, dataset.settings
    if (column := source.roles.get("periods.column") or source.roles.get("time")) is None:
        raise InputError(
            f"The rows of data.{settings.form} have no column that places them in time. "
            "Remove data.periods."
        )
    kinds, values = cells.kinds[cells.index(column), rows], cells.values[cells.index(column), rows]
    if len(odd := rows[~np.isin(kinds, [DATE] if keys.dated else [NUMBER, PADDED])]):
        wanted = "a date such as 2024-01-31" if keys.dated else "a number"
        blank = cells.kinds[cells.index(column), odd[0]] < WORD
        remedy = "Fill it in, or remove the row" if blank else "Mend it, or those"
        raise InputError(
            f"{cells.describe(column, int(odd[0]))}, and data.periods.starts needs {wanted} "
            f"there. {remedy}."
        )
    periods = np.searchsorted(keys.edges, values, "right") - 1
    if len(early := rows[periods < 0]):
        raise InputError(
            f"{cells.describe(column, int(early[0]))}, which is before the first of "
            f"data.periods.starts, {quoted(keys.starts[0])}. Start earlier, or remove the row."
        )
    return periods
