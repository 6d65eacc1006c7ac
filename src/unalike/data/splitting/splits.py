"""Which of a client's rows train, validate and test, and the order that this puts them in.

A split is its index in `SPLITS`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed, quoted
from unalike.core.seeds import derive, stream
from unalike.data.config.settings import DataSettings
from unalike.data.table.names import split_named
from unalike.data.table.parsing import Floats
from unalike.data.table.table import Ints, Table
from unalike.disclosure.persons import first_equal

_TEST = 2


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
    times: Floats | None = None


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
    dealt: RowAssignment, keys: SplitKeys, settings: DataSettings, seed: int, notices: list[str]
) -> RowOrder:
    """Draw the splits unless they are known, and leave out clients that hold nothing.

    Rows that have times come in their order.
    """
    names, rows, owner, splits = dealt.names, dealt.rows, dealt.owner, dealt.splits
    held = np.bincount(owner, minlength=len(names)) > 0
    if not held.all():
        empty = [name for name, has in zip(names, held) if not has]
        notices.append(f"Left out these clients, which have no rows: {listed(empty)}.")
        names = [name for name, has in zip(names, held) if has]
        owner = (np.cumsum(held) - 1)[owner]
    drawn = splits is None and keys.times is None
    if settings.fold and not drawn:
        raise InputError("data.fold needs a split that is drawn, not given or by time. Remove it.")
    if splits is None:
        splits = split_rows(settings, RowAssignment(names, rows, owner), keys, seed)
        if settings.guarded and settings.time and keys.groups is not None:
            assert keys.times is not None and not isinstance(settings.split, str)
            kept = keep_in_sequence(settings.split, owner, splits, keys.times[rows])
            if lost := len(rows) - np.count_nonzero(kept):
                keep = "remove data.group" if settings.group else "set data.group = false"
                notices.append(
                    "Left out rows so that no group is in two splits, and no held-out row is "
                    f"earlier than a training row: {lost:,} of {len(rows):,}. To split by time "
                    f"alone, {keep}."
                )
            rows, owner, splits = rows[kept], owner[kept], splits[kept]
    if splits.all() and settings.test_from is None:
        raise InputError("No row is marked train. Mark some, or give data.split as shares.")
    key = splits * len(names) + owner
    edges = np.concatenate([[0], np.cumsum(np.bincount(key, minlength=3 * len(names)))])
    bounds = np.stack([edges[s * len(names) : (s + 1) * len(names) + 1] for s in range(3)])
    times = [keys.times[rows]] if settings.guarded and keys.times is not None else []
    return RowOrder(names, rows[np.lexsort([*times, key])], bounds, drawn)


def split_rows(settings: DataSettings, dealt: RowAssignment, keys: SplitKeys, seed: int) -> Ints:
    """A group is split as one row, with its highest label and its first time."""
    shares, names, rows, owner = settings.split, dealt.names, dealt.rows, dealt.owner
    assert not isinstance(shares, str)
    labels, group = keys.labels[rows], None
    times = None if keys.times is None else keys.times[rows]
    if keys.groups is not None:
        firsts = first_equal(keys.groups[rows] * len(names) + owner)
        first, group = np.unique(firsts, return_inverse=True)
        owner, labels = owner[first], labels[first]
        np.maximum.at(labels, group, keys.labels[rows])
        groups = RowAssignment(names, first, owner)
        labels = _renumber_by_lot(labels, groups, seed)
        if keys.times is not None:
            times = keys.times[rows[first]]
            np.minimum.at(times, group, keys.times[rows])
            if settings.guarded:
                # Groups that start together go by lot, or all of a panel would train.
                lots = _renumber_by_lot(np.arange(len(first)), groups, seed)
                ranks = np.unique(times, return_inverse=True)[1]
                times = ranks + (np.bincount(group) > 1) * lots / len(first)
    if times is None:
        splits = _draw_fold(shares, names, owner, labels, seed, settings.fold)
    else:
        splits = _split_by_time(shares, owner, times)
    return splits if group is None else splits[group]


def _renumber_by_lot(labels: Ints, groups: RowAssignment, seed: int) -> Ints:
    """Each client's labels, numbered anew by lot.

    A label that only two groups have must miss a split. In their own order, the same labels would
    miss the same split at every client that is alike.
    """
    drawn = np.empty_like(labels)
    for name, places in zip(groups.names, groups.places()):
        held, ranks = np.unique(labels[places], return_inverse=True)
        drawn[places] = stream(seed, "strata", name.casefold()).permutation(len(held))[ranks]
    return drawn


def read_splits(table: Table, column: str, rows: Ints) -> Ints:
    words, codes = table.distinct(column)
    splits = np.array([split_named(word) for word in words], dtype=np.int64)[codes[rows]]
    if (splits < 0).any():
        row = int(rows[splits.argmin()])
        raise InputError(
            f"{table.place(row)}: {quoted(column)} is {quoted(words[codes[row]])}. "
            "Write train, validation or test."
        )
    return splits


def draw_splits(
    shares: Sequence[float], names: Sequence[str], owner: Ints, labels: Ints, seed: int
) -> Ints:
    """Each row's split, drawn from its own client's name and labels alone.

    A client's rows are shuffled, grouped by label if it has few, and dealt to the splits in an
    evenly mixed pattern, so that each label is shared out as the whole is.
    """
    order = np.argsort(owner, kind="stable")
    sizes = np.bincount(owner, minlength=len(names))
    for name, own in zip(names, np.split(order, sizes.cumsum()[:-1])):
        stream(seed, "split", name.casefold()).shuffle(own)

    width = int(labels.max()) + 1
    key = owner[order] * width + labels[order]
    ranked = np.sort(key)
    distinct = np.bincount(ranked[np.diff(ranked, prepend=-1) > 0] // width, minlength=len(names))
    del ranked
    key -= np.repeat(distinct > np.maximum(20, sizes // 5), sizes) * (key % width)
    order = order[np.argsort(key, kind="stable")]

    splits = np.empty_like(owner)
    splits[order] = np.concatenate([_pattern(size, tuple(shares)) for size in sizes.tolist()])
    return splits


def _split_by_time(shares: Sequence[float], owner: Ints, times: Floats) -> Ints:
    """Each client's earliest rows train and its latest test. Rows of one time stay together."""
    order = np.lexsort((times, owner))
    sizes = np.bincount(owner).tolist()
    ranked = np.concatenate([np.sort(_pattern(size, tuple(shares))) for size in sizes])
    fresh = (np.diff(owner[order], prepend=-1) != 0) | (np.diff(times[order], prepend=0) != 0)
    splits = np.empty_like(owner)
    splits[order] = ranked[fresh][np.cumsum(fresh) - 1]
    return splits


def keep_in_sequence(
    shares: Sequence[float], owner: Ints, splits: Ints, times: Floats
) -> NDArray[np.bool_]:
    """The rows to keep, so that each client's splits follow one another in time.

    Where two overlap, the cut is as near as can be to that of a split by time alone.
    """
    plain, kept = _split_by_time(shares, owner, times), np.ones(len(owner), np.bool_)

    def latest(among: NDArray[np.bool_], sign: int = 1) -> Floats:
        ends = np.full(owner.max() + 1, -np.inf)
        np.maximum.at(ends, owner[among], sign * times[among])
        return sign * ends[owner]

    for split in (0, 1):
        early = splits <= split
        before = np.nextafter(latest(kept & ~early, -1), -np.inf)
        end = np.minimum(np.maximum(latest(plain <= split), before), latest(kept & early))
        kept &= early == (times <= end)
    return kept


@lru_cache(maxsize=1024)
def _pattern(rows: int, shares: tuple[float, ...]) -> Ints:
    exact = np.array(shares) * rows / sum(shares)
    sizes = np.floor(exact + 1e-9).astype(np.int64)
    # Largest remainders first; a tie goes to train, then test, without which nothing is scored.
    by_remainder = sorted((0, 2, 1), key=lambda s: round(sizes[s] - exact[s], 9))
    sizes[by_remainder[: rows - sizes.sum()]] += 1
    if rows and not sizes[0]:
        sizes[sizes.argmax()] -= 1
        sizes[0] = 1
    places = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
    return np.repeat(np.arange(3), sizes)[np.argsort(places, kind="stable")]


def count_folds(shares: Sequence[float]) -> int:
    return round(sum(shares) / shares[_TEST]) if shares[_TEST] else 1


def _draw_fold(
    shares: Sequence[float], names: Sequence[str], owner: Ints, labels: Ints, seed: int, fold: int
) -> Ints:
    """As `draw_splits`, which gives fold 0. A later one tests on rows that no earlier one did."""
    if fold >= (count := count_folds(shares)):
        raise InputError(f"data.split has {count} folds, from 0. Lower data.fold.")
    splits = draw_splits(shares, names, owner, labels, seed)
    untested = np.flatnonzero(splits != _TEST)

    def draw(among: Ints, own: Sequence[float], *key: int | str) -> Ints:
        if not len(among):
            return among
        return draw_splits(own, names, owner[among], labels[among], derive(seed, *key))

    for earlier in range(1, fold + 1):
        later = count - 1 - earlier
        tested = draw(untested, [later, 0, 1], earlier) == _TEST if later else untested >= 0
        splits = np.zeros_like(splits)
        splits[untested[tested]], untested = _TEST, untested[~tested]
    if fold:
        rest = np.flatnonzero(splits != _TEST)
        splits[rest] = draw(rest, [*shares[:_TEST], 0], fold, "rest")
    return splits
