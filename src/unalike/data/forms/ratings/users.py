"""Which place each of a client's users has in the table of users. Only the client knows."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from unalike.core.errors import InputError, quoted
from unalike.core.forms.graph import keys_of
from unalike.core.messages import Tensors
from unalike.data.table.names import canonical
from unalike.data.table.table import Ints


@dataclass(frozen=True)
class Users:
    """The `Contexts` of ratings. `held` has the keys and places of each client's users."""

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


def seated(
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
            wishes = keys_of(f"{client}\n{canonical(name)}" for name in names) % bound
            places[start:stop] = 1 + _apart(wishes, bound)
        held[client] = keys_of(map(canonical, names)), places[start:stop]
    return Users(bound or len(pairs), held), places[which]


def known(names: Sequence[str], context: Tensors) -> Ints:
    """The place of each name among a client's users, or 0."""
    place_of = {key: place for place, key in enumerate(context["users"].tolist()) if key}
    keys = keys_of(map(canonical, names)).tolist()
    return np.array([place_of.get(key, 0) for key in keys], np.int64)


def _apart(wishes: Ints, size: int) -> Ints:
    """A different number below `size` for each, near its wish.

    Wishes are scattered, so that a method which shares the table seldom mixes two clients' users.
    """
    order, steps = wishes.argsort(kind="stable"), np.arange(len(wishes))
    given = np.empty_like(wishes)
    given[order] = np.maximum.accumulate(wishes[order] - steps).clip(max=size - len(wishes)) + steps
    return given
