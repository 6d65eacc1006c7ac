"""A row is one rating. A client is one user, or a platform whose users are its context."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
import torch

from unalike.core.errors import InputError, listed, quoted
from unalike.core.forms.form import DataForm
from unalike.core.forms.graph import hash_names
from unalike.core.forms.ratings import ITEM, USER, list_items, make_form
from unalike.core.forms.registry import MOST_PLACES, RatingKeys
from unalike.core.messages import Tensors
from unalike.data.config.settings import DataSettings
from unalike.data.io.arrays import Array
from unalike.data.io.formats import open_table, read_table
from unalike.data.sources import Source, read_plain
from unalike.data.splitting.partitions import read_names
from unalike.data.table import limits
from unalike.data.table.names import canonical, heading, natural
from unalike.data.table.table import Ints, Table

_ON_THE_WIRE = 1_000_000
"""The names travel to each site in the head of one message."""
_BOUND = "Set data.ratings.users to a number that no client's users exceed."


@dataclass(frozen=True)
class Users:
    """The `Contexts` of ratings. `held` has the keys and embedding rows of each client's users."""

    size: int
    held: dict[str, tuple[Ints, Ints]]

    @property
    def mark(self) -> str:
        summed = hashlib.sha256()
        for name, (keys, places) in sorted(self.held.items()):
            summed.update(name.encode() + keys.tobytes() + places.tobytes())
        return summed.hexdigest()

    def of(self, client: str | None, round: int) -> Tensors:
        """The key of the user at each place, or 0. A pool never looks a user up."""
        table = np.zeros(self.size + 1, np.int64)
        if client is not None and canonical(client) in self.held:
            keys, places = self.held[canonical(client)]
            table[places] = keys
        return {"users": torch.from_numpy(table)}


def read(
    given: object, settings: DataSettings, seed: int, notices: list[str], site: str | None
) -> Source:
    keys = _check_keys(settings)
    if site is not None and _has_platforms(settings) and keys.users is None:
        raise InputError(f"All clients must have a table of users of one size. {_BOUND}")
    source = read_plain(given, settings, notices, site)
    table, user = source.require_table("data.ratings"), None
    item = _require_column(source, keys.item, "item", settings)
    if keys.user and _has_platforms(settings):
        user = _require_column(source, keys.user, "user", settings)
    if others := table.without([item, user or item, *source.roles.values()]).columns:
        notices.append(f"Not used, as the model reads only users and items: {listed(others)}.")
    clients, owner, rows = _find_owners(source, site)
    if keys.catalogue is None and site is None:
        items = _list_items(table, item, rows)
    else:
        items = _read_catalogue(keys, settings, site is not None)
    x = np.zeros((len(table), 2), np.float32)
    x[rows, ITEM] = _place_items(table, item, rows, items, notices)
    if len(rows) and not x[:, ITEM].any():
        raise InputError(
            f"{table.describe(item, int(rows[0]))}, and no item that was rated is in "
            "data.ratings.catalogue. Name the items alike in both."
        )
    if user is None:
        source = source.with_inputs(x, make_form(items, 0))
    else:
        names, codes = read_names(table, user, rows)
        users, x[rows, USER] = _place_users(clients, owner, names, codes, keys.users)
        source = source.with_inputs(x, make_form(items, users.size), users)
    return replace(source, users=x[:, USER].astype(np.int64))


def declare(settings: DataSettings) -> DataForm:
    keys = _check_keys(settings)
    if _has_platforms(settings) and keys.users is None:
        raise InputError(f"Under data.schema the size of the table of users is public. {_BOUND}")
    return make_form(_read_catalogue(keys, settings), keys.users or 0)


def adapt(settings: DataSettings, form: DataForm, folder: Path) -> DataSettings:
    keys, path = _check_keys(settings), folder / "catalogue.parquet"
    pl.DataFrame({keys.item: list_items(form)}).write_parquet(path)
    keys = keys.model_copy(update={"catalogue": str(path), "users": form.facts["users"] or None})
    return settings.model_copy(update={"ratings": keys})


def read_new(
    given: object, form: DataForm, settings: DataSettings, context: Tensors, notices: list[str]
) -> tuple[Array, list[pl.Series]]:
    """Users and items stay beside the predictions, which mean nothing without them."""
    keys = _check_keys(settings)
    wanted = [keys.item, *([keys.user or ""] * _has_platforms(settings))]
    refusal = f"This model takes ratings. Give a table with {listed(wanted)}."
    table = open_table(given, settings, wanted, notices, refusal)
    item, *user = (table.require(name, "the model was trained with it") for name in wanted)
    rows = np.flatnonzero(_is_filled(table, [item, *user]))
    x = np.zeros((len(table), 2), np.float32)
    x[rows, ITEM] = _place_items(table, item, rows, list_items(form), notices)
    if user:
        x[rows, USER] = _find_users(table, user[0], rows, context, notices)
    return x, table.written_except(settings.label_columns)


def _has_platforms(settings: DataSettings) -> bool:
    """Whether a client may have several users."""
    user = settings.ratings and settings.ratings.user
    return user is not None and heading(user) != heading(settings.client or "")


def _check_keys(settings: DataSettings) -> RatingKeys:
    keys = settings.ratings
    assert keys is not None
    if settings.partition:
        raise InputError(
            "data.partition would deal one user's ratings to several clients. Name the column of "
            "users or of platforms in data.client."
        )
    if settings.categories:
        raise InputError("A rating's only inputs are its user and item. Remove data.categories.")
    if settings.schema and settings.schema.shape != [2]:
        raise InputError("A rating's row is an item and a user. Set data.schema.shape = [2].")
    if keys.users is not None and not _has_platforms(settings):
        raise InputError(
            "data.ratings.users is for platforms, and each client is one user. Remove it, or name "
            "the column of users in data.ratings.user."
        )
    if heading(keys.item) == heading(keys.user or ""):
        raise InputError(f"data.ratings has {quoted(keys.item)} twice. Name two columns.")
    if keys.user and heading(keys.user) == heading(settings.group or ""):
        raise InputError(
            "data.group would hold out whole users, whose embeddings would then never train. "
            "Remove it."
        )
    return keys


def _require_column(source: Source, name: str, key: str, settings: DataSettings) -> str:
    """The table's own spelling of a column that every file must have, in no other role."""
    taken = [*settings.roles.items(), *(("ignore", ignored) for ignored in settings.ignore)]
    for role, other in taken:
        if role != "group" and heading(other) == heading(name):
            raise InputError(
                f"{quoted(name)} is in data.{role} and data.ratings.{key}. Choose one."
            )
    return source.table.require_everywhere(name, f"data.ratings.{key}")


def _find_owners(source: Source, site: str | None) -> tuple[list[str], Ints, Ints]:
    """The clients, and which holds each of the rows that count: those with a rating, held here."""
    table = source.table
    rows = np.flatnonzero(_is_filled(table, [source.roles["target"]]))
    if "client" in source.roles:
        names, owner = read_names(table, source.roles["client"], rows)
    elif source.clients:
        names, owner = source.clients, table.origin_of(rows)
    else:
        names, owner = [site or table.name], np.zeros_like(rows)
    own = np.array([site is None or canonical(n) == canonical(site) for n in names], bool)[owner]
    return names, owner[own], rows[own]


def _is_filled(table: Table, columns: list[str]) -> Array:
    return np.any([(table.text(column) != "").to_numpy() for column in columns], axis=0)


def _find_users(
    table: Table, column: str, rows: Ints, context: Tensors, notices: list[str]
) -> Ints:
    names, user = read_names(table, column, rows)
    if "users" not in context:
        notices.append("Every user is scored as a new one, as the model holds no list of users.")
        return np.zeros_like(rows)
    place_of = {key: place for place, key in enumerate(context["users"].tolist()) if key}
    keys = hash_names(map(canonical, names)).tolist()
    places = np.array([place_of.get(key, 0) for key in keys], np.int64)[user]
    if len(strangers := rows[places == 0]):
        notices.append(
            f"Users whom this client does not have are scored as new ones, in {len(strangers):,} "
            f"of {len(rows):,} rows. The first is at {table.describe(column, int(strangers[0]))}."
        )
    return places


def _place_users(
    clients: Sequence[str], owner: Ints, users: Sequence[str], user: Ints, bound: int | None
) -> tuple[Users, Ints]:
    """With the place of each row's `user`. One name at two clients is two people.

    Without a `bound`, everyone has a place of their own. With one, a client's places follow from
    its own users alone, as they must at a site.
    """
    pairs, which = np.unique(owner * len(users) + user, return_inverse=True)
    owners, people = np.divmod(pairs, len(users))
    places, held = np.arange(1, len(pairs) + 1), {}
    numbers, starts = np.unique(owners, return_index=True)
    for number, start, stop in zip(numbers, starts, [*starts[1:], len(pairs)]):
        client, names = canonical(clients[number]), [users[n] for n in people[start:stop]]
        if bound is not None:
            if len(names) > bound:
                raise InputError(
                    f"The client {quoted(clients[number])} has {len(names):,} users, and "
                    f"data.ratings.users is {bound:,}. Raise it."
                )
            wishes = hash_names(f"{client}\n{canonical(name)}" for name in names) % bound
            places[start:stop] = 1 + _spread(wishes, bound)
        held[client] = hash_names(map(canonical, names)), places[start:stop]
    return Users(bound or len(pairs), held), places[which]


def _spread(wishes: Ints, size: int) -> Ints:
    """A different number below `size` for each, near its wish.

    Wishes are scattered, so that a method which shares the table seldom mixes two clients' users.
    """
    order, steps = wishes.argsort(kind="stable"), np.arange(len(wishes))
    given = np.empty_like(wishes)
    given[order] = np.maximum.accumulate(wishes[order] - steps).clip(max=size - len(wishes)) + steps
    return given


def _read_catalogue(keys: RatingKeys, settings: DataSettings, site: bool = False) -> list[str]:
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
    items = _list_items(table, column, np.flatnonzero(table.text(column) != ""))
    if site:
        advice = "Shorten the items' names, or leave out the rarest."
        limits.check(len(json.dumps(items)), _ON_THE_WIRE, table.name, "bytes of names", advice)
    return items


def _list_items(table: Table, column: str, rows: Ints) -> list[str]:
    """The items that these rows name."""
    names, owner = read_names(table, column, rows)
    if not (items := sorted((canonical(names[n]) for n in np.unique(owner)), key=natural)):
        raise InputError(f"{table.name} names no item in {quoted(column)}. Add rows.")
    limits.check(len(items), MOST_PLACES, table.name, "items", "Leave out the rarest.")
    return items


def _place_items(
    table: Table, column: str, rows: Ints, items: list[str], notices: list[str]
) -> Ints:
    """That of each row's item, or 0 for one outside the catalogue."""
    names, owner = read_names(table, column, rows)
    place_of = {item: place for place, item in enumerate(items, 1)}
    found = np.array([place_of.get(canonical(name), 0) for name in names], np.int64)[owner]
    if len(strays := rows[found == 0]):
        notices.append(
            f"Items outside the catalogue are all read as one, in {len(strays):,} of "
            f"{len(rows):,} rows. The first is at {table.describe(column, int(strays[0]))}."
            + _explain_zeros([names[n] for n in np.unique(owner[found == 0])], items)
        )
    return found


def _explain_zeros(strays: list[str], items: list[str]) -> str:
    bare = {item.lstrip("0"): item for item in items}
    twins = ((name, bare[key]) for name in strays if (key := canonical(name).lstrip("0")) in bare)
    if (pair := next(twins, None)) is None:
        return ""
    return f" If {quoted(pair[0])} is {quoted(pair[1])}, write both with the same leading zeros."
