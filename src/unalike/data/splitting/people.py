"""Which person each row is about. Splits and minimum counts go by people."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from unalike.core.errors import InputError, listed, quoted
from unalike.data.config.settings import DataSettings
from unalike.data.sources import Source
from unalike.data.splitting.duplicates import NearDuplicates
from unalike.data.splitting.row_order import RowAssignment, SplitKeys
from unalike.data.table.names import heading
from unalike.data.table.table import Ints
from unalike.disclosure.persons import Identifier, NameRank, numbered, person_column, rank_of


@dataclass(frozen=True)
class People:
    """`numbers` has one for the person of each of the source's rows, if any has several rows.

    By client, `columns` has the identifier that tells its people apart, and `ordinary` the headings
    of columns such as `patient` that hold kinds of people there. `groups` numbers the rows that
    were found to need one split.
    """

    numbers: Ints | None
    columns: dict[str, str] = field(default_factory=dict)
    ordinary: dict[str, frozenset[str]] = field(default_factory=dict)
    groups: Ints | None = None


def is_one_user(source: Source) -> bool:
    """Whether each client is one user's device, which has no other people to hide among."""
    return source.users is not None and not source.users.any()


def find_people(
    source: Source,
    traits: SplitKeys,
    holders: RowAssignment,
    copies: NearDuplicates | None,
    settings: DataSettings,
    notices: list[str],
) -> People:
    """Each client judges its own rows: by an identifier that repeats, or else by `copies`."""
    if source.users is not None:
        # A rating's person is its user, whose place is told apart only within a client.
        people = source.users * len(holders.names)
        people[holders.rows] += holders.owner
        return People(people)
    if traits.groups is not None or not (source.identifiers or copies):
        return People(source.groups if traits.groups is None else traits.groups)
    people, groups = np.arange(len(source.table)), np.arange(len(source.table))
    columns, ordinary, doubted, copied = {}, {}, set[str](), list[str]()
    identifiers, least = source.identifiers, settings.min_count
    for name, places in zip(holders.names, holders.places()):
        rows = holders.rows[places]
        splits = None if holders.splits is None else holders.splits[places]
        others = [own for own in identifiers.values() if own.is_ordinary(rows, least)]
        ordinary[name] = frozenset(heading(c.name) for c in others if c.rank is NameRank.LIKELY)
        train = rows if splits is None else rows[splits == 0]
        if column := person_column(identifiers, train, rows, least):
            own = numbered(identifiers[column], rows)
            # A client that is one person is asked about that person's other rows.
            several = bool((own != own[0]).any())
            if several or settings.controlled:
                people[rows], columns[name] = own, column
            if several and _shares_a_split(identifiers[column], splits is not None, settings):
                groups[rows] = own
                if splits is not None and len(parted := _parted(own, rows, splits)):
                    place = source.table.place(parted[0])
                    raise _in_two_splits(f"{place}: an earlier row has this {quoted(column)}")
            continue
        doubted.update(own.name for own in others)
        # Splits that the user gave are doubted only where most rows are copies.
        if copies and (first := copies.among(rows, 0.2 if splits is None else 0.6)) is not None:
            people[rows] = groups[rows] = first
            copied.append(name)
            if splits is not None and 10 * len(parted := _parted(first, rows, splits)) > len(rows):
                place = source.table.place(parted[0])
                raise _in_two_splits(f"{place}: like many rows, this one has a near copy")
    if doubted:
        notices.append(
            f"The few values of {listed(sorted(doubted))} seem not to name people, so each row "
            "counts as a person. If they do, name the column in data.group."
        )
    grouped = bool((groups != np.arange(len(groups))).any())
    if columns:
        apart = " They also share a split, unless data.group = false." * grouped
        notices.append(counted_by(columns.values(), settings) + apart)
    if copied:
        notices.append(
            f"Many rows at {listed(copied)} are near copies of others. Each set counts as one "
            "person, and shares a split. If a column says whose they are, name it in data.group. "
            "If they are independent, set data.group = false."
        )
    return People(
        people if columns or copied else None, columns, ordinary, groups if grouped else None
    )


def _shares_a_split(column: Identifier, given: bool, settings: DataSettings) -> bool:
    """Splits by time or by the user yield only to what surely names people, not shops or wards."""
    if settings.group is False or not settings.guarded:
        return False
    if settings.time and settings.periods:
        return False
    chosen = given or settings.time or settings.steps > 1
    return column.rank <= NameRank.MAYBE or not chosen


def _parted(people: Ints, rows: Ints, splits: Ints) -> list[int]:
    """The rows in another split than their person's first."""
    _, first, person = np.unique(people, return_index=True, return_inverse=True)
    return rows[splits != splits[first][person]].tolist()


def _in_two_splits(what: str) -> InputError:
    return InputError(
        f"{what} in another split, so a model would be tested on people that it has seen. Give "
        "each person's rows one split, or let unalike draw the splits. If that is what you want "
        "to test, set data.group = false."
    )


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
