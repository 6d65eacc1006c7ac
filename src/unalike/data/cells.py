"""A table's cells as missing values, numbers, dates and words, each file in its own form."""

import unicodedata
import zlib
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed, quoted
from unalike.data.config.settings import DataSettings
from unalike.data.table.parsing import (
    BLANK,
    DATE,
    EITHER,
    FIRST,
    NA,
    NUMBER,
    SECOND,
    WORD,
    Floats,
    are_listed,
    parse,
)
from unalike.data.table.table import Headings, Ints, Table

_KEYS = {".": FIRST, ",": SECOND, "day-first": FIRST, "month-first": SECOND, None: 0}
SERIAL_DATES = (
    "The dates seem to have been saved as serial numbers, as Excel, SAS and Stata keep them. "
    "Convert the file so that they read like 2024-01-31"
)
_UNSETTLED = {
    NUMBER: 'whether that mark is decimal or marks thousands. Set data.decimal to "." or ",", '
    "or write numbers like 1234.5 in a file with commas between cells.",
    DATE: 'whether the day or the month comes first. Set data.dates to "day-first" or '
    '"month-first", or write dates like 2024-01-31.',
}


class Cells:
    """Some columns of a table, parsed once.

    `kinds` and `values` are (columns, rows). A value is NaN for words and missing cells. Columns
    in `textual` are used as text, so their numbers and dates neither need a form nor show one.
    `hints` are further columns, which only show the file's form.
    """

    def __init__(
        self,
        table: Table,
        columns: Sequence[str],
        settings: DataSettings,
        textual: Collection[str] = (),
        hints: Sequence[str] = (),
    ) -> None:
        self.table, self.columns, self.notices = table, [*columns, *hints], list[str]()
        self._settings, self._textual = settings, textual
        self._headings = Headings(columns)
        self._index = {name: index for index, name in enumerate(columns)}
        # The last column stays blank, and stands for any that the table lacks.
        self.kinds = np.zeros((len(self.columns) + 1, len(table)), np.uint8)
        self.values = np.full(self.kinds.shape, np.nan)
        self._forms = np.zeros_like(self.kinds)
        self._distinct: dict[int, tuple[list[str], Ints]] = {}
        others = [self._parse(index, name) for index, name in enumerate(columns)]
        for index, name in enumerate(hints, len(columns)):
            parsed = parse(table.text(name), settings.missing)
            self.kinds[index], self._forms[index] = parsed.kinds, parsed.forms
            self.values[index] = parsed.values
        self._ambiguities = [
            (index, kind)
            for index, values in enumerate(others)
            if len(values)
            for kind in _UNSETTLED
            if self._holds(index, kind, slice(None)) and len(self._find_ambiguous(index, kind))
        ]
        self._chosen = list(self._judge(slice(None)))
        for (index, kind), chosen in zip(self._ambiguities, self._chosen):
            rows = self._find_ambiguous(index, kind)
            forms = chosen[table.origin_of(rows)]
            self._refuse(index, kind, rows[forms == 0])
            swapped = rows[forms == SECOND]
            at = np.searchsorted(np.flatnonzero(self._forms[index] == EITHER), swapped)
            self.values[index, swapped] = others[index][at]
            if kind == NUMBER:
                absent = rows[are_listed(self.values[index, rows], settings.missing)]
                self.kinds[index, absent], self.values[index, absent] = BLANK, np.nan

    def confirm(self, train: Ints) -> None:
        """Refuse a form that held-out rows chose against what training rows alone would give."""
        judged = zip(self._ambiguities, self._chosen, self._judge(train))
        for (index, kind), chosen, alone in judged:
            if (differs := (alone != chosen) & (alone > 0)).any():
                rows = self._find_ambiguous(index, kind)
                self._refuse(index, kind, rows[differs[self.table.origin_of(rows)]])

    def index(self, column: str) -> int:
        """The column's place in `kinds` and `values`, whichever way another site spells it."""
        if column in self._index:
            return self._index[column]
        return self._index.get(self._headings.find(column) or "", -1)

    def distinct(self, column: str) -> tuple[list[str], Ints]:
        """`Table.distinct`, worked out once."""
        if (index := self.index(column)) < 0:
            return [""], np.zeros(len(self.table), np.int64)
        if index not in self._distinct:
            self._distinct[index] = self.table.distinct(self.columns[index])
        return self._distinct[index]

    def tally(self, column: str, rows: Ints, least: int = WORD) -> dict[str, int]:
        """How often each text comes in these rows, of the kinds from `least` on."""
        words, codes = self.distinct(column)
        filled = rows[self.kinds[self.index(column), rows] >= least]
        tally: dict[str, int] = {}
        for code, count in zip(*(a.tolist() for a in np.unique(codes[filled], return_counts=True))):
            tally[words[code]] = tally.get(words[code], 0) + count
        return tally

    def as_values(self, column: str, rows: Ints, kinds: Sequence[int], otherwise: str) -> Floats:
        """The rows' values, NaN where missing. A cell of another kind is an error."""
        index = self.index(column)
        fits = np.isin(np.arange(8), [*range(NA + 1), *kinds])
        if len(strays := rows[~fits[self.kinds[index, rows]]]):
            row = int(strays.min())
            word = self.table.written(self.columns[index])[row]
            if DATE in kinds and self._holds(index, NUMBER, rows):
                raise InputError(f"{self.describe(column, row)}, not a date. {SERIAL_DATES}.")
            raise InputError(
                f"{self.describe(column, row)}, not a {'date' if DATE in kinds else 'number'}. "
                f"Mend it, or list {quoted(word)} in data.missing{otherwise}."
            )
        return self.values[index, rows]

    def as_matrix(self, least: int, complaint: str, largest: float = np.inf) -> Floats:
        """As (rows, columns). A cell of a kind below `least` is refused with the `complaint`."""
        values = self.values[:-1].T
        if len(faults := np.argwhere((least > self.kinds[:-1].T) | (np.abs(values) > largest))):
            row, column = faults[0].tolist()
            raise InputError(f"{self.describe(self.columns[column], row)}, {complaint}")
        return values

    def as_numbers(self, columns: Sequence[str], rows: Ints) -> Floats:
        """As (columns, rows), NaN where missing. A word gets a number that is the same anywhere."""
        indices, (slots, hashes) = [self.index(name) for name in columns], self._hashes
        numbers = self.values.take(np.array(indices)[:, None] * len(self.table) + rows)
        if len(worded := np.flatnonzero(slots[indices] >= 0)):
            words = hashes.take(slots[indices][worded, None] * len(self.table) + rows)
            numbers[worded] = np.fmax(numbers[worded], words)
        return numbers

    @cached_property
    def _hashes(self) -> tuple[Ints, NDArray[np.float32]]:
        """For each column with words its place among them, and their cells as numbers or NaN."""
        worded = [at for at in self._index.values() if (self.kinds[at] == WORD).any()]
        slots = np.full(len(self.kinds), -1)
        slots[worded] = range(len(worded))
        hashes = np.empty((len(worded), len(self.table)), np.float32)
        for at, own in zip(worded, hashes):
            words, codes = self.distinct(self.columns[at])
            numbers = np.array([zlib.crc32(word.casefold().encode()) for word in words]) / 2**32
            own[:] = np.where(self.kinds[at] == WORD, numbers[codes], np.nan)
        return slots, hashes

    def describe(self, column: str, row: int) -> str:
        return self.table.describe(self.columns[self.index(column)], row)

    def _parse(self, index: int, name: str) -> Floats:
        parsed = parse(self.table.text(name), self._settings.missing, self._settings.guarded)
        self.kinds[index], self.values[index] = parsed.kinds, parsed.values
        if parsed.words is not None:
            words, codes = parsed.words
            self._distinct[index] = [unicodedata.normalize("NFC", word) for word in words], codes
        if name in self._textual:
            return np.empty(0)
        self._forms[index] = parsed.forms
        if len(parsed.signs) > 1 and self._holds(index, NUMBER, slice(None)):
            mixed = f"{self.table.name}: {quoted(name)} has the signs {listed(parsed.signs)}"
            if not self._settings.confirms(name):
                raise InputError(
                    f"{mixed}. Convert its numbers to one unit; or, if they are in one, set "
                    f"data.confirm = [{quoted(name)}]."
                )
            self.notices.append(f"{mixed}, which are dropped.")
        if parsed.short_year is not None and self._holds(index, DATE, slice(None)):
            self.notices.append(
                f"{self.describe(name, parsed.short_year)}. Its last two digits are read as a "
                "year from 1969 to 2068. If that is wrong, write dates like 1954-01-31."
            )
        return parsed.others

    def _holds(self, index: int, kind: int, rows: Ints | slice) -> bool:
        """Whether most filled cells are of this kind."""
        kinds = self.kinds[index, rows]
        fitting = kinds >= NUMBER if kind == NUMBER else kinds == kind
        return bool(2 * np.count_nonzero(fitting) > np.count_nonzero(kinds >= WORD))

    def _find_ambiguous(self, index: int, kind: int) -> Ints:
        return np.flatnonzero((self._forms[index] == EITHER) & (self.kinds[index] == kind))

    def _judge(self, rows: Ints | slice) -> Iterator[Ints]:
        """For each ambiguity, each file's form by what `rows` show, or 0 where nothing settles it.

        The column's own cells come first, then the file's other columns, then the user's key.
        """
        origins = self.table.origins
        origin = self.table.origin_of(np.arange(len(self.table))[rows])
        shown = {
            kind: np.array([self._shown(i, kind, rows, origin) for i in range(len(self.columns))])
            for kind in {kind for _, kind in self._ambiguities}
        }
        in_file = {kind: np.bitwise_or.reduce(forms) for kind, forms in shown.items()}
        commas = np.array([FIRST * origin.commas for origin in origins])
        for index, kind in self._ambiguities:
            own = shown[kind][index]
            key = _KEYS[self._settings.decimal if kind == NUMBER else self._settings.dates]
            seen = np.where(own > 0, own, in_file[kind]) % EITHER
            yield np.where(seen > 0, seen, key or commas * (own == 0) * (kind == NUMBER))

    def _shown(self, index: int, kind: int, rows: Ints | slice, origin: Ints) -> Ints:
        """For each file, the forms that this column's cells are certainly in."""
        shown = np.zeros(len(self.table.origins), np.int64)
        if self._holds(index, kind, rows):
            forms = self._forms[index, rows] * (self.kinds[index, rows] == kind)
            for form in (FIRST, SECOND):
                shown[origin[forms == form]] |= form
        return shown

    def _refuse(self, index: int, kind: int, rows: Ints) -> None:
        if len(rows):
            cell = self.table.describe(self.columns[index], int(rows[0]))
            raise InputError(f"{cell}, and the file does not settle {_UNSETTLED[kind]}")
