"""The items that have an embedding of their own, and the place of each."""

import json
from pathlib import Path

import numpy as np

from unalike.core.errors import InputError, listed, quoted
from unalike.core.forms.registry import MOST_PLACES, RatingKeys
from unalike.data.config.settings import DataSettings
from unalike.data.io.formats import read_table
from unalike.data.splitting.partitions import read_names
from unalike.data.table import limits
from unalike.data.table.names import canonical, natural
from unalike.data.table.table import Ints, Table

_ON_THE_WIRE = 1_000_000
"""The names travel to each site in the head of one message."""


def published(keys: RatingKeys, settings: DataSettings, site: bool = False) -> list[str]:
    """Those of `data.ratings.catalogue`, whatever the order of its rows."""
    remedy = f"a table that lists every item in a column {quoted(keys.item)}"
    if site and not (keys.catalogue and Path(keys.catalogue).is_file()):
        raise InputError(
            "All clients must number the items alike. Give the run's catalogue, "
            f"{remedy}, with --set data.ratings.catalogue=FILE."
        )
    if keys.catalogue is None:
        raise InputError(
            f"Under data.schema the items are public. Set data.ratings.catalogue to {remedy}."
        )
    if not Path(keys.catalogue).is_file():
        raise InputError(
            f"data.ratings.catalogue: there is no file {quoted(keys.catalogue, 300)}. "
            f"Give {remedy}."
        )
    plain = settings.model_copy(update={"columns": [], "sheet": None})
    table = read_table(Path(keys.catalogue), plain, [keys.item])
    if (column := table.headings.find(keys.item)) is None:
        raise InputError(
            f"{table.name} has no column {quoted(keys.item)}: its first line has "
            f"{listed(table.columns)}. Start the catalogue with a line that names its columns."
        )
    items = among(table, column, np.flatnonzero(table.text(column) != ""))
    if site:
        advice = "Shorten the items' names, or leave out the rarest."
        limits.check(len(json.dumps(items)), _ON_THE_WIRE, table.name, "bytes of names", advice)
    return items


def among(table: Table, column: str, rows: Ints) -> list[str]:
    """The items that these rows name."""
    names, owner = read_names(table, column, rows)
    if not (items := sorted((canonical(names[n]) for n in np.unique(owner)), key=natural)):
        raise InputError(f"{table.name} names no item in {quoted(column)}. Add rows.")
    limits.check(len(items), MOST_PLACES, table.name, "items", "Leave out the rarest.")
    return items


def places(table: Table, column: str, rows: Ints, items: list[str], notices: list[str]) -> Ints:
    """That of each row's item, or 0 for one outside the catalogue."""
    names, owner = read_names(table, column, rows)
    place_of = {item: place for place, item in enumerate(items, 1)}
    found = np.array([place_of.get(canonical(name), 0) for name in names], np.int64)[owner]
    if len(strays := rows[found == 0]):
        notices.append(
            f"Items outside the catalogue are all read as one, in {len(strays):,} of "
            f"{len(rows):,} rows. The first is at {table.describe(column, int(strays[0]))}."
            + _lost_zeros([names[n] for n in np.unique(owner[found == 0])], items)
        )
    return found


def _lost_zeros(strays: list[str], items: list[str]) -> str:
    bare = {item.lstrip("0"): item for item in items}
    twins = ((name, bare[key]) for name in strays if (key := canonical(name).lstrip("0")) in bare)
    if (pair := next(twins, None)) is None:
        return ""
    return f" If {quoted(pair[0])} is {quoted(pair[1])}, write both with the same leading zeros."
