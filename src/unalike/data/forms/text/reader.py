"""A table with a column of text, as the tokens of a pretrained encoder."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from unalike.core.errors import InputError, listed, printable, quoted
from unalike.core.forms.form import DataForm
from unalike.core.forms.pretrained import Pretrained, find
from unalike.core.forms.registry import TextKeys
from unalike.core.messages import Tensors
from unalike.data.config.settings import FEATURE_SHIFTS, DataSettings
from unalike.data.forms.text.tokens import tokenised
from unalike.data.io.arrays import Array
from unalike.data.io.charsets import as_utf8
from unalike.data.io.content import read_content
from unalike.data.io.formats import read_table
from unalike.data.io.frames import from_frame, is_frame
from unalike.data.sources import Source, read_plain
from unalike.data.table.names import heading
from unalike.data.table.table import Origin, Table

_TABBED = re.compile(r".*\.(txt|tsv|tab)(\.gz)?", re.IGNORECASE)


def read(
    given: object, settings: DataSettings, seed: int, notices: list[str], site: str | None
) -> Source:
    keys = _keys(settings)
    if settings.partition and settings.partition.planted in FEATURE_SHIFTS:
        raise InputError("data.partition shifts the inputs, and tokens have no size. Remove it.")
    source = read_plain(given, settings, notices, site)
    if source.x is not None:
        raise InputError(
            f"{source.table.name} holds arrays or images, and data.text needs a column of text. "
            "Give a table, or remove data.text."
        )
    table, roles = source.table, source.roles
    column = table.require(keys.column, "data.text.column")
    if column == roles["target"]:
        raise InputError(f"{quoted(column)} is in data.target and data.text.column. Choose one.")
    for origin in table.origins:
        if column not in origin.columns:
            raise InputError(
                f"{origin.name} has no column {quoted(column)} (data.text.column). Add it."
            )
    if others := table.without([column, *roles.values()]).columns:
        notices.append(f"Not used, as the model reads only {quoted(column)}: {listed(others)}.")
    encoder = find(keys.encoder, fetch=site is None)
    if site is not None:
        notices.append(f"Texts are read by this machine's copy of {quoted(keys.encoder, 300)}.")
    x = _rows(table, column, encoder, keys.tokens, notices)
    unused = [name for name in table.columns if name not in roles.values()]
    return replace(source, table=table.without(unused), x=x, form=_form(encoder))


def declared(settings: DataSettings) -> DataForm:
    keys = _keys(settings)
    if settings.schema and settings.schema.shape != [keys.tokens]:
        raise InputError(
            f"A row has {keys.tokens} tokens. Set data.schema.shape = [{keys.tokens}]."
        )
    return _form(find(keys.encoder))


def new_rows(
    given: object, form: DataForm, settings: DataSettings, context: Tensors, notices: list[str]
) -> tuple[Array, list[pl.Series]]:
    keys = _keys(settings)
    if isinstance(given, list | tuple) and all(isinstance(text, str) for text in given):
        given = pl.Series(keys.column, given, pl.String).to_frame()
    if isinstance(given, Path):
        table = _lines(given, settings) or read_table(given, settings, [keys.column])
    elif is_frame(given):
        table = from_frame(given, "the frame")
    else:
        raise InputError("This model was trained on text. Give a file, a frame or a list of texts.")
    column = table.require(keys.column, "the model was trained with it")
    notices += table.notices
    x = _rows(table, column, find(keys.encoder), keys.tokens, notices)
    roles = [name for role, name in settings.roles.items() if role in ("target", "client", "split")]
    kept = [*table.unnamed, *table.without([column, *roles]).columns]
    return x, [table.written(name) for name in kept]


def _keys(settings: DataSettings) -> TextKeys:
    assert settings.text is not None
    return settings.text


def _form(encoder: Pretrained) -> DataForm:
    return DataForm(kind="text", facts={"digest": encoder.digest})


def _rows(table: Table, column: str, encoder: Pretrained, tokens: int, notices: list[str]) -> Array:
    texts = table.written(column)
    # Between tabs, quotes are mostly part of the text. Two stray ones would swallow whole rows.
    for row in (texts.str.contains("\t") & texts.str.contains("\n")).arg_true():
        if _TABBED.fullmatch(table.origins[int(table.origin_of(np.array(row)))].name):
            raise InputError(
                f"{table.place(row)}: a quote opens here, and takes in the rows below. Remove it; "
                "or, if the text does span lines, save the table as CSV."
            )
    return tokenised(texts.to_list(), encoder, tokens, table.place, notices)


def _lines(path: Path, settings: DataSettings) -> Table | None:
    """A .txt file with no tab and no header has a text on each line, commas and all."""
    if not path.name.lower().removesuffix(".gz").endswith(".txt"):
        return None
    name, column = printable(path.name), _keys(settings).column
    content, notices = as_utf8(read_content(path), name, settings.charset)
    # As bytes, since text would also be cut at U+0085 and its like.
    lines = [line.decode() for line in content.rstrip().splitlines()]
    first = [heading(cell.strip(' "')) for cell in re.split("[,;|]", "".join(lines[:1]))]
    start = int(heading(column) in first)
    if b"\t" in content or (start and len(first) > 1):
        return None
    origin = Origin(name, np.arange(start, len(lines)) + 1, "line")
    table = Table.of(origin, [column], [[pl.Series(lines[start:], dtype=pl.String)]])
    return table.noting(*notices, f"Each line of {name} is read as one text.")
