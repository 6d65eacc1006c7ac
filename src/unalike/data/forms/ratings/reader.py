"""A row is one rating. A client is one user, or a platform whose users are its context."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from unalike.core.errors import InputError, listed, quoted
from unalike.core.forms.form import DataForm
from unalike.core.forms.ratings import ITEM, USER, form_of, items_of
from unalike.core.forms.registry import RatingKeys
from unalike.core.messages import Tensors
from unalike.data.config.settings import DataSettings
from unalike.data.forms.ratings import catalogue, users
from unalike.data.io.arrays import Array
from unalike.data.io.formats import read_table
from unalike.data.io.frames import from_frame, is_frame
from unalike.data.sources import Source, read_plain
from unalike.data.splitting.partitions import read_names
from unalike.data.table.names import canonical, heading
from unalike.data.table.table import Ints, Table

_BOUND = "Set data.ratings.users to a number that no client's users exceed."


def read(
    given: object, settings: DataSettings, seed: int, notices: list[str], site: str | None
) -> Source:
    keys = _checked(settings)
    if site is not None and _has_platforms(settings) and keys.users is None:
        raise InputError(f"All clients must have a table of users of one size. {_BOUND}")
    source = read_plain(given, settings, notices, site)
    if source.x is not None:
        raise InputError(
            f"{source.table.name} holds arrays or images, and data.ratings needs columns. Give a "
            "table, or remove data.ratings."
        )
    table, item = source.table, _column(source, keys.item, "item", settings)
    user = _column(source, keys.user or "", "user", settings) if _has_platforms(settings) else None
    if others := table.without([item, user or item, *source.roles.values()]).columns:
        notices.append(f"Not used, as the model reads only users and items: {listed(others)}.")
    clients, owner, rows = _holders(source, site)
    public = keys.catalogue is not None or site is not None
    items = (
        catalogue.published(keys, settings, site is not None)
        if public
        else catalogue.among(table, item, rows)
    )
    x = np.zeros((len(table), 2), np.float32)
    x[rows, ITEM] = catalogue.places(table, item, rows, items, notices)
    if len(rows) and not x[:, ITEM].any():
        raise InputError(
            f"{table.describe(item, int(rows[0]))}, and no item that was rated is in "
            "data.ratings.catalogue. Name the items alike in both."
        )
    seats = None
    if user is not None:
        seats, x[rows, USER] = users.seated(
            clients, owner, *read_names(table, user, rows), keys.users
        )
    table = table.without(set(table.columns) - set(source.roles.values()))
    form = form_of(items, seats.size if seats else 0)
    return replace(
        source, table=table, x=x, form=form, contexts=seats, users=x[:, USER].astype(np.int64)
    )


def declared(settings: DataSettings) -> DataForm:
    keys = _checked(settings)
    if _has_platforms(settings) and keys.users is None:
        raise InputError(f"Under data.schema the size of the table of users is public. {_BOUND}")
    return form_of(catalogue.published(keys, settings), keys.users or 0)


def settled(settings: DataSettings, form: DataForm, folder: Path) -> DataSettings:
    keys, path = _checked(settings), folder / "catalogue.parquet"
    pl.DataFrame({keys.item: items_of(form)}).write_parquet(path)
    keys = keys.model_copy(update={"catalogue": str(path), "users": form.facts["users"] or None})
    return settings.model_copy(update={"ratings": keys})


def new_rows(
    given: object, form: DataForm, settings: DataSettings, context: Tensors, notices: list[str]
) -> tuple[Array, list[pl.Series]]:
    """Users and items stay beside the predictions, which mean nothing without them."""
    keys = _checked(settings)
    wanted = [keys.item, *([keys.user or ""] * _has_platforms(settings))]
    if isinstance(given, Path):
        # A list of items to score has a header, even where the ratings' file has none.
        table = read_table(given, settings, wanted)
    elif is_frame(given):
        table = from_frame(given, "the frame")
    else:
        raise InputError(f"This model takes ratings. Give a table with {listed(wanted)}.")
    notices += table.notices
    item, *user = (table.require(name, "the model was trained with it") for name in wanted)
    rows = np.flatnonzero(_filled(table, [item, *user]))
    x = np.zeros((len(table), 2), np.float32)
    x[rows, ITEM] = catalogue.places(table, item, rows, items_of(form), notices)
    if user:
        x[rows, USER] = _user_places(table, user[0], rows, context, notices)
    roles = [name for key, name in settings.roles.items() if key in ("target", "client", "split")]
    kept = table.without(roles)
    return x, [kept.written(name) for name in [*kept.unnamed, *kept.parts]]


def _has_platforms(settings: DataSettings) -> bool:
    """Whether a client may have several users."""
    user = settings.ratings and settings.ratings.user
    return user is not None and heading(user) != heading(settings.client or "")


def _checked(settings: DataSettings) -> RatingKeys:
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


def _column(source: Source, name: str, key: str, settings: DataSettings) -> str:
    """The table's own spelling of a column that every file must have, in no other role."""
    taken = [*settings.roles.items(), *(("ignore", ignored) for ignored in settings.ignore)]
    for role, other in taken:
        if role != "group" and heading(other) == heading(name):
            raise InputError(
                f"{quoted(name)} is in data.{role} and data.ratings.{key}. Choose one."
            )
    column = source.table.require(name, f"data.ratings.{key}")
    for origin in source.table.origins:
        if column not in origin.columns:
            raise InputError(
                f"{origin.name} has no column {quoted(column)} (data.ratings.{key}). Add it."
            )
    return column


def _holders(source: Source, site: str | None) -> tuple[list[str], Ints, Ints]:
    """The clients, and which holds each of the rows that count: those with a rating, held here."""
    table = source.table
    rows = np.flatnonzero(_filled(table, [source.roles["target"]]))
    if "client" in source.roles:
        names, owner = read_names(table, source.roles["client"], rows)
    elif source.clients:
        names, owner = source.clients, table.origin_of(rows)
    else:
        names, owner = [site or table.name], np.zeros_like(rows)
    own = np.array([site is None or canonical(n) == canonical(site) for n in names], bool)[owner]
    return names, owner[own], rows[own]


def _filled(table: Table, columns: list[str]) -> Array:
    return np.any([(table.text(column) != "").to_numpy() for column in columns], axis=0)


def _user_places(
    table: Table, column: str, rows: Ints, context: Tensors, notices: list[str]
) -> Ints:
    names, user = read_names(table, column, rows)
    if "users" not in context:
        notices.append("Every user is scored as a new one, as the model holds no list of users.")
        return np.zeros_like(rows)
    places = users.known(names, context)[user]
    if len(strangers := rows[places == 0]):
        notices.append(
            f"Users whom this client does not have are scored as new ones, in {len(strangers):,} "
            f"of {len(rows):,} rows. The first is at {table.describe(column, int(strangers[0]))}."
        )
    return places
