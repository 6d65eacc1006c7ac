"""How rows become tensors. This is stored with every model, so its JSON may only ever grow."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np
import torch
from pydantic import Field, SerializerFunctionWrapHandler, ValidationError, model_serializer
from torch import Tensor

from unalike.core.errors import InputError, printable, quoted
from unalike.core.forms.form import DataForm
from unalike.core.settings import Settings
from unalike.core.task import InputColumn, Task
from unalike.data.config.schema import Levels
from unalike.data.config.settings import DataSettings
from unalike.data.io.arrays import Array
from unalike.data.table import limits
from unalike.data.table.cells import Cells
from unalike.data.table.names import canonical, heading, label_key
from unalike.data.table.parsing import DATE, NA, NUMBER, PADDED, WORD, YES_NO, Floats
from unalike.data.table.table import Ints

UNKNOWN, ABSENT = -1, -2
"""The positions of a value that is not among a column's, and of a missing one."""

OwnValues = Mapping[str, list[str]]
"""By column, text values that one model reads beside the shared ones."""

_CELLS = {"number": (NUMBER, PADDED), "yes-no": (NUMBER, PADDED, YES_NO), "date": (DATE,)}
_LATER_KEYS = ("pixel_range", "form", "means", "scales", "levels")
_USUAL_RANGE = [-1.0, 1.0]
_BLOCK = 1 << 21
"""Values converted at a time, so that no float64 copy of a large set exists."""


class Number(Settings):
    """One input, (value - mean) / scale, or 0 if missing; then with `indicator`, 1 if missing.

    Yes is 1 and no is 0. A date is its days since 1970. New rows may lack an `optional` column.
    """

    kind: Literal["number", "yes-no", "date"] = "number"
    name: str
    mean: float
    scale: float = Field(gt=0)
    indicator: bool
    optional: bool = False

    @property
    def width(self) -> int:
        return 1 + self.indicator

    def read(self, cells: Cells, rows: Ints, otherwise: str = "") -> Floats:
        return cells.as_values(self.name, rows, _CELLS[self.kind], otherwise)

    def write(self, cells: Cells, rows: Ints, out: Tensor) -> None:
        numbers = self.read(
            cells, rows, f", or {quoted(self.name)} in data.categories or data.ignore"
        )
        out[:, 0] = _standardised(cells, self.name, rows, numbers, self.mean, self.scale, out.dtype)
        if self.indicator:
            out[:, 1] = torch.from_numpy(np.isnan(numbers))


class Category(Settings):
    """One input for each of `values`, 1 where the cell is that; then the same `indicator`."""

    kind: Literal["category"] = "category"
    name: str
    values: list[str]
    indicator: bool
    optional: bool = False

    @property
    def width(self) -> int:
        return len(self.values) + self.indicator

    def positions(self, cells: Cells, rows: Ints) -> Ints:
        return _positions(cells, self.name, rows, self.values, canonical)

    def write(self, cells: Cells, rows: Ints, out: Tensor) -> None:
        found = self.positions(cells, rows)
        known = np.flatnonzero(found >= 0)
        out[torch.from_numpy(known), torch.from_numpy(found[known])] = 1
        if self.indicator:
            out[:, -1] = torch.from_numpy(found == ABSENT)


class TableInputs(Settings):
    """The columns' inputs side by side. `missing` has the words that mean a missing value."""

    kind: Literal["table"] = "table"
    missing: list[str]
    columns: list[Annotated[Number | Category, Field(discriminator="kind")]]

    @property
    def shape(self) -> list[int]:
        return [sum(column.width for column in self.columns)]

    @property
    def placed(self) -> list[tuple[Number | Category, slice]]:
        """Each column, with where its inputs are."""
        ends = accumulate(column.width for column in self.columns)
        return [(column, slice(end - column.width, end)) for column, end in zip(self.columns, ends)]

    @property
    def described(self) -> tuple[InputColumn, ...]:
        return tuple(
            InputColumn(
                c.name, at.start, len(getattr(c, "values", ())), c.indicator, c.kind == "yes-no"
            )
            for c, at in self.placed
        )

    @property
    def measured(self) -> list[int]:
        """The inputs that are quantities, and not 0/1 marks."""
        return [at.start for column, at in self.placed if column.kind in ("number", "date")]

    def encode(self, cells: Cells, rows: Ints, dtype: torch.dtype) -> Tensor:
        advice = "Keep fewer rows, or fewer columns in data.categories."
        limits.check(len(rows) * self.shape[0], limits.CELLS, "The encoded table", "cells", advice)
        x = torch.zeros(len(rows), *self.shape, dtype=dtype)
        for column, out in zip(self.columns, x.split([c.width for c in self.columns], dim=1)):
            column.write(cells, rows, out)
        return x


class ArrayInputs(Settings):
    """Values as they are; or, with `pixel_max`, pixels from [0, pixel_max] scaled to `span`.

    With `means` and `scales`, each of the `channels` is standardised. A missing value becomes 0.
    `levels` are black and white in image files of more than 8 bits.
    """

    kind: Literal["array"] = "array"
    shape: list[int]
    pixel_max: int | None = Field(default=None, gt=0)
    pixel_range: list[float] | None = Field(default=None, min_length=2, max_length=2)
    levels: Levels | None = None
    form: DataForm | None = None
    means: list[float] | None = None
    scales: list[Annotated[float, Field(gt=0)]] | None = None

    @property
    def channels(self) -> list[str]:
        """The names of a row's first entries, where its form says that they are measurements."""
        return self.form.names("channels") if self.form else []

    @property
    def span(self) -> list[float]:
        return self.pixel_range or _USUAL_RANGE

    @model_serializer(mode="wrap")
    def _without_unused_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """The JSON is in a run's fingerprint, and older runs have no such keys."""
        return {k: v for k, v in dump(self).items() if k not in _LATER_KEYS or v is not None}

    def encode(self, array: Array, rows: Ints, dtype: torch.dtype) -> Tensor:
        x = torch.empty(len(rows), *self.shape, dtype=dtype)
        step = max(1, _BLOCK // int(np.prod(self.shape)))
        for start in range(0, len(rows), step):
            block = torch.from_numpy(array[rows[start : start + step]].astype(np.float64))
            if self.means and self.scales:
                measured = block[:, : len(self.means)].movedim(1, -1)
                measured.sub_(block.new_tensor(self.means)).div_(block.new_tensor(self.scales))
            if self.channels:
                block.masked_fill_(block.isnan(), 0)
            if self.pixel_max:
                low, high = self.span
                block.div_(self.pixel_max / (high - low)).add_(low)
            elif (largest := float(block.abs().max())) > torch.finfo(dtype).max:
                raise InputError(f"x holds {largest:g}, too large for {dtype}. Scale it down.")
            x[start : start + step] = block
        return x


_Inputs = TypeVar("_Inputs", bound=ArrayInputs | None)


def ranged(array: _Inputs, settings: DataSettings) -> _Inputs:
    """`array` with the range that `data.pixels` asks for. None stands for a table."""
    if settings.pixels and not (isinstance(array, ArrayInputs) and array.pixel_max):
        raise InputError(
            "data.pixels scales images and arrays of uint8, and this data has neither. Remove it."
        )
    if array is None or settings.pixels in (None, _USUAL_RANGE):
        return array
    return array.model_copy(update={"pixel_range": settings.pixels})


class Target(Settings):
    """`classes` in index order; or, without them, a number as (value - mean) / scale.

    `weights` scale each class's loss.
    """

    name: str
    classes: list[str] | None = None
    weights: list[float] | None = None
    mean: float = 0.0
    scale: float = Field(default=1.0, gt=0)

    def encode(self, cells: Cells, rows: Ints, dtype: torch.dtype) -> Tensor:
        if self.classes is not None:
            found = _positions(cells, self.name, rows, self.classes, label_key(self.classes))
            return torch.from_numpy(np.maximum(found, UNKNOWN))
        otherwise = ', or set data.task = "classification"'
        numbers = cells.as_values(self.name, rows, _CELLS["number"], otherwise)
        return _standardised(cells, self.name, rows, numbers, self.mean, self.scale, dtype)


class Encoding(Settings):
    """All that is needed to encode a row, and to read a model's output for it."""

    format: Literal[1] = 1
    features: TableInputs | ArrayInputs = Field(discriminator="kind")
    target: Target

    @property
    def task(self) -> Task:
        classes, weights = self.target.classes, self.target.weights
        count = None if classes is None else len(classes)
        form = self.features.form if isinstance(self.features, ArrayInputs) else None
        columns = self.features.described if isinstance(self.features, TableInputs) else ()
        shape = tuple(self.features.shape)
        return Task(shape, count, tuple(weights) if weights else None, form, columns)

    @property
    def classes(self) -> list[str] | None:
        return self.target.classes

    @property
    def target_mean(self) -> float:
        return self.target.mean

    @property
    def target_scale(self) -> float:
        return self.target.scale

    def widened(self, values: OwnValues) -> Self:
        """With these values after each column's shared ones, and any further columns at the end."""
        if not values or not isinstance(self.features, TableInputs):
            return self
        columns = {column.name: column for column in self.features.columns}
        for name in sorted(values, key=heading):
            own = columns.get(name) or Category(
                name=name, values=[], indicator=False, optional=True
            )
            assert isinstance(own, Category)
            columns[name] = own.model_copy(update={"values": [*own.values, *values[name]]})
        features = self.features.model_copy(update={"columns": list(columns.values())})
        return self.model_copy(update={"features": features})

    def places_in(self, wider: Self) -> list[int] | slice:
        """Where its inputs are among those of a `widened` one."""
        if self.features.shape == wider.features.shape:
            return slice(None)
        return [
            place
            for ours, theirs in zip(self.task.columns, wider.task.columns)
            for place in (
                *range(theirs.start, theirs.start + max(ours.values, 1)),
                *[theirs.start + max(theirs.values, 1)] * ours.gaps,
            )
        ]

    def inputs(self, source: object, dtype: torch.dtype = torch.float32) -> Tensor:
        """One encoded row for each row of a file, frame or array, in the data's own raw scale."""
        from unalike.data.new_rows import read_new_rows  # It imports this module.

        return read_new_rows(source, self, DataSettings(), dtype).x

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


def _positions(
    cells: Cells, column: str, rows: Ints, values: list[str], key: Callable[[str], str]
) -> Ints:
    """Each row's index in `values`, or else UNKNOWN or ABSENT."""
    words, codes = cells.distinct(column)
    known = {key(value): index for index, value in enumerate(values)}
    lookup = np.array([known.get(key(word), UNKNOWN) for word in words], dtype=np.int64)
    filled = cells.kinds[cells.index(column), rows] >= (NA if "NA" in values else WORD)
    return np.where(filled, lookup[codes[rows]], ABSENT)


def _standardised(
    cells: Cells,
    column: str,
    rows: Ints,
    numbers: Floats,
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
