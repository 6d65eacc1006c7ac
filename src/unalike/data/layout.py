"""Who holds each row and in which split, and the order that this puts the rows in."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unalike.core.errors import InputError, listed
from unalike.data.partitions import deal, read_partition
from unalike.data.settings import DataSettings, Partition
from unalike.data.splits import draw_splits
from unalike.data.table import Ints


@dataclass(frozen=True)
class Holders:
    """For each of `rows`, its client (an index in `names`) and, if already known, its split."""

    names: list[str]
    rows: Ints
    owner: Ints
    splits: Ints | None = None


@dataclass(frozen=True)
class Layout:
    """`order` lists the source's rows as `Rows` holds them, with the same `bounds`."""

    names: list[str]
    order: Ints
    bounds: Ints


def partitioned(
    partition: Partition, labels: Ints, rows: Ints, splits: Ints | None, seed: int
) -> Holders:
    """Holders for `rows`. `labels` has an entry for every row of the source, used or not."""
    if partition.path is None:
        names, owner = deal(partition, labels[rows], splits, seed)
        return Holders(names, rows[owner >= 0], owner[owner >= 0], splits)
    names, owner, filed = read_partition(Path(partition.path), len(labels), rows)
    if filed is not None and splits is not None:
        raise InputError("Both data.split and the partition's file give splits. Remove one.")
    return Holders(names, rows, owner, splits if filed is None else filed)


def lay_out(
    holders: Holders, labels: Ints, settings: DataSettings, seed: int, notices: list[str]
) -> Layout:
    """Draw the splits unless they are known, and leave out clients that hold nothing."""
    names, owner, splits = holders.names, holders.owner, holders.splits
    held = np.bincount(owner, minlength=len(names)) > 0
    if not held.all():
        empty = [name for name, has in zip(names, held) if not has]
        notices.append(f"Left out these clients, which have no rows: {listed(empty)}.")
        names = [name for name, has in zip(names, held) if has]
        owner = (np.cumsum(held) - 1)[owner]
    if splits is None:
        assert not isinstance(settings.split, str)
        splits = draw_splits(settings.split, names, owner, labels[holders.rows], seed)
    if splits.all():
        raise InputError("No row is marked train. Mark some, or give data.split as shares.")
    key = splits * len(names) + owner
    edges = np.concatenate([[0], np.cumsum(np.bincount(key, minlength=3 * len(names)))])
    bounds = np.stack([edges[s * len(names) : (s + 1) * len(names) + 1] for s in range(3)])
    return Layout(names, holders.rows[np.argsort(key, kind="stable")], bounds)
