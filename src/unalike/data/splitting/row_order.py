"""Who holds each row and in which split, and the order that this puts the rows in."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed
from unalike.core.seeds import stream
from unalike.data.config.settings import DataSettings, Partition
from unalike.data.splitting.partitions import deal, read_partition
from unalike.data.splitting.splits import (
    check_fold,
    draw_fold,
    in_drawn_order,
    in_sequence,
    splits_in_time,
)
from unalike.data.table.table import Ints

OUT_OF_TIME = "Left out rows so that"


@dataclass(frozen=True)
class RowAssignment:
    """For each of `rows`, its client (an index in `names`) and, if already known, its split."""

    names: list[str]
    rows: Ints
    owner: Ints
    splits: Ints | None = None

    def places(self) -> list[Ints]:
        """For each client, the places of its rows among `rows`."""
        ends = np.bincount(self.owner, minlength=len(self.names)).cumsum()
        return np.split(np.argsort(self.owner, kind="stable"), ends[:-1])


@dataclass(frozen=True)
class SplitKeys:
    """For every row of the source, what a split goes by: its label's code, its group, its time."""

    labels: Ints
    groups: Ints | None = None
    times: NDArray[np.float64] | None = None


@dataclass(frozen=True)
class RowOrder:
    """`order` lists the source's rows as `Rows` holds them, with the same `bounds`."""

    names: list[str]
    order: Ints
    bounds: Ints


def partitioned(
    partition: Partition, traits: SplitKeys, rows: Ints, splits: Ints | None, seed: int
) -> RowAssignment:
    """Holders for `rows`. A group is dealt whole, by its first row."""
    labels = traits.labels
    if partition.path is None:
        first, unit = _units(rows if traits.groups is None else traits.groups[rows])
        names, owner = deal(
            partition, labels[rows[first]], None if splits is None else splits[first], seed
        )
        owner = owner[unit]
        return RowAssignment(names, rows[owner >= 0], owner[owner >= 0], splits)
    names, owner, filed = read_partition(Path(partition.path), len(labels), rows)
    if filed is not None and splits is not None:
        raise InputError("Both data.split and the partition's file give splits. Remove one.")
    return RowAssignment(names, rows, owner, splits if filed is None else filed)


def lay_out(
    holders: RowAssignment, traits: SplitKeys, settings: DataSettings, seed: int, notices: list[str]
) -> RowOrder:
    """Draw the splits unless they are known, and leave out clients that hold nothing.

    Rows that have times come in their order.
    """
    names, rows, owner, splits = holders.names, holders.rows, holders.owner, holders.splits
    held = np.bincount(owner, minlength=len(names)) > 0
    if not held.all():
        empty = [name for name, has in zip(names, held) if not has]
        notices.append(f"Left out these clients, which have no rows: {listed(empty)}.")
        names = [name for name, has in zip(names, held) if has]
        owner = (np.cumsum(held) - 1)[owner]
    check_fold(settings, drawn=splits is None and traits.times is None)
    if splits is None:
        assert not isinstance(settings.split, str)
        splits = _split(settings, RowAssignment(names, rows, owner), traits, seed)
        if settings.guarded and settings.time and traits.groups is not None:
            assert traits.times is not None
            kept = in_sequence(settings.split, owner, splits, traits.times[rows])
            if lost := len(rows) - np.count_nonzero(kept):
                keep = "remove data.group" if settings.group else "set data.group = false"
                notices.append(
                    f"{OUT_OF_TIME} no group is in two splits, and no held-out row is earlier than "
                    f"a training row: {lost:,} of {len(rows):,}. To split by time alone, {keep}."
                )
            rows, owner, splits = rows[kept], owner[kept], splits[kept]
    if splits.all():
        raise InputError("No row is marked train. Mark some, or give data.split as shares.")
    key = splits * len(names) + owner
    edges = np.concatenate([[0], np.cumsum(np.bincount(key, minlength=3 * len(names)))])
    bounds = np.stack([edges[s * len(names) : (s + 1) * len(names) + 1] for s in range(3)])
    if settings.guarded and traits.times is not None:
        return RowOrder(names, rows[np.lexsort((traits.times[rows], key))], bounds)
    return RowOrder(names, rows[np.argsort(key, kind="stable")], bounds)


def with_common_test(
    labels: Ints, tests: int, settings: DataSettings, seed: int, notices: list[str]
) -> RowOrder:
    """The last `tests` rows are dealt evenly, whatever their labels. The rest are partitioned."""
    partition, first = settings.partition or Partition(), len(labels) - tests
    if partition.path is not None:
        raise InputError("Both data.test and the partition's file say who tests. Remove one.")
    assert not isinstance(settings.split, str)
    train, validation, test = settings.split
    settings = settings.model_copy(update={"split": [train + test, validation, 0.0]})
    traits = SplitKeys(labels[:first])
    holders = partitioned(partition, traits, np.arange(first), None, seed)
    own = lay_out(holders, traits, settings, seed, notices)
    dealt = np.array_split(first + stream(seed, "common test").permutation(tests), len(own.names))
    edges = len(own.order) + np.cumsum([0, *map(len, dealt)])
    order = np.concatenate([own.order, *map(np.sort, dealt)])
    return RowOrder(own.names, order, np.stack([*own.bounds[:2], edges]))


def _split(settings: DataSettings, holders: RowAssignment, traits: SplitKeys, seed: int) -> Ints:
    """A group is split as one row, with its highest label and its first time."""
    shares, rows, owner = settings.split, holders.rows, holders.owner
    assert not isinstance(shares, str)
    labels, unit = traits.labels[rows], None
    times = None if traits.times is None else traits.times[rows]
    if traits.groups is not None:
        first, unit = _units(traits.groups[rows] * len(holders.names) + owner)
        owner, labels = owner[first], labels[first]
        np.maximum.at(labels, unit, traits.labels[rows])
        labels = in_drawn_order(labels, holders.names, owner, seed)
        if traits.times is not None:
            times = traits.times[rows[first]]
            np.minimum.at(times, unit, traits.times[rows])
            if settings.guarded:
                # Groups that start together go by lot, or all of a panel would train.
                lots = in_drawn_order(np.arange(len(first)), holders.names, owner, seed)
                ranks = np.unique(times, return_inverse=True)[1]
                times = ranks + (np.bincount(unit) > 1) * lots / len(first)
    if times is None:
        splits = draw_fold(shares, holders.names, owner, labels, seed, settings.fold)
    else:
        splits = splits_in_time(shares, owner, times)
    return splits if unit is None else splits[unit]


def _units(keys: Ints) -> tuple[Ints, Ints]:
    """The first row of each key, in order of appearance, and each row's index among those."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.sort(first), np.argsort(np.argsort(first))[inverse]
