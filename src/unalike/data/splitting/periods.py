"""The period in which each row arrives, and splits drawn within each period."""

from dataclasses import replace

import numpy as np

from unalike.core.errors import InputError, quoted
from unalike.data.config.settings import DataSettings
from unalike.data.sources import Source
from unalike.data.splitting.row_order import RowAssignment, RowOrder, SplitKeys, lay_out
from unalike.data.table.cells import Cells
from unalike.data.table.parsing import DATE, NUMBER, PADDED, WORD
from unalike.data.table.table import Ints


def in_periods(
    source: Source,
    cells: Cells,
    traits: SplitKeys,
    layout: RowOrder,
    settings: DataSettings,
    seed: int,
) -> tuple[RowOrder, Ints]:
    """A layout with each client's split in the order of the periods, and the period of each row.

    Splits that the user gave stay, and so do those by group, as a group may span periods.
    """
    clients, order = len(layout.names), layout.order
    sizes = np.diff(layout.bounds).ravel()
    splits, owner = np.divmod(np.repeat(np.arange(3 * clients), sizes), clients)
    # In the source's order, so that what is drawn here does not follow from the first draw.
    back = np.argsort(order)
    rows, splits, owner = order[back], splits[back], owner[back]
    periods = _read(source, cells, rows, settings)
    filed = settings.partition is not None and settings.partition.path is not None
    given = filed or source.splits is not None or "split" in source.roles
    if not given and traits.groups is None:
        for period in np.unique(periods).tolist():
            own = periods == period
            names = [f"{name}, period {period}" for name in layout.names]
            drawn = lay_out(RowAssignment(names, rows[own], owner[own]), traits, settings, seed, [])
            totals = drawn.bounds[:, -1] - drawn.bounds[:, 0]
            splits[rows.searchsorted(drawn.order)] = np.repeat(np.arange(3), totals)
    times = [traits.times[rows]] if settings.guarded and traits.times is not None else []
    by_period = np.lexsort([*times, periods])
    holders = RowAssignment(layout.names, rows[by_period], owner[by_period], splits[by_period])
    layout = lay_out(holders, replace(traits, times=None), settings, seed, [])
    return layout, periods[rows.searchsorted(layout.order)]


def refuse_empty_periods(trained: Ints, source: Source, settings: DataSettings) -> None:
    """`trained` has the period of every client's training rows."""
    assert settings.periods is not None
    starts = settings.periods.starts
    if not (counts := np.bincount(trained, minlength=len(starts))).all():
        raise InputError(
            f"{source.table.name} has no training row in the period that starts at "
            f"{starts[int(counts.argmin())]}. Remove that from data.periods.starts."
        )


def _read(source: Source, cells: Cells, rows: Ints, settings: DataSettings) -> Ints:
    keys = settings.periods
    assert keys is not None
    if (column := source.roles.get("periods.column") or source.roles.get("time")) is None:
        raise InputError(
            f"The rows of data.{settings.form} have no column that places them in time. "
            "Remove data.periods."
        )
    kinds, values = cells.kinds[cells.index(column), rows], cells.values[cells.index(column), rows]
    if len(odd := rows[~np.isin(kinds, [DATE] if keys.dated else [NUMBER, PADDED])]):
        wanted = "a date such as 2024-01-31" if keys.dated else "a number"
        blank = cells.kinds[cells.index(column), odd[0]] < WORD
        remedy = "Fill it in, or remove the row" if blank else "Mend it, or those"
        raise InputError(
            f"{cells.describe(column, int(odd[0]))}, and data.periods.starts needs {wanted} "
            f"there. {remedy}."
        )
    periods = np.searchsorted(keys.edges, values, "right") - 1
    if len(early := rows[periods < 0]):
        raise InputError(
            f"{cells.describe(column, int(early[0]))}, which is before the first of "
            f"data.periods.starts, {quoted(keys.starts[0])}. Start earlier, or remove the row."
        )
    return periods
