"""Which person each row is about. Minimum counts go by people, however many rows each has."""

import numpy as np

from unalike.core.errors import listed
from unalike.core.ratings import USER, tables_of
from unalike.data.identifiers import person_column
from unalike.data.layout import Layout, Traits
from unalike.data.sources import Source
from unalike.data.table import Ints


def is_one_user(source: Source) -> bool:
    """Whether each client is one user's device, which has no other people to hide among."""
    tables = tables_of(source.form)
    return tables is not None and tables.users == 1


def find_people(
    source: Source, traits: Traits, layout: Layout, notices: list[str]
) -> tuple[Ints | None, dict[str, str]]:
    """A number for the person of each of the source's rows, or None if each row is another's.

    Also, for each client that tells people apart by an identifier, that column.
    """
    clients, order = len(layout.names), layout.order
    if tables_of(source.form):
        # A rating's person is its user, whose place is told apart only within a client.
        assert isinstance(source.x, np.ndarray)
        people = source.x[:, USER].astype(np.int64) * clients
        people[order] += np.repeat(np.tile(np.arange(clients), 3), np.diff(layout.bounds).ravel())
        return people, {}
    if traits.groups is not None or not source.identifiers:
        return (source.groups if traits.groups is None else traits.groups), {}
    people, columns = np.arange(len(source.table)), {}
    for client, name in enumerate(layout.names):
        splits = [order[edges[client] : edges[client + 1]] for edges in layout.bounds]
        rows = np.concatenate(splits)
        if column := person_column(source.identifiers, splits[0], rows):
            named = rows[source.identifiers[column].codes[rows] >= 0]
            codes = source.identifiers[column].codes[named]
            _, first, person = np.unique(codes, return_index=True, return_inverse=True)
            people[named], columns[name] = named[first][person], column
    if not columns:
        return None, {}
    notices.append(
        f"Rows with the same {listed(sorted(set(columns.values())))} count as one person for "
        "data.min_count. If that is wrong, rename the column, or name the right one in data.group."
    )
    return people, columns


def count_people(people: Ints | None, rows: Ints) -> int:
    return len(rows) if people is None else len(np.unique(people[rows]))
