"""What each cell of a table is: missing, a number or a word."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unalike.core.errors import InputError, quoted
from unalike.data.names import is_number
from unalike.data.table import Ints, Table

MISSING = ("", "?", "NA", "n/a", "#N/A", "NULL", "NaN")

# Numbers also as spreadsheets dress them (1,5 and $1,200 and 12%), so that a column of those is
# refused, not taken for categories or text.
NUMERAL = re.compile(r"[-+\u2212(]?[$€£¥]?\s?-?[.,]?\d[\d.,'\u2019\s]*([eE][-+]?\d+)?[%$€£¥]?[)-]?")


class Cells:
    """Some columns of a table, parsed once. A cell's reading depends on no other cell.

    `filled` and `numbers` are (columns, rows). `numbers` is NaN for words and missing values.
    """

    def __init__(self, table: Table, columns: Sequence[str], missing: Sequence[str]) -> None:
        self.table = table
        self.index = {name: index for index, name in enumerate(columns)}
        self.filled = np.ones((len(columns), len(table)), dtype=bool)
        self.numbers = np.empty((len(columns), len(table)))
        self._distinct: dict[str, tuple[list[str], Ints]] = {}
        words = [word.strip().lower() for word in missing]
        codes = [float(word) for word in words if is_number(word)]
        for name, filled, numbers in zip(columns, self.filled, self.numbers):
            text = table.text[name]
            numbers[:] = text.cast(pl.Float64, strict=False).to_numpy()
            if not np.isfinite(numbers).all():
                filled &= ~text.str.to_lowercase().is_in(words).to_numpy()
            filled &= ~np.isin(numbers, codes)
            numbers[~filled | np.isinf(numbers)] = np.nan

    def distinct(self, column: str) -> tuple[list[str], Ints]:
        """`Table.distinct`, worked out once."""
        if column not in self._distinct:
            self._distinct[column] = self.table.distinct(column)
        return self._distinct[column]

    def tally(self, column: str, rows: Ints) -> dict[str, int]:
        """How often each text comes in these rows, missing values aside."""
        words, codes = self.distinct(column)
        filled = rows[self.filled[self.index[column], rows]]
        found, counts = np.unique(codes[filled], return_counts=True)
        return {words[code]: count for code, count in zip(found.tolist(), counts.tolist())}

    def as_numbers(self, column: str, rows: Ints, otherwise: str) -> NDArray[np.float64]:
        """The rows' numbers, NaN where missing. A word is an error; `otherwise` is a remedy."""
        index = self.index[column]
        numbers = self.numbers[index, rows]
        if len(words := rows[self.filled[index, rows] & np.isnan(numbers)]):
            row = int(words.min())
            word = self.table.text[column][row]
            dressed = NUMERAL.fullmatch(word)
            mend = "Write it like 1234.5, with no other marks" if dressed else "Mend it"
            raise InputError(
                f"{self.describe(column, row)}, not a number. {mend}, "
                f"or list {quoted(word)} in data.missing{otherwise}."
            )
        return numbers

    def describe(self, column: str, row: int) -> str:
        cell = self.table.text[column][row]
        return f"{self.table.place(row)}: {quoted(column)} is {quoted(cell)}"
