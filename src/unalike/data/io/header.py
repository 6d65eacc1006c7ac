"""Where the table is in a sheet or a text file: below any title, and above any empty rows."""

import re
from collections.abc import Sequence

import polars as pl

from unalike.core.errors import InputError, quoted
from unalike.data.io.content import TableFile
from unalike.data.table.names import heading, is_number
from unalike.data.table.parsing import DATE, parse
from unalike.data.table.table import Table

LOOKED_AT = 100
"""Rows among which the header is sought."""
LAST_ROWS = 5
"""Rows among which one of sums is sought, since notes may follow it."""

_TOTAL = re.compile(
    r"((grand )?totals?|total général|totaux|somme|sum|(gesamt)?(summe|ergebnis)|(ins)?gesamt"
    r"|overall result|[合总][计計]|\*{1,3}) ?:?",
    re.IGNORECASE,
)


def count_wanted(file: TableFile, row: Sequence[str]) -> int:
    """How many of the column names that the file should have are in this row."""
    return len({*map(heading, row)} & {*map(heading, [*file.wanted, *file.settings.columns])})


def find_header(
    file: TableFile, rows: list[list[str]], places: Sequence[str]
) -> tuple[list[str], int]:
    """The column names, and the index of the first row of values.

    `rows` are the file's first, stripped, and one of them is not empty.
    """
    filled = [sum(map(bool, row)) for row in rows]
    hits = [count_wanted(file, row) if count > 1 else 0 for row, count in zip(rows, filled)]
    if max(hits):
        widths = [max((n for n, cell in enumerate(row) if cell), default=0) for row in rows]
        at = max(range(len(rows)), key=lambda index: (hits[index], widths[index]))
    else:
        at = next(index for index, count in enumerate(filled) if 2 * count > max(filled))
    names, start = rows[at], at + 1
    counting = [str(index) for index in range(len(names))]
    if file.settings.columns and 2 * count_wanted(file, names) <= filled[at]:
        names = list(file.settings.columns)
        at = start = next(
            index
            for index, row in enumerate(rows)
            if filled[index] == max(filled) or any(row[1:]) or _count_numbers(row)
        )
    elif file.numbered and names != counting and _count_numbers(names) == len(names):
        names, start = counting, at
    above = [index for index in range(at) if filled[index]]
    for index in above:
        if filled[index] >= filled[at] and 2 * _count_numbers(rows[index]) >= filled[index] > 2:
            raise InputError(
                f"{places[index]} holds values, above the header. Put the header first."
            )
    if above:
        file.notices.append(f"Skipped what stands above the table, which starts at {places[at]}.")
    return names, start


def refuse_total(table: Table, last: Sequence[Sequence[str]]) -> None:
    """A spreadsheet's closing row of sums would pass for a very large row."""
    names = [*table.parts, *table.unnamed]
    for row, cells in zip(range(len(table) - 1, 1, -1), reversed(last)):
        word = next((cell.strip() for cell in cells if cell.strip()), "")
        if _TOTAL.fullmatch(word) and sum((table.text(n) == word).sum() for n in names) == 1:
            place = table.place(row)
            raise InputError(f"{place} starts with {quoted(word)}, like a row of sums. Remove it.")


def refuse_row_as_header(table: Table, target: str) -> None:
    """In a file without a header, a row whose label is the target's name is taken for one.

    Its cells would then leave the client as the names of its columns.
    """

    def is_own_cell(name: str) -> bool:
        return bool((table.text(name).str.to_lowercase() == name.lower()).any())

    if not is_own_cell(target):
        return
    for columns, origin in {origin.columns: origin for origin in table.origins}.items():
        names = sorted((columns & table.parts.keys()) - {target})
        if not names or set(names) <= set(map(str, range(len(columns) + 1))):
            continue
        kinds = parse(pl.Series(names), []).kinds
        if 2 * sum(kind >= DATE or is_own_cell(n) for n, kind in zip(names, kinds)) >= len(names):
            raise InputError(
                f"{origin.name} seems to have no header: the line with {quoted(target)} reads like "
                "a row. Add a first line that names the columns, or name them in data.columns. If "
                "that line is the header, give the target a name that is not one of its values."
            )


def _count_numbers(row: Sequence[str]) -> int:
    return sum(map(is_number, row))
