"""Parsed cells and arrays as PyTorch tensors, by an `Encoding`."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from unalike.core.errors import InputError, quoted
from unalike.data.encoding.encoding import (
    ABSENT,
    UNKNOWN,
    Array,
    ArrayInputs,
    Category,
    Number,
    TableInputs,
    Target,
    standardise,
)
from unalike.data.table import limits
from unalike.data.table.cells import Cells
from unalike.data.table.names import canonical, label_key
from unalike.data.table.parsing import DATE, NA, NUMBER, PADDED, WORD, YES_NO
from unalike.data.table.table import Ints

_CELL_KINDS = {"number": (NUMBER, PADDED), "yes-no": (NUMBER, PADDED, YES_NO), "date": (DATE,)}


def encode_table(features: TableInputs, cells: Cells, rows: Ints, dtype: torch.dtype) -> Tensor:
    advice = "Keep fewer rows, or fewer columns in data.categories."
    limits.check(len(rows) * features.shape[0], limits.CELLS, "The encoded table", "cells", advice)
    x = torch.zeros(len(rows), *features.shape, dtype=dtype)
    for column, at in features.placed:
        out = x.numpy()[:, at]
        if isinstance(column, Category):
            column.write(read_positions(column, cells, rows), out)
        else:
            otherwise = f", or {quoted(column.name)} in data.categories or data.ignore"
            column.write(read_numbers(column, cells, rows, otherwise), out)
            _refuse_overflow(out[:, 0], column.name, cells, rows)
    return x


def encode_array(features: ArrayInputs, array: Array, rows: Ints, dtype: torch.dtype) -> Tensor:
    x = torch.empty(len(rows), *features.shape, dtype=dtype)
    features.write(array, rows, x.numpy())
    return x


def encode_target(target: Target, cells: Cells, rows: Ints, dtype: torch.dtype) -> Tensor:
    if target.classes is not None:
        found = _positions(cells, target.name, rows, target.classes, label_key(target.classes))
        return torch.from_numpy(np.maximum(found, UNKNOWN))
    otherwise = ', or set data.task = "classification"'
    numbers = cells.as_values(target.name, rows, _CELL_KINDS["number"], otherwise)
    y = torch.from_numpy(standardise(numbers, target.mean, target.scale)).to(dtype)
    _refuse_overflow(y.numpy(), target.name, cells, rows)
    return y


def read_numbers(column: Number, cells: Cells, rows: Ints, otherwise: str = "") -> Array:
    """NaN where missing. A cell of another kind is an error, whose advice ends in `otherwise`."""
    return cells.as_values(column.name, rows, _CELL_KINDS[column.kind], otherwise)


def read_positions(column: Category, cells: Cells, rows: Ints) -> Ints:
    """Each row's index among the column's values, or else UNKNOWN or ABSENT."""
    return _positions(cells, column.name, rows, column.values, canonical)


def _positions(
    cells: Cells, column: str, rows: Ints, values: list[str], key: Callable[[str], str]
) -> Ints:
    words, codes = cells.distinct(column)
    known = {key(value): index for index, value in enumerate(values)}
    lookup = np.array([known.get(key(word), UNKNOWN) for word in words], dtype=np.int64)
    filled = cells.kinds[cells.index(column), rows] >= (NA if "NA" in values else WORD)
    return np.where(filled, lookup[codes[rows]], ABSENT)


def _refuse_overflow(encoded: Array, column: str, cells: Cells, rows: Ints) -> None:
    if len(huge := rows[np.isinf(encoded)]):
        raise InputError(
            f"{cells.describe(column, int(huge.min()))}, which is too large to compute with. "
            "Mend it, or list it in data.missing."
        )
