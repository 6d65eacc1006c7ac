"""A table of rows to predict."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl

from unalike.core.errors import InputError, printable
from unalike.core.forms.form import DataForm
from unalike.data.config.settings import DataSettings
from unalike.data.forms.windows import long_table
from unalike.data.forms.windows.channels import find
from unalike.data.forms.windows.long_table import Values
from unalike.data.io.arrays import Array, is_array_file, load_arrays
from unalike.data.io.formats import read_table
from unalike.data.io.frames import from_frame, is_frame
from unalike.data.sources import table_of
from unalike.data.table.cells import Cells
from unalike.data.table.table import Table


def read(
    given: object, form: DataForm, values: Values, settings: DataSettings, notices: list[str]
) -> tuple[Array, list[pl.Series]]:
    """As `Reader.new_rows`, for a form with channels, whether or not it has windows."""
    channels = long_table.channels_of(form)
    time = long_table.marking_columns(form.facts)[:1] if "length" in form.facts else []
    table = _table(given, settings, time)
    if not len(table):
        raise InputError(f"{table.name} has no rows. Add some.")
    inputs = find(table, channels)
    # The target showed the file's form in training, and does so here.
    witnesses = find(table, [settings.target or ""])
    cells = Cells(table, [*inputs, *find(table, time)], settings, witnesses=witnesses)
    notices += [*table.notices, *cells.notices]
    roles = [name for key, name in settings.roles.items() if key in ("target", "client", "split")]
    others = table.without([*inputs, *roles])
    kept = [others.written(name) for name in [*others.unnamed, *others.parts]]
    if not time:
        return values(cells, np.arange(len(table))), kept
    x, sizes = long_table.new_windows(cells, form, values, settings.client, notices)
    return x, [*kept, sizes]


def _table(given: object, settings: DataSettings, wanted: Sequence[str]) -> Table:
    if isinstance(given, Path) and is_array_file(given):
        return table_of(load_arrays(given), printable(given.name))
    if isinstance(given, Path):
        return read_table(given, settings, wanted)
    if is_frame(given):
        return from_frame(given, "the frame")
    raise InputError("This model was trained on a table. Give a file of one, or a data frame.")
