"""CSV and its kin, read as text. Nothing is guessed but the delimiter."""

import codecs
import csv
import gzip
import io
import re
import zlib
from pathlib import Path

import numpy as np
import polars as pl

from unalike.core.errors import InputError, printable, quoted
from unalike.data.names import is_number
from unalike.data.table import Ints, Table

_DELIMITERS = ",;\t|"
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel or zip file",
    b"\xd0\xcf\x11\xe0": "an Excel file",
    b"PAR1": "a Parquet file",
    b"\x93NUMPY": "a NumPy file",
    b'{"': "JSON",
    b"[{": "JSON",
}


def read_table(path: Path, header_optional: bool = False) -> Table:
    """The file's rows under its header. Every row must have as many cells as the header.

    With `header_optional`, a first line of numbers (other than 0, 1, 2, ...) is a row too.
    """
    source = printable(path.name)
    text = _text(path, source)
    written = _delimiter(text)
    records, lines, delimiter = _records(text, written, source)
    del text

    filled = (records.str.strip_chars(" ") != "").to_numpy()
    if not filled.any():
        raise InputError(f"{source} is empty. It needs a line of column names, then the rows.")
    first = int(filled.argmax())
    header = records[first].split(delimiter)
    # In a table of one column, an empty line is a missing value.
    keep = filled.copy() if len(header) > 1 else np.arange(len(filled)) >= first
    counting = [str(index) for index in range(len(header))]
    if header_optional and header != counting and all(is_number(n.strip()) for n in header):
        header = counting
    else:
        keep[first] = False
        if len(header) > 1 and len(again := (records == records[first]).arg_true()[1:]):
            raise InputError(f"{source}, line {lines[again[0]]} repeats the header. Remove it.")
    header_line, records, lines = lines[first], records.filter(keep), lines[keep]

    widths = records.str.count_matches(delimiter, literal=True) + 1
    if len(ragged := (widths != len(header)).arg_true()):
        raise InputError(
            f"{source}, line {lines[ragged[0]]} has {widths[ragged[0]]} cells, but the header "
            f"(line {header_line}) has {len(header)}. Start the file with the column names, give "
            "each row a cell for each, and put quotes around values that hold the delimiter."
        )
    columns = records.str.split_exact(delimiter, len(header) - 1).struct.unnest().get_columns()
    table = Table.of(source, header, columns, lines)
    if written == ";":
        _refuse_doubtful_points(table)
    return table


def _refuse_doubtful_points(table: Table) -> None:
    """Programs that write semicolons often write 35000 as 35.000. Other points settle it."""
    doubt = ""
    for column in table.text:
        doubtful = column.str.contains(r"^[-+]?[1-9][0-9]{0,2}\.[0-9]{3}$")
        if (column.str.contains(r"^[-+]?[0-9]*\.[0-9]+$") & ~doubtful).any():
            return
        if not doubt and len(rows := doubtful.arg_true()):
            doubt = f"{table.place(rows[0])}: {quoted(column.name)} is {quoted(column[rows[0]])}"
    if doubt:
        raise InputError(
            f"{doubt}, and in a file with semicolons the point may mark thousands. "
            "Save the file with commas between cells, decimal points and no thousands marks."
        )


def _text(path: Path, source: str) -> str:
    """The file's text, with every line ending in a line feed."""
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or "it is damaged or cut short"
        raise InputError(f"Cannot read {printable(str(path))}: {reason}. Check the file.") from None
    for mark, form in _OTHER_FORMATS.items():
        if content.startswith(mark):
            raise InputError(f"{source} seems to be {form}. Save the table as CSV, in UTF-8.")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8").lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{source}, line {line} is not UTF-8 text. Save the file as CSV, in UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{source} is not UTF-8 text. Save the file as CSV, in UTF-8.")
    return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text


def _delimiter(text: str) -> str:
    """The mark that cuts the first lines into the most cells, and each into as many."""
    lines = [line for line in re.sub(r'"[^"]*"', "q", text[:200_000]).split("\n") if line.strip()]
    header, *rows = lines[:10] or [""]

    def merit(mark: str) -> tuple[bool, int]:
        count = header.count(mark)
        return count > 0 and all(row.count(mark) == count for row in rows), count

    return max(_DELIMITERS, key=merit)


def _records(text: str, delimiter: str, source: str) -> tuple[pl.Series, Ints, str]:
    """Each record without quoting, its first line, and the mark that now parts its cells.

    polars' CSV reader pads short rows without a word and knows no line numbers.
    """
    if '"' not in text:
        records = text.removesuffix("\n").split("\n")
        return pl.Series(records), np.arange(1, len(records) + 1), delimiter
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    records, lines = [], [1]
    try:
        for cells in reader:
            records.append("\0".join(cells))
            lines.append(reader.line_num + 1)
    except csv.Error:
        raise InputError(
            f"{source}, line {lines[-1]}: a quote is not closed where its cell ends. "
            'Close it, and write a quote inside a cell as "".'
        ) from None
    return pl.Series(records), np.array(lines[:-1]), "\0"
