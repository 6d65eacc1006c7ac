"""A row is a window of a long table, as (channels, steps)."""

from collections.abc import Sequence

import polars as pl
from pydantic import JsonValue

from unalike.core.errors import InputError, quoted
from unalike.core.forms.form import DataForm
from unalike.core.messages import Tensors
from unalike.data.config.settings import DataSettings
from unalike.data.forms.windows import channels, long_table, new_table
from unalike.data.io.arrays import Array
from unalike.data.sources import Source, read_plain


def read(
    given: object, settings: DataSettings, seed: int, notices: list[str], site: str | None
) -> Source:
    source, named = read_plain(given, settings, notices, site), _named(settings)
    channels.check_source(source, channels.in_order(named), settings)
    for name in named:
        source.table.require(name, "data.windows.channels")
    marking = long_table.marking_columns(long_table.facts(settings))
    others = source.table.without([*source.roles.values(), *marking]).columns
    if not (named or others):
        raise InputError(f"{source.table.name} has no column of inputs. Add one of numbers.")
    form = _form(named or others, settings)
    values = _values(form, notices)
    return long_table.cut(source, form, values, settings, seed, notices, site)


def declared(settings: DataSettings) -> DataForm:
    if not (named := _named(settings)):
        raise InputError(
            "Under data.schema the columns are public. Give the range of each of "
            "data.windows.channels in data.schema.columns."
        )
    return _form(named, settings)


def new_rows(
    given: object, form: DataForm, settings: DataSettings, context: Tensors, notices: list[str]
) -> tuple[Array, list[pl.Series]]:
    return new_table.read(given, form, _values(form, notices), settings, notices)


def _named(settings: DataSettings) -> list[str]:
    assert settings.windows is not None
    return settings.windows.channels or list(settings.schema.columns if settings.schema else ())


def _form(columns: Sequence[str], settings: DataSettings) -> DataForm:
    assert settings.windows is not None
    names = channels.in_order(columns)
    for name in (name for name, before in zip(names[1:], names) if name == before):
        raise InputError(
            f"Two channels of data.windows are called {quoted(name)}. Rename or drop one."
        )
    channels.check_schema(settings, (len(names), settings.windows.length))
    facts: dict[str, JsonValue] = {"channels": [*names], **long_table.facts(settings)}
    return DataForm(kind="windows", facts=facts, linked=long_table.overlap(settings))


def _values(form: DataForm, notices: list[str]) -> long_table.Values:
    names = long_table.channels_of(form)
    return lambda cells, rows: channels.plain_values(cells, names, rows, notices)
