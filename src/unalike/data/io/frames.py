"""pandas and polars frames as tables."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from unalike.core.errors import InputError, listed
from unalike.data.table.table import Origin, Table, certain


def is_frame(given: object) -> bool:
    """Whether this is a polars or pandas frame, found without importing pandas."""
    polars = isinstance(given, pl.DataFrame | pl.LazyFrame)
    return polars or (hasattr(given, "iloc") and hasattr(given, "columns"))


def from_frame(frame: Any, source: str, first: int = 0) -> Table:
    """A frame's cells as the text that a CSV file of it would hold. Rows count from `first`."""
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    origin = Origin(source, np.arange(len(frame)) + first)
    if not isinstance(frame, pl.DataFrame):
        columns = (_from_pandas(frame.iloc[:, index]) for index in range(frame.shape[1]))
        table = Table.of(origin, list(map(str, frame.columns)), ([c] for c in columns))
        if frame.index.name is None or str(frame.index.name) in table.parts:
            return table
        index = _from_pandas(frame.index.to_series())
        return replace(table, unnamed=table.unnamed | {str(frame.index.name): [index]})
    odd = [c.name for c in frame if c.dtype.is_nested() or c.dtype in (pl.Object, pl.Binary)]
    if len(odd) == frame.width:
        raise InputError(f"{source} has no column of numbers, text or dates. Give it some.")
    frame = frame.drop(odd).with_columns(pl.col(pl.Duration).dt.total_microseconds() / 1e6)
    table = Table.of(origin, frame.columns, ([column] for column in frame))
    if odd:
        return table.noting(
            f"Not read from {source}, as they hold lists or objects: {listed(odd)}."
        )
    return table


def from_values(values: list[Any]) -> pl.Series:
    """Python values of any types as one column."""
    text = pl.Series([None if value is None else str(value) for value in values], dtype=pl.String)
    typed = pl.Series([not isinstance(value, str) for value in values], dtype=pl.Boolean)
    return certain(text).zip_with(typed, text)


def _from_pandas(column: Any) -> pl.Series:
    # polars' own conversion needs pyarrow.
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iuf":
        return pl.Series(column.to_numpy())
    if column.dtype.kind == "m":
        return pl.Series(column.dt.total_seconds().to_numpy())
    cells = zip(column.tolist(), column.isna().tolist())
    return from_values([None if absent else cell for cell, absent in cells])
