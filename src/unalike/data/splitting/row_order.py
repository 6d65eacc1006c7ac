"""Who holds each row and in which split, and the order that this puts the rows in."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed
from unalike.data.config.settings import DataSettings
from unalike.data.splitting.splits import (
    count_folds,
    draw_fold,
    keep_in_sequence,
    renumber_by_lot,
    split_by_time,
)
from unalike.data.table.table import Ints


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
    """`order` lists the source's rows as `Rows` holds them, with the same `bounds`.

    `drawn` says that the splits were drawn by lot, so that `data.fold` can draw others.
    """

    names: list[str]
    order: Ints
    bounds: Ints
    drawn: bool = False

    @property
    def train(self) -> Ints:
        return self.order[: self.bounds[0, -1]]

    @property
    def train_by_client(self) -> dict[str, Ints]:
        return dict(zip(self.names, np.split(self.train, self.bounds[0, 1:-1])))

    @property
    def splits_and_owners(self) -> tuple[Ints, Ints]:
        """For each row of `order`, its split and its client."""
        clients = len(self.names)
        return np.divmod(np.repeat(np.arange(3 * clients), np.diff(self.bounds).ravel()), clients)


def lay_out(
    assignment: RowAssignment,
    keys: SplitKeys,
    settings: DataSettings,
    seed: int,
    notices: list[str],
) -> RowOrder:
    """Draw the splits unless they are known, and leave out clients that hold nothing.

    Rows that have times come in their order.
    """
    names, rows, owner, splits = (
        assignment.names,
        assignment.rows,
        assignment.owner,
        assignment.splits,
    )
    held = np.bincount(owner, minlength=len(names)) > 0
    if not held.all():
        empty = [name for name, has in zip(names, held) if not has]
        notices.append(f"Left out these clients, which have no rows: {listed(empty)}.")
        names = [name for name, has in zip(names, held) if has]
        owner = (np.cumsum(held) - 1)[owner]
    drawn = splits is None and keys.times is None
    _check_fold(settings, drawn)
    if splits is None:
        assert not isinstance(settings.split, str)
        splits = _split(settings, RowAssignment(names, rows, owner), keys, seed)
        if settings.guarded and settings.time and keys.groups is not None:
            assert keys.times is not None
            kept = keep_in_sequence(settings.split, owner, splits, keys.times[rows])
            if lost := len(rows) - np.count_nonzero(kept):
                keep = "remove data.group" if settings.group else "set data.group = false"
                notices.append(
                    "Left out rows so that no group is in two splits, and no held-out row is "
                    f"earlier than a training row: {lost:,} of {len(rows):,}. To split by time "
                    f"alone, {keep}."
                )
            rows, owner, splits = rows[kept], owner[kept], splits[kept]
    if splits.all():
        raise InputError("No row is marked train. Mark some, or give data.split as shares.")
    key = splits * len(names) + owner
    edges = np.concatenate([[0], np.cumsum(np.bincount(key, minlength=3 * len(names)))])
    bounds = np.stack([edges[s * len(names) : (s + 1) * len(names) + 1] for s in range(3)])
    times = [keys.times[rows]] if settings.guarded and keys.times is not None else []
    return RowOrder(names, rows[np.lexsort([*times, key])], bounds, drawn)


def _split(settings: DataSettings, assignment: RowAssignment, keys: SplitKeys, seed: int) -> Ints:
    """A group is split as one row, with its highest label and its first time."""
    shares, rows, owner = settings.split, assignment.rows, assignment.owner
    assert not isinstance(shares, str)
    labels, unit = keys.labels[rows], None
    times = None if keys.times is None else keys.times[rows]
    if keys.groups is not None:
        first, unit = number_in_order(keys.groups[rows] * len(assignment.names) + owner)
        owner, labels = owner[first], labels[first]
        np.maximum.at(labels, unit, keys.labels[rows])
        labels = renumber_by_lot(labels, assignment.names, owner, seed)
        if keys.times is not None:
            times = keys.times[rows[first]]
            np.minimum.at(times, unit, keys.times[rows])
            if settings.guarded:
                # Groups that start together go by lot, or all of a panel would train.
                lots = renumber_by_lot(np.arange(len(first)), assignment.names, owner, seed)
                ranks = np.unique(times, return_inverse=True)[1]
                times = ranks + (np.bincount(unit) > 1) * lots / len(first)
    if times is None:
        splits = draw_fold(shares, assignment.names, owner, labels, seed, settings.fold)
    else:
        splits = split_by_time(shares, owner, times)
    return splits if unit is None else splits[unit]


def number_in_order(groups: Ints) -> tuple[Ints, Ints]:
    """The first row of each group, in order of appearance, and each row's index among those."""
    _, first, inverse = np.unique(groups, return_index=True, return_inverse=True)
    return np.sort(first), np.argsort(np.argsort(first))[inverse]


def _check_fold(settings: DataSettings, drawn: bool) -> None:
    if not settings.fold:
        return
    if not drawn or isinstance(settings.split, str):
        raise InputError("data.fold needs a split that is drawn, not given or by time. Remove it.")
    if settings.fold >= (count := count_folds(settings.split)):
        raise InputError(f"data.split has {count} folds, from 0. Lower data.fold.")
