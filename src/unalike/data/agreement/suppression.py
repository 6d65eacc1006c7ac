"""Which cells of a client's columns too few people share, and which cell answers in their place.

A client answers as if each such cell were a copy of an ordinary one. All its answers are then
true of one table, so that no difference between two of them shows what was left out. Scaling a
sum up instead would give away the factor, and so the count.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unalike.data.table.parsing import DATE, NUMBER, PADDED, WORD, Bytes, Floats
from unalike.data.table.table import Ints

Marks = NDArray[np.bool_]

_SAMPLE = 256
_MANY_VALUES = 20


class StandIn(NamedTuple):
    """The cell at `ordinary` answers for those at `rare`. With none, the column has no answer."""

    rare: Ints
    ordinary: int | None


class Suppressor:
    """For blocks of shape (columns, cells). `people` has each cell's, if one may have several."""

    def __init__(self, people: Ints | None, min_count: int) -> None:
        self._people, self._min_count = people, min_count
        if people is not None:
            self._order = np.argsort(people, kind="stable")
            self._starts = np.flatnonzero(np.diff(people[self._order], prepend=-1))

    def stand_ins(self, kinds: Bytes, keys: Floats) -> dict[int, StandIn]:
        """For each column that needs one. `keys` are the values, and a number for each word."""
        rare = self._rare(kinds, keys, np.ones(kinds.shape, np.bool_))
        changed = again = np.flatnonzero(rare.any(1))
        # Taking some cells out can leave others too few.
        while len(again):
            more = self._rare(kinds[again], keys[again], ~rare[again])
            rare[again] |= more
            again = again[more.any(1)]
        return {
            index: StandIn(np.flatnonzero(rare[index]), _median(kinds[index], keys[index], ~own))
            for index, own in zip(changed.tolist(), rare[changed])
        }

    def _rare(self, kinds: Bytes, keys: Floats, kept: Marks) -> Marks:
        parts = [part for kind in range(PADDED + 1) if (part := kept & (kinds == kind)).any()]
        rare = self.if_few(kept & (kinds >= NUMBER) & (keys > np.floor(keys)))
        words, measured = kept & (kinds == WORD), kept & (kinds >= DATE)
        measured[self._has_many_values(keys, measured)] = False
        odd, distinct = self._odd(keys, measured)
        # The sums that a client sends can be solved for the counts of a few values.
        rare |= odd & (distinct <= self._min_count)[:, None]
        odd |= self._odd(keys, words & (kinds > WORD).any(1, keepdims=True))[0]
        for part in parts:
            rare |= self.if_few(part) | self.if_few(part & odd)
        return rare

    def if_few(self, part: Marks) -> Marks:
        """`part`, in the columns where too few people are in it."""
        if not part.any():
            return part
        held = part
        if self._people is not None:
            held = np.logical_or.reduceat(part[:, self._order], self._starts, axis=1)
        return part & (held.sum(1) < self._min_count)[:, None]

    def _has_many_values(self, keys: Floats, part: Marks) -> Marks:
        """Judging by one cell each of some people, which spares sorting a long column."""
        size = max(_SAMPLE, 4 * self._min_count)
        some = slice(size) if self._people is None else self._order[self._starts[:size]]
        ranked = np.sort(np.where(part[:, some], keys[:, some], np.nan), axis=1)
        return (ranked[:, 1:] > ranked[:, :-1]).sum(1) >= max(_MANY_VALUES, 2 * self._min_count)

    def _odd(self, keys: Floats, part: Marks) -> tuple[Marks, Ints]:
        """The cells of `part` whose key too few people have, and each column's number of keys."""
        odd, distinct = np.zeros_like(part), np.zeros(len(part), np.int64)
        if not len(some := np.flatnonzero(part.any(1))):
            return odd, distinct
        keys = np.where(part[some], keys[some], np.inf)
        if self._people is None:
            order = np.argsort(keys, axis=1)
        else:
            order = self._order[np.argsort(keys[:, self._order], axis=1, kind="stable")]
        ranked, fresh = np.take_along_axis(keys, order, axis=1), np.ones(keys.shape, np.bool_)
        fresh[:, 1:] = ranked[:, 1:] != ranked[:, :-1]
        runs = counted = fresh.cumsum() - 1
        if self._people is not None:
            counted = runs[(fresh | (np.diff(self._people[order], prepend=-1) != 0)).ravel()]
        few = np.bincount(counted) < self._min_count
        odd[some[:, None], order] = few[runs].reshape(keys.shape)
        distinct[some] = (fresh & (ranked < np.inf)).sum(1)
        return odd & part, distinct


def _median(kinds: Bytes, keys: Floats, kept: Marks) -> int | None:
    """The place of the middle cell of the largest kind."""
    if not kept.any():
        return None
    places = np.flatnonzero(kept & (kinds == np.bincount(kinds[kept]).argmax()))
    return int(places[np.argpartition(keys[places], len(places) // 2)[len(places) // 2]])
