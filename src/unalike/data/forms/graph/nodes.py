"""The table of nodes: their names and their features."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed, printable, quoted, suggestion
from unalike.core.forms.graph import keys_of
from unalike.data.config.settings import DataSettings
from unalike.data.io.arrays import Array, load_arrays
from unalike.data.sources import table_of
from unalike.data.table.cells import Cells
from unalike.data.table.names import canonical, heading
from unalike.data.table.parsing import YES_NO
from unalike.data.table.table import Ints, Table

_LARGEST = float(np.finfo(np.float32).max)


def named(table: Table, column: str) -> Ints:
    """The key of the node that each row names in `column`."""
    words, codes = table.distinct(column)
    if words and not words[0]:
        place = table.place(int(codes.argmin()))
        raise InputError(f"{place}: {quoted(column)} is empty. Name a node, or remove the row.")
    return keys_of(map(canonical, words))[codes]


def named_once(table: Table, column: str) -> Ints:
    keys = named(table, column)
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    if len(again := np.flatnonzero(first[which] != np.arange(len(keys)))):
        raise InputError(
            f"{table.describe(column, int(again[0]))}, as at "
            f"{table.place(int(first[which[again[0]]]))}. Give each node one row, and a name that "
            "no other has, at any client and in any letter case."
        )
    return keys


def names_in(file: Path, node: str, rows: int | None = None) -> Table:
    """The array of names in a .npz file, as a table."""
    arrays, name = load_arrays(file), printable(file.name)
    found = next((key for key in arrays if heading(key) == heading(node)), None)
    if found is None:
        hint = suggestion(node, arrays)
        raise InputError(f"{name} has no array {quoted(node)} (data.graph.node). {hint}")
    return table_of({node: arrays[found]}, name, rows)


def numbers(
    table: Table, columns: Sequence[str], settings: DataSettings, notices: list[str]
) -> NDArray[np.float32]:
    """The features as they are written: nothing is scaled or filled in."""
    cells = Cells(table, columns, settings)
    notices += cells.notices
    values = cells.values[:-1].T
    if len(faults := np.argwhere((cells.kinds[:-1].T < YES_NO) | ~(np.abs(values) <= _LARGEST))):
        row, column = faults[0].tolist()
        raise InputError(
            f"{cells.describe(columns[column], row)}, and a node's features must be numbers that "
            "float32 holds. Mend it, or leave the column out of the run with data.ignore."
        )
    return values.astype(np.float32)


def flat(x: Array, place: str) -> NDArray[np.float32]:
    if x.ndim != 2 or (x.dtype.itemsize > 4 and np.abs(x).max(initial=0) > _LARGEST):
        raise InputError(
            f"{place}: x is {x.dtype} {x.shape}. Give a row for each node, of numbers that "
            "float32 holds."
        )
    return x.astype(np.float32, copy=False)


def first_few(table: Table, column: str, rows: NDArray[np.bool_]) -> str:
    """Some rows' names, for a message."""
    return listed(table.written(column).filter(pl.Series(rows)), 3)
