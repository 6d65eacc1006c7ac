"""Columns of measurements as a row's channels: the reader of windows and of modalities.

With `data.modalities`, a row has each modality's channels in turn, and then a mark for each: 1
where it is held. With `data.windows`, a row is such channels over time, as (channels, steps).
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import polars as pl
from pydantic import JsonValue

from unalike.core.errors import InputError, listed, quoted
from unalike.core.forms.form import DataForm
from unalike.core.messages import Tensors
from unalike.data.config.settings import DataSettings
from unalike.data.forms.windows import cut_new_windows, cut_windows, describe_windows
from unalike.data.io.arrays import Array
from unalike.data.io.formats import open_table
from unalike.data.sources import Source, read_plain
from unalike.data.table.cells import Cells
from unalike.data.table.names import heading, natural
from unalike.data.table.parsing import NUMBER, PADDED, YES_NO, Floats
from unalike.data.table.table import Headings, Ints, Table


def read(
    given: object, settings: DataSettings, seed: int, notices: list[str], site: str | None
) -> Source:
    source, named = read_plain(given, settings, notices, site), _list_channels(settings)
    table, roles = _check_source(source, named, settings), source.roles
    # A site may lack whole modalities.
    for name in () if settings.modalities and site is not None else named:
        table.require(name, f"data.{settings.form}.channels")
    ordering = _make_form([], settings).order_columns
    others = table.without([*named, *roles.values(), *ordering]).columns
    if not (named or others):
        raise InputError(f"{table.name} has no column of inputs. Add one of numbers.")
    if settings.modalities and others:
        notices.append(f"Not used, as they are in no modality: {listed(others)}.")
    form = _check_form(_make_form(named or _sort(others), settings), settings)
    values = partial(_read_values, form, notices)
    if settings.windows:
        return cut_windows(source, form, values, settings, seed, notices, site)
    cells = Cells(table, table.find_all(named), settings, hints=[roles["target"]])
    notices += cells.notices
    return source.with_inputs(values(cells, np.arange(len(table))), form)


def declare(settings: DataSettings) -> DataForm:
    if not (named := _list_channels(settings)):
        raise InputError(
            "Under data.schema the columns are public. Give the range of each of "
            "data.windows.channels in data.schema.columns."
        )
    return _check_form(_make_form(named, settings), settings)


def read_new(
    given: object, form: DataForm, settings: DataSettings, context: Tensors, notices: list[str]
) -> tuple[Array, list[pl.Series]]:
    time, values = form.order_columns[:1], partial(_read_values, form, notices)
    if not len(table := open_table(given, settings, time, notices)):
        raise InputError(f"{table.name} has no rows. Add some.")
    inputs = table.find_all(form.names("channels"))
    # The target showed the file's decimal mark in training, and does so here.
    hints = table.find_all([settings.target or ""])
    cells = Cells(table, [*inputs, *table.find_all(time)], settings, hints=hints)
    notices += cells.notices
    kept = table.written_except([*inputs, *settings.label_columns])
    if not time:
        return values(cells, np.arange(len(table))), kept
    x, sizes = cut_new_windows(cells, form, values, settings.client, notices)
    return x, [*kept, sizes]


def _sort(columns: Iterable[str]) -> list[str]:
    """In one spelling and order, whatever those of a client's file."""
    return sorted(map(heading, columns), key=natural)


def _sort_modalities(settings: DataSettings) -> dict[str, list[str]]:
    """By name: stored settings need not keep the order of a table's keys."""
    given = settings.modalities.channels if settings.modalities else {}
    return {modality: _sort(given[modality]) for modality in sorted(given, key=natural)}


def _list_channels(settings: DataSettings) -> list[str]:
    """Those that the settings name. Without any, all other columns are channels."""
    named = settings.windows.channels if settings.windows else None
    if not (modalities := _sort_modalities(settings)):
        return _sort(named or (settings.schema.columns if settings.schema else ()))
    if named:
        raise InputError("data.modalities names the channels. Remove data.windows.channels.")
    return [name for names in modalities.values() for name in names]


def _make_form(channels: list[str], settings: DataSettings) -> DataForm:
    facts: dict[str, JsonValue] = {"channels": [*channels]}
    if modalities := _sort_modalities(settings):
        facts |= {"modalities": [*modalities], "sizes": [len(own) for own in modalities.values()]}
    facts |= describe_windows(settings) if (keys := settings.windows) else {}
    overlap = bool(keys and keys.stride and keys.stride < keys.length)
    return DataForm(kind=settings.form or "", facts=facts, linked=overlap)


def _check_form(form: DataForm, settings: DataSettings) -> DataForm:
    key, schema, shape = f"data.{form.kind}", settings.schema, form.channel_shape
    name, times = Counter(form.names("channels")).most_common(1)[0]
    if times > 1:
        raise InputError(f"Two channels of {key} are called {quoted(name)}. Rename or drop one.")
    if schema and (schema.shape not in (None, shape) or schema.pixel_max):
        raise InputError(
            f"Under {key}, data.schema takes no pixels. Give each channel's range in "
            f"data.schema.columns, and set any data.schema.shape to {shape}."
        )
    return form


def _check_source(source: Source, channels: Sequence[str], settings: DataSettings) -> Table:
    key = f"data.{settings.form}"
    instead = 'Remove it: "cnn-1d", "gru" and "transformer" take (rows, channels, steps)'
    source.require_table(key, "Give a column for each value" if settings.modalities else instead)
    if settings.categories:
        raise InputError(
            f"The inputs of {key} are numbers. Remove data.categories, and encode them."
        )
    taken = {heading(name): role for role, name in source.roles.items()}
    taken |= dict.fromkeys(map(heading, settings.ignore), "ignore")
    for name in (name for name in channels if name in taken):
        raise InputError(f"{quoted(name)} is in {key} and data.{taken[name]}. Choose one.")
    return source.table


def _read_values(form: DataForm, notices: list[str], cells: Cells, rows: Ints) -> Floats:
    """As (rows, channels and marks), with NaN for a missing value or column."""
    table, names = cells.table, form.names("channels")
    sizes = np.array(form.names("sizes"), np.int64)
    starts = np.cumsum(sizes) - sizes
    if modalities := form.names("modalities"):
        _check_columns(table, {m: names[a : a + n] for m, a, n in zip(modalities, starts, sizes)})
    else:
        remedy = "Add it, list it in data.ignore, or say in data.modalities that it may be absent."
        for name in names:
            table.require_everywhere(name, "a channel of data.windows", remedy)
    kinds, otherwise = (NUMBER, PADDED, YES_NO), ", or the column in data.ignore"
    values = np.stack([cells.as_values(name, rows, kinds, otherwise) for name in names], axis=1)
    blank = np.isnan(values)
    if modalities:
        held = np.logical_or.reduceat(~blank, starts, axis=1)
        blank &= held.repeat(sizes, axis=1) | ~held.any(1, keepdims=True)
        values = np.hstack([values, held])
    if blank.any():
        lacking = [name for name, own in zip(names, blank.T) if own.any()]
        notices.append(
            f"Read missing values of {listed(lacking)} as the channel's "
            f"mean, or under data.schema as the middle of its range: {blank.sum():,}, the first at "
            f"{table.place(int(rows[blank.any(1)].min()))}."
        )
    return values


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
