"""Users' own data, from files or from Python, gathered into one form."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from unalike.core.errors import InputError, listed, quoted
from unalike.data.arrays import Array, as_array, as_inputs
from unalike.data.delimited import read_table
from unalike.data.files import find_files, stem
from unalike.data.names import natural
from unalike.data.settings import DataSettings
from unalike.data.splits import split_named
from unalike.data.table import Ints, Table, from_frame, is_frame

_FORMS = "a data frame, an (x, y) pair, or a mapping from client names to those"


@dataclass(frozen=True)
class Source:
    """A table with the target. Where inputs are arrays, they are `x` and the table has only y.

    `clients` names the client of each of the table's sources, where a source is a client.
    `splits` is there where the user gave the splits apart.
    """

    table: Table
    target: str
    clients: list[str] | None = None
    x: Array | None = None
    splits: Ints | None = None


def from_files(source: str, settings: DataSettings, notices: list[str]) -> Source:
    files = find_files(source, notices)
    tables = [read_table(file) for file in files]
    if settings.client is not None or len(files) == 1:
        return _tables(tables, None, settings)
    names = [stem(file) for file in files]
    for index in range(1, len(names)):
        if names[index] == names[index - 1]:
            raise InputError(
                f"{quoted(files[index - 1], 300)} and {quoted(files[index], 300)} would both be "
                f"client {quoted(names[index])}. Rename or remove one."
            )
    return _tables(tables, names, settings)


def from_python(given: object, settings: DataSettings) -> Source:
    if is_frame(given):
        return _tables([from_frame(given, "the frame")], None, settings)
    if not isinstance(given, Mapping):
        refuse_column_keys(settings, "arrays")
        return _pair(given, "the data")
    held = {str(name): data for name, data in given.items()}
    if not held or len(held) < len(given) or "" in held:
        raise InputError("Give one client or more, each with a name of its own.")
    if len(held) > 1 and all(split_named(name) >= 0 for name in held):
        raise InputError(
            f"The data's keys are {listed(held)}, which are splits, not clients. "
            'Give {client: {"train": (x, y), "test": (x, y)}}.'
        )
    if settings.client is not None:
        raise InputError("The mapping's keys name the clients. Remove data.client.")
    names = sorted(held, key=natural)
    places = [f"client {quoted(name)}" for name in names]
    if all(map(is_frame, held.values())):
        tables = [from_frame(held[name], place) for name, place in zip(names, places)]
        return _tables(tables, names, settings)
    refuse_column_keys(settings, "arrays")
    parts = [_client_arrays(held[name], place) for name, place in zip(names, places)]
    if len({part.splits is None for part in parts}) > 1:
        raise InputError("Some clients come split and some do not. Give them all in one form.")
    return replace(_stacked(parts), clients=names)


def refuse_column_keys(settings: DataSettings, what: str) -> None:
    """Refuse the keys that name columns, for data that has none."""
    keys = [key for key in ("target", "client", "ignore", "categories") if getattr(settings, key)]
    if keys or isinstance(settings.split, str):
        key = keys[0] if keys else "split"
        raise InputError(f"data.{key} names a column, and there are none in {what}. Remove it.")


def _tables(tables: list[Table], clients: list[str] | None, settings: DataSettings) -> Source:
    if settings.target is None:
        raise InputError(
            f"Say which column of {tables[0].name} to predict, with --target or data.target. "
            f"It has {listed(tables[0].columns, 30)}."
        )
    split = settings.split if isinstance(settings.split, str) else None
    roles = [("target", settings.target), ("client", settings.client), ("split", split)]
    roles += [("ignore", name) for name in settings.ignore]
    taken: dict[str, str] = {}
    for key, name in [*roles, *(("categories", name) for name in settings.categories)]:
        if name is None:
            continue
        if key == "ignore" and taken.get(name) in ("client", "split"):
            continue
        if taken.setdefault(name, key) != key:
            raise InputError(f"{quoted(name)} is in data.{taken[name]} and data.{key}. Choose one.")
        if key != "ignore" or not any(name in table.columns for table in tables):
            for table in tables:
                table.require(name, f"data.{key}")
    used = [
        replace(t, text=pl.DataFrame([c for c in t.text if taken.get(c.name) != "ignore"]))
        for t in tables
    ]
    return Source(Table.joined(used), settings.target, clients)


def _client_arrays(given: object, place: str) -> Source:
    if not isinstance(given, Mapping):
        return _pair(given, place)
    by_split = {split_named(str(word)): word for word in given}
    if not given or -1 in by_split or len(by_split) < len(given):
        raise InputError(f"{place} has the keys {listed(given)}. Use train, validation and test.")
    parts = []
    for split, word in sorted(by_split.items()):
        part = _pair(given[word], f"{place}, {word}")
        parts.append(replace(part, splits=np.full(len(part.table), split)))
    whole = _stacked(parts)
    return replace(whole, table=Table.of(place, ["y"], [whole.table.text["y"]]))


def _pair(given: Any, place: str) -> Source:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise InputError(
            f"Cannot use {place}, a {type(given).__name__}. Give {_FORMS}, all in one form."
        )
    x, y = as_inputs(given[0], f"{place}: x"), as_array(given[1], f"{place}: y")
    if y.shape not in ((len(x),), (len(x), 1)):
        raise InputError(
            f"{place}: x has {len(x):,} rows, and y has shape {y.shape}. "
            "Give one label or number for each row."
        )
    y = y.reshape(-1)
    if y.dtype.kind in "iuf":
        y = as_inputs(y, f"{place}: y")[:, 0]
        if y.dtype.kind == "f":
            # 1.0 in an array is the label 1: nobody wrote the ".0".
            whole = (y == np.floor(y)).all() and np.abs(y).max(initial=0) < 2**53
            y = y.astype(np.int64 if whole else np.float64)
        column = pl.Series(y)
    else:
        column = pl.Series([None if v is None else str(v) for v in y.tolist()], dtype=pl.String)
    return Source(Table.of(place, ["y"], [column]), "y", x=x)


def is_pixels(x: Array) -> bool:
    return x.dtype == np.uint8 and x.ndim > 2


def _stacked(parts: list[Source]) -> Source:
    arrays = [(p.table.name, p.x) for p in parts if p.x is not None]
    (first_place, first), *rest = arrays = [(p, x) for p, x in arrays if len(x)] or arrays[:1]
    for place, x in rest:
        if x.shape[1:] != first.shape[1:] or is_pixels(x) != is_pixels(first):
            raise InputError(
                f"{place} has rows of {x.dtype} {x.shape[1:]}, and {first_place} of "
                f"{first.dtype} {first.shape[1:]}. Give them one type and shape."
            )
    splits = [part.splits for part in parts if part.splits is not None]
    return Source(
        Table.joined([part.table for part in parts]),
        "y",
        x=np.concatenate([x for _, x in arrays]),
        splits=np.concatenate(splits) if splits else None,
    )
