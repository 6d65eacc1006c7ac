"""How rows become tensors. This is stored with every model, so its JSON may only ever grow."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, ValidationError
from torch import Tensor

from unalike.core.errors import InputError, printable, quoted
from unalike.core.section import Section
from unalike.core.task import Task
from unalike.data.arrays import Array, read_inputs
from unalike.data.cells import Cells
from unalike.data.delimited import read_table
from unalike.data.names import canonical
from unalike.data.table import Ints, from_frame, is_frame

_BLOCK = 1 << 21
"""Values converted at a time, so that no float64 copy of a large set exists."""


class Number(Section):
    """One input, (value - mean) / scale, or 0 if missing; then with `indicator`, 1 if missing."""

    kind: Literal["number"] = "number"
    name: str
    mean: float
    scale: float = Field(gt=0)
    indicator: bool

    @property
    def width(self) -> int:
        return 1 + self.indicator

    def write(self, cells: Cells, rows: Ints, out: Tensor) -> None:
        otherwise = f", or {quoted(self.name)} in data.categories or data.ignore"
        numbers = cells.as_numbers(self.name, rows, otherwise)
        out[:, 0] = _standardised(cells, self.name, rows, numbers, self.mean, self.scale, out.dtype)


class Category(Section):
    """One input for each of `values`, 1 where the cell is that; then the same `indicator`."""

    kind: Literal["category"] = "category"
    name: str
    values: list[str]
    indicator: bool

    @property
    def width(self) -> int:
        return len(self.values) + self.indicator

    def write(self, cells: Cells, rows: Ints, out: Tensor) -> None:
        found = _positions(cells, self.name, rows, self.values)
        known = np.flatnonzero(found >= 0)
        out[torch.from_numpy(known), torch.from_numpy(found[known])] = 1


class TableInputs(Section):
    """The columns' inputs side by side. `missing` has every word that means a missing value."""

    kind: Literal["table"] = "table"
    missing: list[str]
    columns: list[Annotated[Number | Category, Field(discriminator="kind")]]

    @property
    def shape(self) -> list[int]:
        return [sum(column.width for column in self.columns)]

    def encode(self, cells: Cells, rows: Ints, dtype: torch.dtype) -> Tensor:
        x = torch.zeros(len(rows), *self.shape, dtype=dtype)
        for column, out in zip(self.columns, x.split([c.width for c in self.columns], dim=1)):
            column.write(cells, rows, out)
            if column.indicator:
                out[:, -1] = torch.from_numpy(~cells.filled[cells.index[column.name], rows])
        return x

    def read(self, source: object, dtype: torch.dtype) -> Tensor:
        if isinstance(source, Path):
            table = read_table(source)
        elif is_frame(source):
            table = from_frame(source, "the frame")
        else:
            raise InputError("This model was trained on a table. Give a CSV file or a data frame.")
        for column in self.columns:
            table.require(column.name, "the model was trained with it")
        cells = Cells(table, [column.name for column in self.columns], self.missing)
        return self.encode(cells, np.arange(len(table)), dtype)


class ArrayInputs(Section):
    """Values as they are; or, with `pixel_max`, pixels from [0, pixel_max] scaled to [-1, 1]."""

    kind: Literal["array"] = "array"
    shape: list[int]
    pixel_max: int | None = Field(default=None, gt=0)

    def encode(self, array: Array, rows: Ints, dtype: torch.dtype) -> Tensor:
        x = torch.empty(len(rows), *self.shape, dtype=dtype)
        step = max(1, _BLOCK // int(np.prod(self.shape)))
        for start in range(0, len(rows), step):
            block = torch.from_numpy(array[rows[start : start + step]].astype(np.float64))
            if self.pixel_max:
                block.div_(self.pixel_max / 2).sub_(1)
            elif (largest := float(block.abs().max())) > torch.finfo(dtype).max:
                raise InputError(f"x holds {largest:g}, too large for {dtype}. Scale it down.")
            x[start : start + step] = block
        return x

    def read(self, source: object, dtype: torch.dtype) -> Tensor:
        array, name = read_inputs(source, tuple(self.shape))
        if self.pixel_max:
            odd = (array < 0) | (array > self.pixel_max) | (array != np.floor(array))
            if odd.any():
                place = np.unravel_index(odd.argmax(), odd.shape)
                raise InputError(
                    f"{name}, row {place[0]} holds {array[place]}, which is not a pixel. "
                    f"Give unscaled pixels, whole numbers from 0 to {self.pixel_max}."
                )
        return self.encode(array, np.arange(len(array)), dtype)


class Target(Section):
    """`classes` in index order; or, without them, a number as (value - mean) / scale."""

    name: str
    classes: list[str] | None = None
    mean: float = 0.0
    scale: float = Field(default=1.0, gt=0)

    def encode(self, cells: Cells, rows: Ints, dtype: torch.dtype) -> Tensor:
        if self.classes is not None:
            return torch.from_numpy(_positions(cells, self.name, rows, self.classes))
        numbers = cells.as_numbers(self.name, rows, ', or set data.task = "classification"')
        return _standardised(cells, self.name, rows, numbers, self.mean, self.scale, dtype)


class Encoding(Section):
    """All that is needed to encode a row, and to read a model's output for it."""

    format: Literal[1] = 1
    features: TableInputs | ArrayInputs = Field(discriminator="kind")
    target: Target

    @property
    def task(self) -> Task:
        classes = self.target.classes
        return Task(tuple(self.features.shape), None if classes is None else len(classes))

    @property
    def classes(self) -> list[str] | None:
        return self.target.classes

    @property
    def target_mean(self) -> float:
        return self.target.mean

    @property
    def target_scale(self) -> float:
        return self.target.scale

    def inputs(self, source: object, dtype: torch.dtype = torch.float32) -> Tensor:
        """One encoded row for each row of a file, frame or array, in the data's own raw scale."""
        return self.features.read(Path(source) if isinstance(source, str) else source, dtype)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            place = printable(".".join(map(str, error.errors()[0]["loc"])))
            raise InputError(
                f"The stored encoding cannot be read at {quoted(place)}. It is damaged, or a "
                "newer unalike wrote it: restore the file, or upgrade."
            ) from None


def _positions(cells: Cells, column: str, rows: Ints, values: list[str]) -> Ints:
    """Each row's index in `values`, or -1 where its cell is missing or not among them."""
    words, codes = cells.distinct(column)
    known = {canonical(value): index for index, value in enumerate(values)}
    lookup = np.array([known.get(canonical(word), -1) for word in words], dtype=np.int64)
    return np.where(cells.filled[cells.index[column], rows], lookup[codes[rows]], -1)


def _standardised(
    cells: Cells,
    column: str,
    rows: Ints,
    numbers: NDArray[np.float64],
    mean: float,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    with np.errstate(over="ignore"):
        values = np.where(np.isnan(numbers), 0.0, (numbers - mean) / scale)
    if len(huge := rows[np.abs(values) > torch.finfo(dtype).max]):
        raise InputError(
            f"{cells.describe(column, int(huge.min()))}, which is too large to compute with. "
            "Mend it, or list it in data.missing."
        )
    return torch.from_numpy(values).to(dtype)
