"""A table of text that knows where each row came from. Every reader ends here."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed, quoted, suggestion
from unalike.data.names import is_number

Ints = NDArray[np.int64]

_UNNAMED = re.compile(r"(Unnamed: \d+)?")
_NO_HEADER = "The header seems to be missing: add a first line that names the columns."


@dataclass(frozen=True)
class Table:
    """Cells as text without surrounding spaces, from one source or several end to end.

    Source `i` holds rows `edges[i]:edges[i + 1]`. `lines` has each row's line in its file, and
    is None for data from Python. `unnamed` lists sources that had values under no column name.
    """

    text: pl.DataFrame
    sources: list[str]
    edges: Ints
    lines: Ints | None = None
    unnamed: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        source: str,
        header: Sequence[str],
        columns: Sequence[pl.Series],
        lines: Ints | None = None,
    ) -> Self:
        """A table of the columns that have names. A name may not come twice."""
        names = [unicodedata.normalize("NFC", name.strip()) for name in header]
        cells = [_tidy(column) for column in columns]
        named = [(n, c) for n, c in zip(names, cells) if not _UNNAMED.fullmatch(n)]
        if not named:
            raise InputError(f"{source} has no column names. Name the columns in its first line.")
        name, times = Counter(name for name, _ in named).most_common(1)[0]
        if times > 1:
            remedy = _NO_HEADER if _mostly_numbers(names) else "Give each a name of its own."
            raise InputError(f"{source} has {times} columns called {quoted(name)}. {remedy}")
        unnamed = any(_UNNAMED.fullmatch(n) and (c != "").any() for n, c in zip(names, cells))
        text = pl.DataFrame(dict(named))
        return cls(text, [source], np.array([0, len(text)]), lines, (source,) * unnamed)

    @classmethod
    def joined(cls, tables: Sequence["Table"]) -> Self:
        """The tables end to end. They must have the same columns, in any order."""
        first = tables[0]
        for table in tables[1:]:
            for has, lacks in ((first, table), (table, first)):
                if absent := sorted(set(has.columns) - set(lacks.columns)):
                    raise InputError(
                        f"{lacks.name} lacks {listed(absent)}, which {has.name} has. "
                        "Give them the same column names, or list the odd ones in data.ignore."
                    )
        lines = [table.lines for table in tables if table.lines is not None]
        return cls(
            pl.concat([pl.DataFrame([t.text[name] for name in first.columns]) for t in tables]),
            [table.name for table in tables],
            np.cumsum([0, *map(len, tables)]),
            np.concatenate(lines) if lines else None,
            tuple(source for table in tables for source in table.unnamed),
        )

    def __len__(self) -> int:
        return int(self.edges[-1])

    @property
    def columns(self) -> list[str]:
        return self.text.columns

    @property
    def name(self) -> str:
        more = len(self.sources) - 1
        return self.sources[0] + f" (and {more} more)" * bool(more)

    def source_of(self, rows: Ints) -> Ints:
        return np.searchsorted(self.edges, rows, side="right") - 1

    def place(self, row: int) -> str:
        """Where a user finds the row, such as `loans.csv, line 812`."""
        source = int(self.source_of(np.array(row)))
        if self.lines is None:
            return f"{self.sources[source]}, row {row - self.edges[source]}"
        return f"{self.sources[source]}, line {self.lines[row]}"

    def require(self, column: str, why: str) -> None:
        if column in self.columns:
            return
        headless = self.lines is not None and _mostly_numbers(self.columns)
        remedy = _NO_HEADER if headless else suggestion(column, self.columns)
        if self.lines is not None and len(self.columns) == 1:
            remedy += " If that is a title, remove it: the first line must name the columns."
        raise InputError(f"{self.name} has no column {quoted(column)} ({why}). {remedy}")

    def distinct(self, column: str) -> tuple[list[str], Ints]:
        """A column's different texts, sorted, and each row's index among them."""
        cells = self.text[column]
        words = cells.unique().sort()
        codes = cells.cast(pl.Enum(words)).to_physical()
        return words.to_list(), codes.to_numpy().astype(np.int64)


def is_frame(given: object) -> bool:
    """Whether this is a polars or pandas frame, found without importing pandas."""
    return isinstance(given, pl.DataFrame) or (hasattr(given, "iloc") and hasattr(given, "columns"))


def from_frame(frame: Any, source: str) -> Table:
    """A frame's cells as the text that a CSV file of it would hold."""
    if isinstance(frame, pl.DataFrame):
        columns = [_polars_text(column, source) for column in frame.get_columns()]
    else:
        columns = [_pandas_text(frame.iloc[:, index]) for index in range(frame.shape[1])]
    return Table.of(source, [str(name) for name in frame.columns], columns)


def _tidy(column: pl.Series) -> pl.Series:
    text = column.cast(pl.String).fill_null("").str.strip_chars()
    plain = text.str.len_bytes().equals(text.str.len_chars())
    return text if plain else text.str.normalize("NFC")


def _polars_text(column: pl.Series, source: str) -> pl.Series:
    if column.dtype.is_float():
        column = column.fill_nan(None)
    if column.dtype.is_nested() or column.dtype in (pl.Object, pl.Binary, pl.Duration):
        raise InputError(
            f"{source}: {quoted(column.name)} holds {column.dtype}, not numbers or text. "
            "Convert or drop the column."
        )
    return column


def _pandas_text(column: Any) -> pl.Series:
    # polars' own conversion needs pyarrow.
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        return pl.Series(column.to_numpy(), nan_to_null=True)
    cells = zip(column.tolist(), column.isna().tolist())
    return pl.Series([None if absent else str(cell) for cell, absent in cells], dtype=pl.String)


def _mostly_numbers(names: Sequence[str]) -> bool:
    return 2 * sum(map(is_number, names)) > len(names)
