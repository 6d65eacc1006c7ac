"""Which rows of a user's data are used, who holds each, and in which split."""

from dataclasses import replace

import numpy as np
import polars as pl

from unalike.core.errors import InputError, listed, quoted
from unalike.data.config.settings import DataSettings
from unalike.data.identifiers import may_identify
from unalike.data.io.image_folders import ImageFolder
from unalike.data.sources import Source
from unalike.data.splitting.duplicates import NearDuplicates
from unalike.data.splitting.partitions import BY_LABEL, read_names
from unalike.data.splitting.people import People, find_people
from unalike.data.splitting.row_order import (
    RowAssignment,
    RowOrder,
    SplitKeys,
    lay_out,
    partitioned,
)
from unalike.data.splitting.series import refuse_series
from unalike.data.splitting.splits import read_splits
from unalike.data.table import limits
from unalike.data.table.cells import Cells
from unalike.data.table.names import are_codes, canonical, heading, label_key, lookalikes
from unalike.data.table.parsing import DATE, NA, NUMBER, PADDED, WORD, Floats
from unalike.data.table.table import Ints, Table, factorised


def hold(
    source: Source,
    settings: DataSettings,
    seed: int,
    notices: list[str],
    site: str | None = None,
    unlabelled: bool = False,
) -> tuple[Cells, SplitKeys, RowOrder, People]:
    """With `site`, that client alone: its rows where the data names clients, and else all.

    With `unlabelled`, rows without a target are held too.
    """
    roles, target = source.roles, source.roles["target"]
    table = _relabelled(source.table, target, settings, notices)
    cells = _cells(table, roles, settings)
    rows = _rows_with_a_target(cells, source, settings, notices)
    rows = np.arange(len(table)) if unlabelled else rows
    if site is not None and "client" in roles:
        rows = _rows_of(site, table, roles["client"], rows)

    groups, times = None, None
    if "group" in roles:
        groups = np.zeros(len(table), np.int64)
        groups[rows] = read_names(table, roles["group"], rows)[1]
    if "time" in roles:
        times = read_times(cells, roles["time"], rows)
    traits = SplitKeys(_label_codes(cells, target), groups, times)
    splits = None if source.splits is None else source.splits[rows]
    if "split" in roles:
        splits = read_splits(table, roles["split"], rows)
    # A partition deals people whole, so they are found among all rows first.
    dealt = site is None and settings.partition is not None
    holders = RowAssignment([site or ""], rows, np.zeros_like(rows), splits)
    if site is None and not dealt:
        holders = _holders(source, traits, rows, splits, settings, seed, notices)
    inputs = input_columns(source, settings)
    tested = isinstance(settings.split, str) or settings.split[0] < 1
    unordered = bool(settings.guarded and inputs and tested and times is None)
    copies = NearDuplicates(cells, target, inputs) if unordered and settings.group is None else None
    people = find_people(source, traits, holders, copies, settings, notices)
    if people.groups is not None:
        traits = replace(traits, groups=people.groups)
    if unordered and splits is None and not settings.periods:
        clients = (rows[places] for places in holders.places())
        refuse_series(cells, target, inputs, clients, traits.groups, settings)
    if dealt:
        holders = _holders(source, traits, rows, splits, settings, seed, notices)
    if groups is not None and holders.splits is not None:
        _refuse_parted_groups(table, roles["group"], groups, holders)
    if times is not None and holders.splits is not None and settings.steps == 1:
        raise InputError("Both data.time and the partition's file give splits. Remove one.")
    return cells, traits, lay_out(holders, traits, settings, seed, notices), people


def input_columns(source: Source, settings: DataSettings) -> list[str]:
    """Those of a table that may be inputs, in an order that is the same at every site."""
    if source.x is not None or settings.form:
        return []
    unused = [*source.roles.values(), *undeclared(source.table, source.roles, settings)]
    names = source.table.without(unused).columns
    return sorted((name for name in names if not may_identify(name)), key=heading)


def refuse_partition_by_label(settings: DataSettings, target: str) -> None:
    if settings.partition and settings.partition.kind in BY_LABEL:
        raise InputError(
            f"data.partition.kind {quoted(settings.partition.kind)} deals rows by class, and "
            f'{quoted(target)} is not a class. Use "iid", "quantity" or "file".'
        )


def undeclared(table: Table, roles: dict[str, str], settings: DataSettings) -> list[str]:
    """The columns that a schema leaves out."""
    if settings.schema is None:
        return []
    return table.without([*settings.schema.columns, *roles.values()]).columns


def _cells(table: Table, roles: dict[str, str], settings: DataSettings) -> Cells:
    names = {name for role, name in roles.items() if role in ("client", "split", "group")}
    categories = settings.schema.categories if settings.schema else settings.categories
    textual = {table.headings.find(name) or name for name in categories}
    # Unused columns still show the file's form, as they will when new rows are read.
    unused = undeclared(table, roles, settings)
    names.update(unused)
    columns = [name for name in table.columns if name not in names]
    return Cells(table, columns, settings, textual, unused)


def _rows_of(site: str, table: Table, column: str, rows: Ints) -> Ints:
    names, owner = read_names(table, column, rows)
    own = [index for index, name in enumerate(names) if canonical(name) == canonical(site)]
    if not len(rows := rows[np.isin(owner, own)]):
        raise InputError(
            f"{table.name} has no row with a target where {quoted(column)} is {quoted(site)}: it "
            f"has {listed(names)}. Give data with this name there, or with no such column."
        )
    return rows


def _relabelled(table: Table, target: str, settings: DataSettings, notices: list[str]) -> Table:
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


def _rows_with_a_target(
    cells: Cells, source: Source, settings: DataSettings, notices: list[str]
) -> Ints:
    table, target = cells.table, source.roles["target"]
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


def _holders(
    source: Source,
    traits: SplitKeys,
    rows: Ints,
    splits: Ints | None,
    settings: DataSettings,
    seed: int,
    notices: list[str],
) -> RowAssignment:
    table, roles = source.table, source.roles
    if settings.partition:
        if source.clients or "client" in roles:
            raise InputError("This data has clients of its own. Remove data.partition.")
        if settings.task == "regression" or len(np.unique(traits.labels[rows])) > limits.VALUES:
            refuse_partition_by_label(settings, roles["target"])
        return partitioned(settings.partition, traits, rows, splits, seed)
    if source.clients:
        return RowAssignment(source.clients, rows, table.origin_of(rows), splits)
    if "client" in roles:
        names, owner = read_names(table, roles["client"], rows)
        if pair := lookalikes(names):
            notices.append(
                f"{quoted(pair[0])} and {quoted(pair[1])} are read as different clients. "
                "If they are one, spell them alike."
            )
        return RowAssignment(names, rows, owner, splits)
    if source.x is None:
        remedy = (
            "Name the column of clients with --client (data.client), give a file for each client"
        )
    elif isinstance(source.x, ImageFolder):
        remedy = "Lay the images out as client/class/file"
    else:
        remedy = 'Give the arrays of each client apart, or a "client" array in a .npz file'
    raise InputError(
        f"{table.name} would be a single client. {remedy}, or deal the rows with data.partition."
    )


def _refuse_parted_groups(table: Table, column: str, groups: Ints, holders: RowAssignment) -> None:
    assert holders.splits is not None
    keys = groups[holders.rows] * len(holders.names) + holders.owner
    _, first, unit = np.unique(keys, return_index=True, return_inverse=True)
    if len(parted := holders.rows[holders.splits != holders.splits[first][unit]]):
        raise InputError(
            f"{table.describe(column, int(parted[0]))}, which an earlier row has in another "
            "split. Give a group's rows one split, or remove data.group."
        )
