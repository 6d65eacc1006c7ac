"""Which of a client's rows train, validate and test. A split is its index in `SPLITS`."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError, quoted
from unalike.core.seeds import derive, stream
from unalike.data.table.names import split_named
from unalike.data.table.table import Ints, Table

_TEST = 2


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
    start = 0
    for name, size in zip(names, sizes.tolist()):
        stream(seed, "split", name.casefold()).shuffle(order[start : start + size])
        start += size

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


def renumber_by_lot(labels: Ints, names: Sequence[str], owner: Ints, seed: int) -> Ints:
    """Each client's labels, numbered anew by lot.

    A label that only two groups have must miss a split. In their own order, the same labels would
    miss the same split at every client that is alike.
    """
    drawn, order = np.empty_like(labels), np.argsort(owner, kind="stable")
    ends = np.bincount(owner, minlength=len(names)).cumsum()
    for name, places in zip(names, np.split(order, ends[:-1])):
        held, ranks = np.unique(labels[places], return_inverse=True)
        drawn[places] = stream(seed, "strata", name.casefold()).permutation(len(held))[ranks]
    return drawn


def split_by_time(shares: Sequence[float], owner: Ints, times: NDArray[np.float64]) -> Ints:
    """Each client's earliest rows train and its latest test. Rows of one time stay together."""
    order = np.lexsort((times, owner))
    sizes = np.bincount(owner).tolist()
    ranked = np.concatenate([np.sort(_pattern(size, tuple(shares))) for size in sizes])
    fresh = (np.diff(owner[order], prepend=-1) != 0) | (np.diff(times[order], prepend=0) != 0)
    splits = np.empty_like(owner)
    splits[order] = ranked[fresh][np.cumsum(fresh) - 1]
    return splits


def keep_in_sequence(
    shares: Sequence[float], owner: Ints, splits: Ints, times: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """The rows to keep, so that each client's splits follow one another in time.

    Where two overlap, the cut is as near as can be to that of a split by time alone.
    """
    plain, kept = split_by_time(shares, owner, times), np.ones(len(owner), np.bool_)

    def latest(among: NDArray[np.bool_], sign: int = 1) -> NDArray[np.float64]:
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
    for split in sorted((0, 2, 1), key=lambda s: round(sizes[s] - exact[s], 9))[
        : rows - sizes.sum()
    ]:
        sizes[split] += 1
    if rows and not sizes[0]:
        sizes[sizes.argmax()] -= 1
        sizes[0] = 1
    places = np.concatenate([(np.arange(size) + 0.5) / max(size, 1) for size in sizes])
    return np.repeat(np.arange(3), sizes)[np.argsort(places, kind="stable")]


def count_folds(shares: Sequence[float]) -> int:
    return round(sum(shares) / shares[_TEST]) if shares[_TEST] else 1


def draw_fold(
    shares: Sequence[float], names: Sequence[str], owner: Ints, labels: Ints, seed: int, fold: int
) -> Ints:
    """As `draw_splits`, which gives fold 0. A later one tests on rows that no earlier one did."""
    splits = draw_splits(shares, names, owner, labels, seed)
    untested = np.flatnonzero(splits != _TEST)

    def draw(among: Ints, own: Sequence[float], *key: int | str) -> Ints:
        if not len(among):
            return among
        return draw_splits(own, names, owner[among], labels[among], derive(seed, *key))

    for earlier in range(1, fold + 1):
        later = count_folds(shares) - 1 - earlier
        tested = draw(untested, [later, 0, 1], earlier) == _TEST if later else untested >= 0
        splits = np.zeros_like(splits)
        splits[untested[tested]], untested = _TEST, untested[~tested]
    if fold:
        rest = np.flatnonzero(splits != _TEST)
        splits[rest] = draw(rest, [*shares[:_TEST], 0], fold, "rest")
    return splits
