"""Columns of measurements, as the channels of a row."""

from collections.abc import Iterable, Sequence

import numpy as np

from unalike.core.errors import InputError, listed, quoted
from unalike.data.config.settings import DataSettings
from unalike.data.forms.windows.cutting import Marks
from unalike.data.sources import Source
from unalike.data.table.cells import Cells
from unalike.data.table.names import heading, natural
from unalike.data.table.parsing import NUMBER, PADDED, YES_NO, Floats
from unalike.data.table.table import Ints, Table


def in_order(names: Iterable[str]) -> list[str]:
    """In one spelling and order, whatever those of a client's file."""
    return sorted(map(heading, names), key=natural)


def find(table: Table, channels: Sequence[str]) -> list[str]:
    """The table's own names for those of the channels that it has."""
    return [own for name in channels if (own := table.headings.find(name))]


def check_source(source: Source, channels: Sequence[str], settings: DataSettings) -> None:
    key = f"data.{settings.form}"
    if source.x is not None:
        remedy = (
            "Give a column for each value"
            if settings.modalities
            else 'Remove it: "cnn-1d", "gru" and "transformer" take (rows, channels, steps)'
        )
        raise InputError(f"{key} is for a table, and {source.table.name} holds arrays. {remedy}.")
    if settings.categories:
        raise InputError(
            f"The inputs of {key} are numbers. Remove data.categories, and encode them."
        )
    taken = {heading(name): role for role, name in source.roles.items()}
    taken |= dict.fromkeys(map(heading, settings.ignore), "ignore")
    for name in (name for name in channels if name in taken):
        raise InputError(f"{quoted(name)} is in {key} and data.{taken[name]}. Choose one.")


def check_schema(settings: DataSettings, shape: Sequence[int]) -> None:
    schema = settings.schema
    if schema and (schema.shape not in (None, list(shape)) or schema.pixel_max):
        raise InputError(
            f"Under data.{settings.form}, data.schema takes no pixels. Give each channel's "
            f"range in data.schema.columns, and set any data.schema.shape to {list(shape)}."
        )


def values_of(cells: Cells, channels: Sequence[str], rows: Ints) -> Floats:
    """As (rows, channels), with NaN for a missing value or column."""
    otherwise = ", or the column in data.ignore"
    kinds = (NUMBER, PADDED, YES_NO)
    return np.stack([cells.as_values(name, rows, kinds, otherwise) for name in channels], axis=1)


def report_blanks(
    table: Table, channels: Sequence[str], blank: Marks, rows: Ints, notices: list[str]
) -> None:
    """`blank` is (rows, channels)."""
    if blank.any():
        names = [channels[place] for place in np.flatnonzero(blank.any(0)).tolist()]
        notices.append(
            f"Read missing values of {listed(names)} as the channel's mean, or under data.schema "
            f"as the middle of its range: {blank.sum():,}, the first at "
            f"{table.place(int(rows[blank.any(1)].min()))}."
        )


def plain_values(cells: Cells, channels: Sequence[str], rows: Ints, notices: list[str]) -> Floats:
    """Where every file must have every channel."""
    table = cells.table
    for name in channels:
        own = table.require(name, "a channel of data.windows")
        for origin in (origin for origin in table.origins if own not in origin.columns):
            raise InputError(
                f"{origin.name} has no column {quoted(own)}. Add it, list it in data.ignore, or "
                "say in data.modalities which columns a client may lack."
            )
    values = values_of(cells, channels, rows)
    report_blanks(table, channels, np.isnan(values), rows, notices)
    return values
