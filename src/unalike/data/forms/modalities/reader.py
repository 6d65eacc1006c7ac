"""A row has each modality's channels in turn, and then a mark for each: 1 where it is held."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl
from pydantic import JsonValue

from unalike.core.errors import InputError, listed, quoted
from unalike.core.forms.form import DataForm
from unalike.core.messages import Tensors
from unalike.data.config.settings import DataSettings
from unalike.data.forms.windows import channels, long_table, new_table
from unalike.data.io.arrays import Array
from unalike.data.sources import Source, read_plain
from unalike.data.table.cells import Cells
from unalike.data.table.names import natural
from unalike.data.table.parsing import Floats
from unalike.data.table.table import Headings, Ints, Table


def read(
    given: object, settings: DataSettings, seed: int, notices: list[str], site: str | None
) -> Source:
    form, source = declared(settings), read_plain(given, settings, notices, site)
    table, names = source.table, long_table.channels_of(form)
    channels.check_source(source, names, settings)
    for name in names if site is None else ():
        table.require(name, "data.modalities")
    marking = long_table.marking_columns(form.facts) if settings.windows else []
    if unused := table.without([*names, *source.roles.values(), *marking]).columns:
        notices.append(f"Not used, as they are in no modality: {listed(unused)}.")
    values = partial(_values, form, notices)
    if settings.windows:
        return long_table.cut(source, form, values, settings, seed, notices, site)
    witnesses = [source.roles["target"]]
    cells = Cells(table, channels.find(table, names), settings, witnesses=witnesses)
    notices += cells.notices
    x = values(cells, np.arange(len(table)))
    return replace(source, table=table.without([*names, *unused]), x=x, form=form)


def declared(settings: DataSettings) -> DataForm:
    assert settings.modalities is not None
    given, windows = settings.modalities.channels, settings.windows
    if windows and windows.channels:
        raise InputError("data.modalities names the channels. Remove data.windows.channels.")
    # By name: stored settings need not keep the order of a table's keys.
    modalities = sorted(given, key=natural)
    names = [name for modality in modalities for name in channels.in_order(given[modality])]
    width = len(names) + len(modalities)
    channels.check_schema(settings, (width, windows.length) if windows else (width,))
    facts: dict[str, JsonValue] = {
        "channels": [*names],
        "modalities": [*modalities],
        "sizes": [len(given[modality]) for modality in modalities],
    }
    facts |= long_table.facts(settings) if windows else {}
    return DataForm(kind="modalities", facts=facts, linked=long_table.overlap(settings))


def new_rows(
    given: object, form: DataForm, settings: DataSettings, context: Tensors, notices: list[str]
) -> tuple[Array, list[pl.Series]]:
    return new_table.read(given, form, partial(_values, form, notices), settings, notices)


def _values(form: DataForm, notices: list[str], cells: Cells, rows: Ints) -> Floats:
    table, names = cells.table, long_table.channels_of(form)
    modalities, sizes = form.facts["modalities"], np.array(form.facts["sizes"])
    assert isinstance(modalities, list)
    starts = np.cumsum(sizes) - sizes
    _check_columns(table, {str(m): names[a : a + n] for m, a, n in zip(modalities, starts, sizes)})
    values = channels.values_of(cells, names, rows)
    held = np.logical_or.reduceat(~np.isnan(values), starts, axis=1)
    expected = held.repeat(sizes, axis=1) | ~held.any(1, keepdims=True)
    channels.report_blanks(table, names, np.isnan(values) & expected, rows, notices)
    return np.hstack([values, held])


def _check_columns(table: Table, modalities: dict[str, list[str]]) -> None:
    """Part of a modality is more likely a misspelling than a sensor that lacks an axis."""
    for origin in table.origins:
        find = Headings(origin.columns).find
        for modality, names in modalities.items():
            if any(map(find, names)) and (lacking := [name for name in names if not find(name)]):
                raise InputError(
                    f"{origin.name} has some columns of {quoted(modality)}, and no "
                    f"{quoted(lacking[0])}. Give all of them, or none."
                )
        if not any(find(name) for names in modalities.values() for name in names):
            raise InputError(
                f"{origin.name} has no column of any modality. Give those of one of "
                f"{listed(modalities)}, as data.modalities names them."
            )
