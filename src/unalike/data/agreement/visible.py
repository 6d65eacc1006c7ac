"""One client's training cells as its answers show them: without identifiers and rare cells.

A client answers as if each cell that too few people share were a copy of an ordinary one. All its
answers are then true of one table, so that no difference between two of them shows what was left
out. Scaling a sum up instead would give away the factor, and so the count.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unalike.data.splitting.assignment import SplitDataset
from unalike.data.table.names import canonical, heading
from unalike.data.table.parsing import BLANK, DATE, NA, NUMBER, PADDED, WORD, YES_NO, Bytes, Floats
from unalike.data.table.table import Ints
from unalike.data.table.value_counts import ValueCounts
from unalike.disclosure.persons import HANDFUL, ID, SERIAL, is_personal, may_identify

Marks = NDArray[np.bool_]

_SAMPLE = 256
_MANY_VALUES = 20
_BLOCK = 1 << 20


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


class VisibleCells:
    """Some `rows` of one client: their cells, or their inputs where those have `channels`.

    Under disclosure control, any figure needs `floor` people, and identifiers stay at the client.
    `categories` has the headings of the columns that the user keeps, whatever they hold.
    """

    def __init__(
        self, dataset: SplitDataset, client: str, rows: Ints, channels: Sequence[str] = ()
    ) -> None:
        self._dataset, self._client, self.rows, self._channels = dataset, client, rows, channels
        self.cells, self._people = dataset.cells, dataset.people
        self.floor, self.controlled = dataset.min_count, dataset.settings.controlled
        self.categories = set(map(heading, dataset.settings.categories))
        self._stand_ins: dict[str, StandIn | None] = {}
        self._suppressors: dict[int, Suppressor] = {}
        self._identifiers: dict[str, bool] = {}

    @cached_property
    def too_few(self) -> bool:
        return self._people.count(self.rows) < self.floor

    def is_identifier(self, column: str) -> bool:
        if not self.controlled or self.too_few:
            return False
        if column not in self._identifiers:
            self._identifiers[column] = self._identifies(column)
        return self._identifiers[column]

    def is_withheld(self, column: str) -> bool:
        return self.is_identifier(column) and heading(column) not in self.categories

    def blocks(self, columns: list[str]) -> Iterator[tuple[slice, Bytes, Floats, Marks]]:
        """Some columns at a time: their places, kinds and values, and which have an answer."""
        for some, kinds, values in self._blocks(columns):
            self._judge(columns[some], kinds, values)
            answered = np.ones(len(kinds), np.bool_)
            for at, name in enumerate(columns[some] if self.controlled else ()):
                if (stand_in := self._stand_ins[name]) is None:
                    continue
                rare, ordinary = stand_in
                if ordinary is None:
                    kinds[at], values[at], answered[at] = BLANK, np.nan, False
                else:
                    kinds[at, rare], values[at, rare] = kinds[at, ordinary], values[at, ordinary]
            yield some, kinds, values, answered

    def sizes(self, values: Floats) -> Floats:
        """A block's absolute values. Zeros are counted apart, so rare ones get the mean size."""
        sizes = np.abs(values)
        if self.floor > 1 and (zeros := sizes == 0).any():
            rare = self._suppressor(sizes.shape[1]).if_few(zeros)
            some = np.flatnonzero(rare.any(1))
            sizes[some] = np.where(rare[some], np.nanmean(sizes[some], 1)[:, None], sizes[some])
        return sizes

    def rows_of(self, column: str, least: int = BLANK) -> Ints:
        """The rows that answer for a column, of the kinds from `least` on. One may come often."""
        rows = self.rows
        if self.controlled and column not in self._stand_ins:
            self._judge([column], *next(self._blocks([column]))[1:])
        if (stand_in := self._stand_ins.get(column)) is not None:
            if stand_in.ordinary is None:
                return rows[:0]
            rows = rows.copy()
            rows[stand_in.rare] = rows[stand_in.ordinary]
        return rows[self.cells.kinds[self.cells.index(column), rows] >= least]

    def tally(
        self, column: str, least: int = NA, key: Callable[[str], str] = canonical
    ) -> ValueCounts:
        return self._tally(column, self.rows_of(column, least), key)

    def _tally(self, column: str, rows: Ints, key: Callable[[str], str] = canonical) -> ValueCounts:
        words, codes = self.cells.distinct(column)
        return ValueCounts(words, codes[rows], self._people.of(rows), key)

    def _blocks(self, columns: list[str]) -> Iterator[tuple[slice, Bytes, Floats]]:
        if isinstance(x := self._dataset.source.x, np.ndarray) and {*columns} <= {*self._channels}:
            for at, name in enumerate(columns):
                values = x[self.rows, self._channels.index(name)].astype(float)
                values = values.reshape(1, values.size)
                yield slice(at, at + 1), ~np.isnan(values) * np.uint8(NUMBER), values
            return
        indices = np.array([self.cells.index(name) for name in columns])
        step = max(1, _BLOCK // max(len(self.rows), 1))
        for start in range(0, len(columns), step):
            some = slice(start, start + step)
            block = indices[some, None] * len(self.cells.table) + self.rows
            yield some, self.cells.kinds.take(block), self.cells.values.take(block)

    def _judge(self, columns: list[str], kinds: Bytes, values: Floats) -> None:
        if not self.controlled or all(name in self._stand_ins for name in columns):
            return
        silent = [self.too_few or self.is_withheld(name) for name in columns]
        found = {} if all(silent) or self.floor == 1 else self._rare(columns, kinds, values)
        for at, name in enumerate(columns):
            self._stand_ins[name] = StandIn(self.rows[:0], None) if silent[at] else found.get(at)

    def _rare(self, columns: list[str], kinds: Bytes, values: Floats) -> dict[int, StandIn]:
        keys, words = values.copy(), kinds == WORD
        keys[words] = 0
        # Where all cells are words, `ValueCounts` keeps the rare ones from showing.
        mixed = (words.sum(1) >= self.floor) & (kinds > WORD).any(1)
        for at in np.flatnonzero(mixed).tolist():
            if not self.is_withheld(columns[at]):
                keys[at, words[at]] = self._tally(columns[at], self.rows[words[at]]).values
        return self._suppressor(kinds.shape[1]).stand_ins(kinds, keys)

    def _suppressor(self, cells: int) -> Suppressor:
        """For columns of so many cells. A window has one for each step."""
        if cells not in self._suppressors:
            people = None if self._people.numbers is None else self._people.of(self.rows)
            if (steps := cells // len(self.rows)) > 1:
                people = np.repeat(self.rows if people is None else people, steps)
            self._suppressors[cells] = Suppressor(people, self.floor)
        return self._suppressors[cells]

    def _identifies(self, column: str) -> bool:
        person = self._people.columns.get(self._client)
        if person is not None and heading(column) == heading(person):
            return True
        if not may_identify(column) or heading(column) == heading(self._dataset.target):
            return False
        if column in self._channels and not is_personal(column):
            return False
        _, (kinds,), (values,) = next(self._blocks([column]))
        filled, numbers = np.count_nonzero(kinds >= WORD), values[kinds >= NUMBER]
        answers = np.count_nonzero(kinds == YES_NO) + np.count_nonzero(np.isin(numbers, (0, 1)))
        whole = np.count_nonzero(numbers == np.floor(numbers))
        if answers == filled or (len(numbers) == filled and whole < filled):
            return False
        # Whatever its name suggests, a column may hold kinds of people.
        ordinary = heading(column) in self._people.ordinary.get(self._client, ())
        if is_personal(column) and not ordinary:
            return True
        distinct = len(np.unique(numbers))
        if (words := (kinds >= WORD) & (kinds < NUMBER)).any():
            distinct += len(np.unique(self.cells.distinct(column)[1][self.rows[words]]))
        if ID.fullmatch(column):
            return bool(whole == filled or distinct > HANDFUL)
        return bool(SERIAL.fullmatch(column) and whole == filled == distinct >= HANDFUL)
