"""A client's training rows against an encoding, which it may have had no say in."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed, quoted
from unalike.data.checks import units
from unalike.data.checks.codings import other_values
from unalike.data.config.settings import DataSettings
from unalike.data.encoding.encoding import (
    FEWEST_ROWS_TO_JUDGE,
    UNKNOWN,
    ArrayInputs,
    Category,
    Number,
    TableInputs,
    outside_range,
)
from unalike.data.encoding.tensors import (
    read_positions,
)
from unalike.data.io.arrays import Array
from unalike.data.table.cells import Cells
from unalike.data.table.names import TRUTH, canonical
from unalike.data.table.parsing import Floats
from unalike.data.table.table import Ints

_UNSCALED = 10
"""The size that values should mostly be within, where nothing scales them."""


def refuse_misfits(
    cells: Cells, features: TableInputs, clients: Mapping[str, Ints], settings: DataSettings
) -> None:
    """`clients` has each one's training rows."""
    names, train = list(clients), np.concatenate(list(clients.values()))
    edges = np.cumsum([0, *map(len, clients.values())])

    def counted(marks: NDArray[np.bool_]) -> Ints:
        return np.diff(np.flatnonzero(marks).searchsorted(edges))

    for column in (column for column in features.columns if settings.doubts(column.name)):
        if isinstance(column, Category):
            if len(column.values) != 2:
                continue
            found = read_positions(column, cells, train)
            unknown, known = counted(found == UNKNOWN), counted(found >= 0)
            for client in np.flatnonzero((unknown >= FEWEST_ROWS_TO_JUDGE) & (3 * unknown > known)):
                _refuse_other_pair(cells, column, names[client], clients[names[client]])
        elif column.kind != "date":
            values = cells.values[cells.index(column.name)].take(train)
            filled = ~np.isnan(values)
            far = outside_range(values, column.mean, column.scale)
            counts, outside = counted(filled), counted(far)
            # Under 1 and 2 for 0 and 1, most rows may look right.
            most = outside > (0 if column.kind == "yes-no" else counts / 2)
            for client in np.flatnonzero((counts >= FEWEST_ROWS_TO_JUDGE) & most):
                own = values[edges[client] : edges[client + 1]]
                _refuse_far(own[~np.isnan(own)], column, names[client], settings)


def refuse_unscaled(
    x: Array, features: ArrayInputs, clients: Mapping[str, Ints], settings: DataSettings
) -> None:
    """Channels under a schema, where nothing is measured."""
    for at, name in enumerate(features.channels):
        for client, rows in clients.items() if not settings.confirms(name) else ():
            values = x[rows, at][~np.isnan(x[rows, at])]
            if features.means and features.scales:
                outside = outside_range(values, features.means[at], features.scales[at])
                if 2 * outside.sum() > len(values):
                    raise _outside(name, client)
            elif 2 * np.sum(np.abs(values) > _UNSCALED) > len(values):
                lines = ", ".join(f"{quoted(own)} = [LOW, HIGH]" for own in features.channels[:30])
                raise InputError(
                    f"At {quoted(client)}, {quoted(name)} is too large to train on as it is, and "
                    "data.schema has no range to scale it by. Give each channel's, from public "
                    f"figures: data.schema.columns = {{ {lines} }}."
                )


def _refuse_other_pair(cells: Cells, column: Category, client: str, rows: Ints) -> None:
    tally = cells.tally(column.name, rows)
    own = {canonical(word) for word, count in tally.items() if count >= FEWEST_ROWS_TO_JUDGE / 2}
    shared = own & set(map(canonical, column.values))
    # Kinds of things may differ between clients. Letters, and words that start alike, do not.
    initials = {word[0] for word in own} & {canonical(word)[0] for word in column.values}
    coded = all(len(word) == 1 or canonical(word) in TRUTH for word in column.values)
    if len(own) == 2 and (((initials or coded) and not shared) or max(map(len, own)) == 1):
        where = f"{listed(column.values)} in this run, and another pair at {quoted(client)}"
        raise other_values(column.name, where)


def _refuse_far(values: Floats, column: Number, client: str, settings: DataSettings) -> None:
    distinct = np.unique(values)
    if column.kind == "yes-no":
        if set(distinct.tolist()) in ({1, 2}, {-1, 1}):
            pair = " and ".join(f"{value:g}" for value in distinct)
            raise other_values(column.name, f"{pair} at {quoted(client)}, and 0 and 1 elsewhere")
    elif settings.schema:
        raise _outside(column.name, client)
    elif len(distinct) >= units.FEWEST_VALUES and (
        shift := units.shift_from(values, column.mean, column.scale)
    ):
        raise units.other_units(client, {column.name: shift})


def _outside(column: str, client: str) -> InputError:
    return InputError(
        f"At {quoted(client)}, most of {quoted(column)} lies outside its range in data.schema, as "
        "if in other units. Convert the file, or mend the range. If both are right, set "
        f"data.confirm = [{quoted(column)}]."
    )
