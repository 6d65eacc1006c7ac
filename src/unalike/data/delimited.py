"""CSV and its kin, read as text.

polars' CSV reader pads short rows without a word and knows no line numbers, so the standard
library cuts the records, and polars the cells.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import polars as pl

from unalike.core.errors import InputError
from unalike.data import limits
from unalike.data.header import LOOKED_AT, Expected, find_header, refuse_total
from unalike.data.table import Ints, Origin, Part, Table, packed

# In the order that breaks a tie: commas also come inside numbers.
_DELIMITERS = "\t;|,"
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_BLOCK = 1 << 23
_PACKED_FROM = 2000

_Records = Iterator[tuple[int, str]]
"""Each record's first line, and its cells parted by NULs."""


class _OpenQuote(InputError):
    pass


def read_delimited(content: bytes, source: str, expected: Expected) -> Table:
    """The rows of UTF-8 text. Each has a cell for every named column, and no value beyond them."""
    if (nul := content.find(b"\0")) >= 0:
        line = content.count(b"\n", 0, nul) + 1
        raise InputError(
            f"{source}, line {line} holds a NUL, so this is not a table of text. Save it as CSV."
        )
    content = content.replace(b"\r\r\n", b"\n")
    start = list(islice(_lines(content), LOOKED_AT))
    declared = _DECLARED.fullmatch(start[0]) if start else None
    delimiter = declared[1] if declared and declared[1] != '"' else _delimiter(start)

    def read(quotes: bool) -> Table:
        records = islice(_records(content, delimiter, source, quotes), bool(declared), None)
        return _table(records, delimiter, source, expected)

    try:
        return read(quotes=True)
    except _OpenQuote:
        # Many writers of tabs never quote, so that a quote is only a part of the text.
        if delimiter == "\t" and not start[bool(declared)].startswith('"'):
            return read(quotes=False)
        raise


def _table(records: _Records, delimiter: str, source: str, expected: Expected) -> Table:
    first = list(islice(records, LOOKED_AT))
    limits.check_shape(source, 1, max((text.count("\0") + 1 for _, text in first), default=0))
    rows = [[cell.strip() for cell in text.split("\0")] for _, text in first]
    if not any(map(any, rows)):
        raise InputError(f"{source} is empty. It needs a line of column names, then the rows.")
    header = find_header(rows, [f"{source}, line {line}" for line, _ in first], expected)
    body = _Body(source, header.names)
    for lines, block in _blocks(chain(first[header.start :], records), len(header.names) == 1):
        body.add(lines, block)

    origin = Origin(source, np.concatenate(body.lines), "line")
    table = Table.of(replace(origin, commas=delimiter == ","), header.names, body.columns)
    refuse_total(table, body.last)
    return table.noting(*header.notices)


class _Body:
    """The rows below the header, gathered block by block."""

    def __init__(self, source: str, names: list[str]) -> None:
        self.source, self.names = source, names
        self.lines: list[Ints] = [np.empty(0, np.int64)]
        self.columns: list[list[Part]] = [[pl.Series(dtype=pl.String)] for _ in names]
        self.last: list[str] = []

    def add(self, lines: Ints, records: pl.Series) -> None:
        self._check(lines, records)
        self.lines.append(lines)
        self.last = records[-1].split("\0")
        cells = records.str.split_exact("\0", len(self.names) - 1).struct.unnest().fill_null("")
        for parts, column in zip(self.columns, cells):
            parts.append(packed(column) if len(column) >= _PACKED_FROM else column)

    def _check(self, lines: Ints, records: pl.Series) -> None:
        width = len(self.names)
        named = max((number for number, name in enumerate(self.names, 1) if name), default=1)
        widths = records.str.count_matches("\0", literal=True) + 1
        for row in (records.str.len_bytes() > limits.CELL_LENGTH).arg_true():
            longest = max(map(len, records[row].split("\0")))
            place = f"A cell of {self.source}, line {lines[row]}"
            limits.check(longest, limits.CELL_LENGTH, place, "characters", "Shorten it.")
        if width > 1 and len(again := (records == "\0".join(self.names)).arg_true()):
            raise InputError(
                f"{self.source}, line {lines[again[0]]} repeats the header. Remove it."
            )
        if (widths == width).all():
            return
        used = records.str.strip_chars_end("\0 \t").str.count_matches("\0", literal=True) + 1
        # A row that is longer than the rest was cut at a delimiter inside one of its values.
        odd = (used > width) | (widths < named) | (widths > max(width, widths.mode().min()))  # type: ignore[type-var]
        if len(ragged := (odd & records.str.contains(r"[^\x00\s]")).arg_true()):
            raise InputError(
                f"{self.source}, line {lines[ragged[0]]} has {widths[ragged[0]]} cells, but there "
                f"are {named} column names. Give each row a cell for each, and put quotes around "
                "values that hold the delimiter."
            )


def _lines(content: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8")


def _delimiter(lines: list[str]) -> str:
    """The mark that cuts the most lines into equally many cells."""
    bare = re.sub(r'"[^"]*"', "q", "".join(lines)).split("\n")

    def merit(mark: str) -> int:
        counts = Counter(line.rstrip(mark + " ").count(mark) for line in bare if mark in line)
        whole = Counter(line.count(mark) for line in bare if mark in line)
        return max([0, *whole.values(), *(n for count, n in counts.items() if count)])

    best = max(_DELIMITERS, key=merit)
    return best if 2 * merit(best) >= sum(bool(line.strip()) for line in bare) else _fallback(bare)


def _fallback(lines: list[str]) -> str:
    """For ragged rows, long titles and single columns: the most frequent mark."""
    return max(reversed(_DELIMITERS), key="".join(lines).count)


def _records(content: bytes, delimiter: str, source: str, quotes: bool) -> _Records:
    lines = enumerate(_lines(content), 1)
    for number, line in lines:
        if not quotes or '"' not in line:
            yield number, line.removesuffix("\n").replace(delimiter, "\0")
            continue
        # The reader takes further lines only while a quote is open.
        rest = chain([line], (text for _, text in lines))
        try:
            yield number, "\0".join(_quoted_cells(rest, delimiter))
        except csv.Error as error:
            raise _OpenQuote(
                f"{source}, line {number}: a quote is not closed where its cell ends"
                + f", or a cell is over {limits.CELL_LENGTH:,} characters" * ("limit" in str(error))
                + '. Close it, and write a quote inside a cell as "".'
            ) from None


def _quoted_cells(lines: Iterator[str], delimiter: str) -> list[str]:
    # Spaces between a closing quote and the delimiter are no fault, but the reader refuses them.
    spaced = re.compile(f'" +(?={re.escape(delimiter)}|$)')
    tight = (spaced.sub('"', line) if '" ' in line else line for line in lines)
    return next(csv.reader(tight, delimiter=delimiter, skipinitialspace=True, strict=True))


def _blocks(records: _Records, single: bool) -> Iterator[tuple[Ints, pl.Series]]:
    """Records some megabytes at a time, without blank lines and the empty rows at the end.

    Empty rows between others stay, so that predictions line up with the file. In a table of a
    `single` column, so do blank lines.
    """
    lines, texts, size, wanted = [], [], 0, 0
    for line, text in records:
        if single or text.strip():
            lines.append(line)
            texts.append(text)
            size += len(text) + 1
        if single or text.strip("\0 \t"):
            wanted = len(texts)
            if size > _BLOCK:
                yield np.array(lines), pl.Series(texts)
                lines, texts, size, wanted = [], [], 0, 0
    if wanted:
        yield np.array(lines[:wanted]), pl.Series(texts[:wanted])
