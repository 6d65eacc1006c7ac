"""One client's training cells as its answers show them: without identifiers and rare cells."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from unalike.data.agreement.suppression import Marks, StandIn, Suppressor
from unalike.data.identifiers import identifies, may_identify
from unalike.data.io.arrays import Array
from unalike.data.splitting.people import count_people
from unalike.data.table.cells import Cells
from unalike.data.table.names import canonical, heading
from unalike.data.table.parsing import BLANK, NA, NUMBER, WORD, Bytes, Floats
from unalike.data.table.table import Ints
from unalike.data.table.value_counts import ValueCounts
from unalike.disclosure.persons import is_personal

_BLOCK = 1 << 20
_NOTHING = StandIn(np.zeros(0, np.int64), None)


@dataclass(frozen=True)
class SuppressionRules:
    """A text value is common if `min_count` people have it. With `controlled`, any figure needs
    as many, and identifiers stay at the client.

    `categories` has the headings of the columns that the user keeps, whatever they hold.
    `person` is the column that tells this client's people apart, if the user named none.
    `ordinary` has the headings of those whose names suggest people, and whose cells do not.
    """

    target: str
    min_count: int
    controlled: bool
    categories: frozenset[str] = frozenset()
    person: str | None = None
    ordinary: frozenset[str] = frozenset()

    @property
    def floor(self) -> int:
        """The fewest people behind a figure."""
        return self.min_count if self.controlled else 1


@dataclass
class VisibleCells:
    """The `rows` of `cells`, or of `inputs` where those have `channels` to measure.

    `people` has a number for each of the source's rows, if one person may have several.
    """

    cells: Cells
    rows: Ints
    people: Ints | None
    rules: SuppressionRules
    inputs: Array | None = None
    channels: Sequence[str] = ()
    _stand_ins: dict[str, StandIn | None] = field(default_factory=dict, init=False)
    _suppressors: dict[int, Suppressor] = field(default_factory=dict, init=False)
    _identifiers: dict[str, bool] = field(default_factory=dict, init=False)

    @cached_property
    def too_few(self) -> bool:
        return count_people(self.people, self.rows) < self.rules.floor

    def is_identifier(self, column: str) -> bool:
        if not self.rules.controlled or self.too_few:
            return False
        if column not in self._identifiers:
            self._identifiers[column] = self._identifies(column)
        return self._identifiers[column]

    def is_withheld(self, column: str) -> bool:
        return self.is_identifier(column) and heading(column) not in self.rules.categories

    def blocks(self, columns: list[str]) -> Iterator[tuple[slice, Bytes, Floats, Marks]]:
        """Some columns at a time: their places, kinds and values, and which have an answer."""
        for some, kinds, values in self._blocks(columns):
            self._judge(columns[some], kinds, values)
            answered = np.ones(len(kinds), np.bool_)
            for at, name in enumerate(columns[some] if self.rules.controlled else ()):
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
        if self.rules.floor > 1 and (zeros := sizes == 0).any():
            rare = self._suppressor(sizes.shape[1]).if_few(zeros)
            some = np.flatnonzero(rare.any(1))
            sizes[some] = np.where(rare[some], np.nanmean(sizes[some], 1)[:, None], sizes[some])
        return sizes

    def rows_of(self, column: str, least: int = BLANK) -> Ints:
        """The rows that answer for a column, of the kinds from `least` on. One may come often."""
        rows = self.rows
        if self.rules.controlled and column not in self._stand_ins:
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
        return ValueCounts(
            words, codes[rows], rows if self.people is None else self.people[rows], key
        )

    def _blocks(self, columns: list[str]) -> Iterator[tuple[slice, Bytes, Floats]]:
        if self.inputs is not None and set(columns) <= set(self.channels):
            for at, name in enumerate(columns):
                values = self.inputs[self.rows, self.channels.index(name)].astype(float)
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
        if not self.rules.controlled or all(name in self._stand_ins for name in columns):
            return
        silent = [self.too_few or self.is_withheld(name) for name in columns]
        found = {} if all(silent) or self.rules.floor == 1 else self._rare(columns, kinds, values)
        for at, name in enumerate(columns):
            self._stand_ins[name] = _NOTHING if silent[at] else found.get(at)

    def _rare(self, columns: list[str], kinds: Bytes, values: Floats) -> dict[int, StandIn]:
        keys, words = values.copy(), kinds == WORD
        keys[words] = 0
        # Where all cells are words, `ValueCounts` keeps the rare ones from showing.
        mixed = (words.sum(1) >= self.rules.floor) & (kinds > WORD).any(1)
        for at in np.flatnonzero(mixed).tolist():
            if not self.is_withheld(columns[at]):
                keys[at, words[at]] = self._tally(columns[at], self.rows[words[at]]).values
        return self._suppressor(kinds.shape[1]).stand_ins(kinds, keys)

    def _suppressor(self, cells: int) -> Suppressor:
        """For columns of so many cells. A window has one for each step."""
        if cells not in self._suppressors:
            people = None if self.people is None else self.people[self.rows]
            if (steps := cells // len(self.rows)) > 1:
                people = np.repeat(self.rows if people is None else people, steps)
            self._suppressors[cells] = Suppressor(people, self.rules.floor)
        return self._suppressors[cells]

    def _identifies(self, column: str) -> bool:
        if self.rules.person is not None and heading(column) == heading(self.rules.person):
            return True
        if not may_identify(column) or heading(column) == heading(self.rules.target):
            return False
        if column in self.channels and not is_personal(column):
            return False
        _, (kinds,), (values,) = next(self._blocks([column]))
        distinct = len(np.unique(values[kinds >= NUMBER]))
        if (words := (kinds >= WORD) & (kinds < NUMBER)).any():
            distinct += len(np.unique(self.cells.distinct(column)[1][self.rows[words]]))
        return identifies(column, kinds, values, distinct, heading(column) in self.rules.ordinary)
