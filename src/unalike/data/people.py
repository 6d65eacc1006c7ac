"""Which person each row is about. Minimum counts go by people, however many rows each has."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from unalike.core.errors import listed
from unalike.core.ratings import USER, tables_of
from unalike.data.layout import Layout, Traits
from unalike.data.names import heading
from unalike.data.settings import DataSettings
from unalike.data.sources import Source
from unalike.data.table import Ints
from unalike.disclosure.persons import Rank, numbered, person_column, rank_of


@dataclass(frozen=True)
class People:
    """`numbers` has one for the person of each of the source's rows, if any has several rows.

    By client, `columns` has the identifier that tells its people apart, and `ordinary` the headings
    of columns such as `patient` that hold kinds of people there.
    """

    numbers: Ints | None
    columns: dict[str, str] = field(default_factory=dict)
    ordinary: dict[str, frozenset[str]] = field(default_factory=dict)


def is_one_user(source: Source) -> bool:
    """Whether each client is one user's device, which has no other people to hide among."""
    tables = tables_of(source.form)
    return tables is not None and tables.users == 1


def find_people(
    source: Source, traits: Traits, layout: Layout, settings: DataSettings, notices: list[str]
) -> People:
    clients, order = len(layout.names), layout.order
    if tables_of(source.form):
        # A rating's person is its user, whose place is told apart only within a client.
        assert isinstance(source.x, np.ndarray)
        people = source.x[:, USER].astype(np.int64) * clients
        people[order] += np.repeat(np.tile(np.arange(clients), 3), np.diff(layout.bounds).ravel())
        return People(people)
    if traits.groups is not None or not source.identifiers:
        return People(source.groups if traits.groups is None else traits.groups)
    people, columns, ordinary, doubted = np.arange(len(source.table)), {}, {}, set[str]()
    identifiers, least = source.identifiers, settings.min_count
    for client, name in enumerate(layout.names):
        splits = [order[edges[client] : edges[client + 1]] for edges in layout.bounds]
        rows = np.concatenate(splits)
        others = [own for own in identifiers.values() if own.is_ordinary(rows, least)]
        ordinary[name] = frozenset(heading(c.name) for c in others if c.rank is Rank.LIKELY)
        if column := person_column(identifiers, splits[0], rows, least):
            people[rows], columns[name] = numbered(identifiers[column], rows), column
        else:
            doubted.update(own.name for own in others)
    if doubted:
        notices.append(
            f"The few values of {listed(sorted(doubted))} seem not to name people, so each row "
            "counts as a person for data.min_count. If they do, name the column in data.group."
        )
    if columns:
        notices.append(counted_by(columns.values(), settings))
    return People(people if columns else None, columns, ordinary)


def counted_by(columns: Collection[str], settings: DataSettings) -> str:
    """That these columns were taken for the person, and how to overrule that."""
    keep = "declare its values in data.schema" if settings.schema else "list it in data.categories"
    doubtful = any(rank_of(column, category=True) is None for column in columns)
    return (
        f"Rows with the same {listed(sorted(set(columns)))} count as one person for "
        f"data.min_count. If that is wrong, rename the column, {f'{keep}, ' * doubtful}or name the "
        "right one in data.group."
    )


def count_people(people: Ints | None, rows: Ints) -> int:
    return len(rows) if people is None else len(np.unique(people[rows]))
