"""A column that is one number throughout a client, as where an export writes 0 for "not taken"."""

from collections.abc import Iterator, Mapping

import numpy as np

from unalike.core.errors import quoted
from unalike.data.cells import Cells
from unalike.data.config.settings import DataSettings
from unalike.data.encoding.encoding import FEWEST_ROWS_TO_JUDGE, Number, TableInputs
from unalike.data.mapping.proposals import recode_line
from unalike.data.table.names import heading
from unalike.data.table.parsing import Floats
from unalike.data.table.table import Ints

_PLACEHOLDERS = (0, -1, -9, -99, -999, -9999, 99, 999, 9999)
_MOST_NAMED = 3


def find_constant(values: Floats, edges: Ints) -> Floats:
    """For each span between `edges`, the one number that it has throughout, or else NaN."""
    counts = np.diff(np.flatnonzero(~np.isnan(values)).searchsorted(edges))
    ended = np.append(values, np.nan)
    low, high = (own.reduceat(ended, edges[:-1]) for own in (np.fmin, np.fmax))
    return np.where((counts >= FEWEST_ROWS_TO_JUDGE) & (low == high), low, np.nan)


def describe_constant(column: str, client: str, value: float) -> str:
    """Only a usual mark for a gap is quoted, since a notice is stored."""
    rows = f"in every training row of {quoted(client)} that has a value"
    if value not in _PLACEHOLDERS:
        return f"{quoted(column)} is the same {rows}. Check that it was exported right."
    line = recode_line(client, column, {f"{value + 0:.0f}": ""})
    return f"{quoted(column)} is {value + 0:.0f} {rows}. If that means it is missing, set {line}."


def name_suspicious(
    cells: Cells, features: TableInputs, clients: Mapping[str, Ints], settings: DataSettings
) -> Iterator[str]:
    """Measurements that never vary at a few clients. `clients` has each one's training rows.

    A column that is constant at most clients is a trait of each. One site by itself can only tell
    a usual mark for a gap, far from the agreed mean.
    """
    names, train = list(clients), np.concatenate(list(clients.values()))
    edges = np.cumsum([0, *map(len, clients.values())])
    judged = int(np.sum(np.diff(edges) >= FEWEST_ROWS_TO_JUDGE))
    # `inspect` confirms all columns with a star, and is where one looks for this.
    confirmed, checked = (
        set(map(heading, settings.confirm)),
        settings.guarded and not settings.partition,
    )
    for column in (
        own for own in features.columns if checked and heading(own.name) not in confirmed
    ):
        if not isinstance(column, Number) or column.kind != "number":
            continue
        values = cells.values[cells.index(column.name)].take(train)
        found = find_constant(values, edges)
        odd = np.flatnonzero(~np.isnan(found))
        if not len(odd) or 2 * len(odd) > max(judged, 2):
            continue
        measured = len(np.unique(values[~np.isnan(values)])) >= FEWEST_ROWS_TO_JUDGE
        for client in odd[:_MOST_NAMED]:
            value = found[client]
            marks = value in _PLACEHOLDERS and abs(value - column.mean) > column.scale
            # A count or an amount that is mostly 0 may well be so throughout a small client.
            rest = np.delete(values, slice(*edges[client : client + 2]))
            rare = measured and 4 * np.sum(rest == value) < np.sum(~np.isnan(rest))
            if marks if len(names) == 1 else rare:
                yield describe_constant(column.name, names[client], value)
