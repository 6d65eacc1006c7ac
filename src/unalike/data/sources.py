"""Users' own data, from files or from Python, gathered into one form."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from torch.utils.data import Dataset

from unalike.core.errors import InputError, listed, printable, quoted, suggestion
from unalike.core.forms.form import DataForm
from unalike.data.config.settings import DataSettings
from unalike.data.identifiers import read_identifiers
from unalike.data.io.arrays import (
    Array,
    as_array,
    as_inputs,
    from_dataset,
    is_array_file,
    is_pixels,
    load_arrays,
)
from unalike.data.io.files import find_files, holds_tables, stem
from unalike.data.io.formats import read_table
from unalike.data.io.frames import from_frame, from_values, is_frame
from unalike.data.io.image_folders import ImageFolder, find_images
from unalike.data.io.parquet import refuse_damaged
from unalike.data.rows import Contexts
from unalike.data.table.names import canonical, heading, natural, split_named
from unalike.data.table.strata import Strata, read_strata
from unalike.data.table.table import NO_HEADER, Ints, Origin, Part, Table
from unalike.disclosure.persons import Identifier

_FORMS = "a data frame, an (x, y) pair, a torch Dataset, or a mapping from client names to those"


@dataclass(frozen=True)
class Source:
    """A table with the target. Where inputs are arrays or images, they are `x`.

    `roles` has the table's own name for the target, and for the client, split, group and time
    where it has them. `clients` names the client of each of the table's origins, where an origin
    is a client. `splits` is there where the user gave the splits apart. `positions` has each row's
    place in its origin, where the table keeps only some of the origin's rows. `groups` has each
    row's, where the table no longer does, and `identifiers` the columns that may stand in for that.
    `users` numbers each row's person within its client; all are 0 where a client is one person.
    """

    table: Table
    roles: dict[str, str]
    clients: list[str] | None = None
    x: Array | ImageFolder | None = None
    splits: Ints | None = None
    strata: Strata = field(default_factory=dict)
    form: DataForm | None = None
    contexts: Contexts | None = None
    positions: Ints | None = None
    groups: Ints | None = None
    identifiers: dict[str, Identifier] = field(default_factory=dict)
    users: Ints | None = None


def from_files(
    source: str, settings: DataSettings, notices: list[str], site: bool = False
) -> Source:
    """With `site`, the files are one site's, which may lack columns that only others have."""
    path = Path(source)
    if not holds_tables(path, settings.target) and (pictures := find_images(path, notices)):
        return _pictured(pictures, _suited(settings, []) if site else settings)
    files = find_files(source, notices)
    refuse_damaged(files)
    apart = settings.client is None and len(files) > 1 and not site
    clients = _clients_of(files) if apart else None
    if not any(map(is_array_file, files)):
        wanted = [name for key, name in settings.roles.items() if not (site and key == "client")]
        return _tables(
            [read_table(file, settings, wanted) for file in files], clients, settings, site
        )
    parts = [_array_file(file, settings, len(files) == 1, site) for file in files]
    if all(part.x is None for part in parts):
        return _tables([part.table for part in parts], clients, settings, site)
    return replace(_stacked(parts), clients=clients)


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


def read_plain(
    given: object, settings: DataSettings, notices: list[str], site: str | None
) -> Source:
    """A path, or data from Python: every client's, or what the one client `site` has."""
    if site is not None:
        return _from_site(given, site, settings, notices)
    if isinstance(given, str | Path):
        return from_files(str(given), settings, notices)
    return from_python(given, settings)


def _from_site(given: object, name: str, settings: DataSettings, notices: list[str]) -> Source:
    if isinstance(given, str | Path):
        return from_files(str(given), settings, notices, site=True)
    if isinstance(given, Mapping) and not all(split_named(str(key)) >= 0 for key in given):
        own = [data for key, data in given.items() if canonical(str(key)) == canonical(name)]
        if len(own) != 1:
            raise InputError(
                f"The data's keys are {listed(given)}. Give the data of {quoted(name)} alone."
            )
        given = own[0]
    if is_frame(given):
        return _tables([from_frame(given, "the frame")], None, settings, site=True)
    refuse_column_keys(_suited(settings, []), "arrays")
    return _client_arrays(given, "the data")


def _suited(settings: DataSettings, tables: list[Table]) -> DataSettings:
    """`settings` without the columns that a site may lack, where `tables` do lack them."""

    def held(name: str | None) -> bool:
        return any(table.headings.find(name or "") for table in tables)

    lists = ("ignore", "categories", "report_by")
    kept = {key: list(filter(held, getattr(settings, key))) for key in lists}
    client = settings.client if held(settings.client) else None
    return settings.model_copy(update={**kept, "client": client})


def refuse_column_keys(settings: DataSettings, what: str) -> None:
    """Refuse the keys that name columns, for data that has none."""
    lists = [
        key for key in ("ignore", "categories", "columns", "report_by") if getattr(settings, key)
    ]
    if keys := [*settings.roles, *lists]:
        raise InputError(f"data.{keys[0]} names a column, and there are none in {what}. Remove it.")


def _clients_of(files: list[Path]) -> list[str]:
    seen: dict[str, Path] = {}
    for file in files:
        if (other := seen.setdefault(canonical(stem(file)), file)) != file:
            raise InputError(
                f"{quoted(other, 300)} and {quoted(file, 300)} would both be "
                f"client {quoted(stem(file))}. Rename or remove one."
            )
    return [stem(file) for file in files]


def _tables(
    tables: list[Table], clients: list[str] | None, settings: DataSettings, site: bool = False
) -> Source:
    settings = _suited(settings, tables) if site else settings
    if settings.target is None:
        raise InputError(
            f"Say which column of {tables[0].name} to predict, with --target or data.target. "
            + (NO_HEADER if tables[0].lacks_header else f"It has {listed(tables[0].columns, 30)}.")
        )
    for key, name in settings.roles.items():
        for table in tables:
            table.require(name, f"data.{key}")
    whole = Table.joined(tables)
    taken: dict[str, str] = {}
    lists = [(key, name) for key in ("categories", "ignore") for name in getattr(settings, key)]
    for key, name in [*settings.roles.items(), *lists]:
        first = taken.setdefault(whole.require(name, f"data.{key}"), key)
        if first != key and (key != "ignore" or first in ("target", "categories")):
            raise InputError(f"{quoted(name)} is in data.{first} and data.{key}. Choose one.")
    if unnamed := [table.name for table in tables if table.unnamed]:
        whole = whole.noting(f"Set aside an index or a column without a name in {listed(unnamed)}.")
    roles = {key: name for name, key in taken.items() if key in settings.roles}
    used = whole.without(name for name, key in taken.items() if key == "ignore")
    strata, identifiers = read_strata(whole, settings.report_by), read_identifiers(whole, settings)
    return Source(used, roles, clients, strata=strata, identifiers=identifiers)


def _pictured(pictures: ImageFolder, settings: DataSettings) -> Source:
    refuse_column_keys(settings, "image folders")
    roles, splits = pictures.roles(), None
    columns: list[list[Part]] = [
        [pl.Series(pictures.folders(level))] for level in range(len(roles))
    ]
    if "split" in roles:
        splits = np.array([split_named(name) for name in pictures.folders(roles.index("split"))])
    names = ["label" if role == "target" else role for role in roles]
    table = Table.of(Origin(pictures.name, np.arange(len(pictures)) + 1, "image"), names, columns)
    used = {role: name for role, name in zip(roles, names) if role != "split"}
    return Source(table.without(["split"]), used, x=pictures, splits=splits)


def _array_file(file: Path, settings: DataSettings, alone: bool, site: bool) -> Source:
    """`x` holds the inputs. Without it, the file's arrays are the columns of a table."""
    name = printable(file.name)
    if not is_array_file(file):
        return Source(read_table(file, settings, list(settings.roles.values())), {})
    arrays = load_arrays(file)
    inputs = next((key for key in arrays if heading(key) == "x"), None)
    if all(array.ndim == 1 for array in arrays.values()) and settings.target is not None:
        return Source(table_of(arrays, name), {})
    if inputs is None:
        raise InputError(
            f'{name} has {listed(arrays)}, and no "x". Use numpy.savez(file, x=x, y=y).'
        )
    x = as_inputs(arrays[inputs], f"{name}: x")
    own = {"client": "client"} if alone and "client" in arrays and not settings.partition else {}
    roles = {"target": "y"} | own | settings.roles
    spelled = {heading(key): key for key in arrays}
    if site and heading(roles.get("client", "")) not in spelled:
        roles.pop("client", None)
    for key, wanted in roles.items():
        if heading(wanted) not in spelled:
            hint = suggestion(wanted, arrays)
            raise InputError(f"{name} has no array {quoted(wanted)} (data.{key}). {hint}")
    columns = {wanted: arrays[spelled[heading(wanted)]] for wanted in roles.values()}
    return Source(table_of(columns, name, len(x)), roles, x=x)


def table_of(arrays: Mapping[str, Array], place: str, rows: int | None = None) -> Table:
    """Arrays of one value a row, as columns."""
    rows = max(map(len, arrays.values()), default=0) if rows is None else rows
    columns = []
    for name, array in arrays.items():
        if array.shape not in ((rows,), (rows, 1)):
            raise InputError(
                f"{place} has {rows:,} rows, and {printable(name)} has shape {array.shape}. "
                "Give one label or number for each row."
            )
        columns.append(_column(array.reshape(-1)))
    return Table.of(Origin(place, np.arange(rows)), list(arrays), ([column] for column in columns))


def _column(array: Array) -> pl.Series:
    if array.dtype.kind == "f":
        # 1.0 in an array is the label 1: nobody wrote the ".0".
        whole = (array == np.floor(array)).all() and np.abs(array).max(initial=0) < np.float64(
            2**53
        )
        return pl.Series(array.astype(np.int64 if whole else np.float64))
    if array.dtype.kind in "iu":
        return pl.Series(array.astype(array.dtype.newbyteorder("=")))
    if array.dtype.kind == "S":
        array = np.char.decode(array, errors="backslashreplace")
    return from_values((array.astype(str) if array.dtype.kind == "M" else array).tolist())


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
    origin = Origin(place, np.arange(len(whole.table)))
    return replace(whole, table=Table.of(origin, ["y"], whole.table.parts.values()))


def _pair(given: Any, place: str) -> Source:
    if isinstance(given, Dataset):
        given = from_dataset(given, place)
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise InputError(
            f"Cannot use {place}, a {type(given).__name__}. Give {_FORMS}, all in one form."
        )
    if given[1] is None:
        raise InputError(f"{place} has no targets. Give each x a y.")
    x, y = as_inputs(given[0], f"{place}: x"), as_array(given[1], f"{place}: y")
    if y.dtype.kind == "f" and y.size == len(x):
        as_inputs(y.reshape(-1), f"{place}: y")
    return Source(table_of({"y": y}, place, len(x)), {"target": "y"}, x=x)


def _stacked(parts: list[Source]) -> Source:
    arrays = [(p.table.name, p.x) for p in parts if isinstance(p.x, np.ndarray)]
    if len(arrays) < len(parts):
        table = next(part.table.name for part in parts if part.x is None)
        raise InputError(f"{table} is a table, and {arrays[0][0]} an array. Give them one form.")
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
        parts[0].roles,
        x=np.concatenate([x for _, x in arrays]),
        splits=np.concatenate(splits) if splits else None,
    )
