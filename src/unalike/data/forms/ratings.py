"""A row is one rating. A client is one user, or a platform whose users are its context."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
import torch

from unalike.core.errors import InputError, listed, quoted
from unalike.core.forms.form import (
    ITEM,
    MOST_PLACES,
    USER,
    DataForm,
    RatingKeys,
    list_items,
    make_ratings_form,
)
from unalike.core.forms.graph import hash_names
from unalike.core.messages import Tensors
from unalike.data.config.settings import DataSettings
from unalike.data.forms.readers import NewInputs, Reader
from unalike.data.io.arrays import Array
from unalike.data.io.files import read_table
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


class RatingReader(Reader):
    @cached_property
    def keys(self) -> RatingKeys:
        """Checked against the other settings."""
        settings, keys = self.settings, self.settings.ratings
        assert keys is not None
        if settings.partition:
            raise InputError(
                "data.partition would deal one user's ratings to several clients. Name the column "
                "of users or of platforms in data.client."
            )
        if settings.categories:
            raise InputError("A rating's inputs are its user and item. Remove data.categories.")
        if settings.schema and settings.schema.shape != [2]:
            raise InputError("A rating's row is an item and a user. Set data.schema.shape = [2].")
        if keys.users is not None and not self.has_platforms:
            raise InputError(
                "data.ratings.users is for platforms, and each client is one user. Remove it, or "
                "name the column of users in data.ratings.user."
            )
        if heading(keys.item) == heading(keys.user or ""):
            raise InputError(f"data.ratings has {quoted(keys.item)} twice. Name two columns.")
        if keys.user and heading(keys.user) == heading(settings.group or ""):
            raise InputError(
                "data.group would hold out whole users, whose embeddings would then never train. "
                "Remove it."
            )
        return keys

    @property
    def has_platforms(self) -> bool:
        """Whether a client may have several users."""
        user = self.settings.ratings and self.settings.ratings.user
        return user is not None and heading(user) != heading(self.settings.client or "")

    def read(self, given: object, seed: int) -> Source:
        keys, notices = self.keys, self.notices
        if self.site is not None and self.has_platforms and keys.users is None:
            raise InputError(f"All clients must have a table of users of one size. {_BOUND}")
        source = read_plain(given, self.settings, notices, self.site)
        table = source.require_table("data.ratings")
        item = self._require(table, keys.item, "data.ratings.item")
        user = self.has_platforms and self._require(table, keys.user or "", "data.ratings.user")
        if others := table.without([item, user or item, *source.roles.values()]).columns:
            notices.append(f"Not used, as the model reads only users and items: {listed(others)}.")
        # The rows that count are those with a rating, held here.
        rows = _find_filled(table, [source.roles["target"]])
        clients, owner = self.find_owners(source, rows)
        held = np.array([*map(self.holds, clients)], bool)[owner]
        rows, owner = rows[held], owner[held]
        from_rows = keys.catalogue is None and self.site is None
        items = _list_items(table, item, rows) if from_rows else self._read_catalogue()
        x = self._place_items(table, item, rows, items)
        if len(rows) and not x[:, ITEM].any():
            raise InputError(
                f"{table.describe(item, int(rows[0]))}, and no item that was rated is in "
                "data.ratings.catalogue. Name the items alike in both."
            )
        users = None
        if user:
            users, x[rows, USER] = self._place_users(clients, owner, *read_names(table, user, rows))
        source = source.with_inputs(x, make_ratings_form(items, users.size if users else 0), users)
        return replace(source, users=x[:, USER].astype(np.int64))

    def declare(self) -> DataForm:
        if self.keys.users is None and self.has_platforms:
            raise InputError(f"Under data.schema the table of users has a public size. {_BOUND}")
        return make_ratings_form(self._read_catalogue(), self.keys.users or 0)

    def adapt(self, form: DataForm, folder: Path) -> DataSettings:
        path = folder / "catalogue.parquet"
        pl.DataFrame({self.keys.item: list_items(form)}).write_parquet(path)
        public = {"catalogue": str(path), "users": form.facts["users"] or None}
        return self.settings.model_copy(update={"ratings": self.keys.model_copy(update=public)})

    def read_new(self, given: object, form: DataForm, context: Tensors) -> NewInputs:
        """Users and items stay beside the predictions, which mean nothing without them."""
        wanted = [self.keys.item, *([self.keys.user or ""] * self.has_platforms)]
        refusal = f"This model takes ratings. Give a table with {listed(wanted)}."
        table = self.open_table(given, wanted, refusal)
        item, *user = (table.require(name, "the model was trained with it") for name in wanted)
        rows = _find_filled(table, [item, *user])
        x = self._place_items(table, item, rows, list_items(form))
        if user:
            x[rows, USER] = self._find_users(table, user[0], rows, context)
        return x, table.written_except(self.settings.label_columns)

    def _require(self, table: Table, column: str, key: str) -> str:
        """The table's own spelling of a column that every file must have, in no other role."""
        self.refuse_taken(column, key, allowed="group")
        return table.require_everywhere(column, key)

    def _read_catalogue(self) -> list[str]:
        """The items of `data.ratings.catalogue`, whatever the order of its rows."""
        path, item = self.keys.catalogue, self.keys.item
        remedy = f"a table that lists every item in a column {quoted(item)}"
        if self.site is not None and not (path and Path(path).is_file()):
            raise InputError(
                "All clients must number the items alike. Give the run's catalogue, "
                f"{remedy}, with --set data.ratings.catalogue=FILE."
            )
        if path is None:
            raise InputError(
                f"Under data.schema the items are public. Set data.ratings.catalogue to {remedy}."
            )
        if not Path(path).is_file():
            raise InputError(
                f"data.ratings.catalogue: there is no file {quoted(path, 300)}. Give {remedy}."
            )
        plain = self.settings.model_copy(update={"columns": [], "sheet": None})
        table = read_table(Path(path), plain, [item])
        if (column := table.headings.find(item)) is None:
            raise InputError(
                f"{table.name} has no column {quoted(item)}: its first line has "
                f"{listed(table.columns)}. Start the catalogue with a line that names its columns."
            )
        items = _list_items(table, column, _find_filled(table, [column]))
        if self.site is not None:
            advice = "Shorten the items' names, or leave out the rarest."
            limits.check(len(json.dumps(items)), _ON_THE_WIRE, table.name, "bytes of names", advice)
        return items

    def _place_items(self, table: Table, column: str, rows: Ints, items: list[str]) -> Array:
        """The table's inputs: the place of each row's item, or 0 for one outside the catalogue."""
        names, codes = read_names(table, column, rows)
        place_of = {item: place for place, item in enumerate(items, 1)}
        found = np.array([place_of.get(canonical(name), 0) for name in names], np.int64)[codes]
        if len(strays := rows[found == 0]):
            self.notices.append(
                f"Items outside the catalogue are all read as one, in {len(strays):,} of "
                f"{len(rows):,} rows. The first is at {table.describe(column, int(strays[0]))}."
                + _explain_zeros([names[n] for n in np.unique(codes[found == 0])], items)
            )
        x = np.zeros((len(table), 2), np.float32)
        x[rows, ITEM] = found
        return x

    def _place_users(
        self, clients: Sequence[str], owner: Ints, users: Sequence[str], user: Ints
    ) -> tuple[Users, Ints]:
        """With the place of each row's `user`. One name at two clients is two people.

        Without `data.ratings.users`, everyone has a place of their own. With that bound, a
        client's places follow from its own users alone, as they must at a site.
        """
        pairs, which = np.unique(owner * len(users) + user, return_inverse=True)
        owners, people = np.divmod(pairs, len(users))
        places, held, bound = np.arange(1, len(pairs) + 1), {}, self.keys.users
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

    def _find_users(self, table: Table, column: str, rows: Ints, context: Tensors) -> Ints:
        names, user = read_names(table, column, rows)
        if "users" not in context:
            self.notices.append(
                "Every user is scored as a new one, as the model holds no list of users."
            )
            return np.zeros_like(rows)
        place_of = {key: place for place, key in enumerate(context["users"].tolist()) if key}
        keys = hash_names(map(canonical, names)).tolist()
        places = np.array([place_of.get(key, 0) for key in keys], np.int64)[user]
        if len(new := rows[places == 0]):
            self.notices.append(
                f"Users whom this client does not have are scored as new ones, in {len(new):,} "
                f"of {len(rows):,} rows. The first is at {table.describe(column, int(new[0]))}."
            )
        return places


def _find_filled(table: Table, columns: list[str]) -> Ints:
    return np.flatnonzero(np.any([(table.text(name) != "").to_numpy() for name in columns], axis=0))


def _spread(wishes: Ints, size: int) -> Ints:
    """A different number below `size` for each, near its wish.

    Wishes are scattered, so that a method which shares the table seldom mixes two clients' users.
    """
    order, steps = wishes.argsort(kind="stable"), np.arange(len(wishes))
    given = np.empty_like(wishes)
    given[order] = np.maximum.accumulate(wishes[order] - steps).clip(max=size - len(wishes)) + steps
    return given


def _list_items(table: Table, column: str, rows: Ints) -> list[str]:
    """The items that these rows name."""
    names, owner = read_names(table, column, rows)
    if not (items := sorted((canonical(names[n]) for n in np.unique(owner)), key=natural)):
        raise InputError(f"{table.name} names no item in {quoted(column)}. Add rows.")
    limits.check(len(items), MOST_PLACES, table.name, "items", "Leave out the rarest.")
    return items


def _explain_zeros(strays: list[str], items: list[str]) -> str:
    bare = {item.lstrip("0"): item for item in items}
    twins = ((name, bare[key]) for name in strays if (key := canonical(name).lstrip("0")) in bare)
    if (pair := next(twins, None)) is None:
        return ""
    return f" If {quoted(pair[0])} is {quoted(pair[1])}, write both with the same leading zeros."
