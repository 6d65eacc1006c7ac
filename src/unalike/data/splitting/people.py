"""Which person each row is about. Splits and minimum counts go by people."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from unalike.core.errors import InputError, listed, quoted
from unalike.data.config.settings import DataSettings
from unalike.data.sources import Source
from unalike.data.splitting.duplicates import Copies, find_copies
from unalike.data.splitting.row_order import RowAssignment
from unalike.data.table.cells import Cells
from unalike.data.table.names import heading
from unalike.data.table.table import Ints
from unalike.disclosure.persons import (
    Identifier,
    NameRank,
    choose_person_column,
    first_equal,
    number_people,
    rank_of,
)

_PARTED = (
    "in another split, so a model would be tested on people that it has seen. Give each person's "
    "rows one split, or let unalike draw the splits. If that is what you want to test, set "
    "data.group = false."
)


@dataclass(frozen=True)
class People:
    """`numbers` has one for the person of each of the source's rows, if any has several rows.

    By client, `columns` has the identifier that tells its people apart, and `ordinary` the headings
    of columns such as `patient` that hold kinds of people there. `groups` numbers the rows that
    must share a split.
    """

    numbers: Ints | None
    groups: Ints | None = None
    columns: dict[str, str] = field(default_factory=dict)
    ordinary: dict[str, frozenset[str]] = field(default_factory=dict)

    def are_named(self, client: str) -> bool:
        """Whether the client has a column whose name says that it holds people, not claims."""
        rank = rank_of(self.columns.get(client, ""), category=False)
        return rank not in (None, NameRank.OTHER_ID)

    def of(self, rows: Ints) -> Ints:
        """The number of each row's person."""
        return rows if self.numbers is None else self.numbers[rows]

    def count(self, rows: Ints) -> int:
        return len(rows if self.numbers is None else np.unique(self.numbers[rows]))

    def one_row_each(self, rows: Ints) -> Ints:
        if self.numbers is None:
            return rows
        return rows[np.unique(self.numbers[rows], return_index=True)[1]]


def find_people(
    source: Source,
    cells: Cells,
    assignment: RowAssignment,
    inputs: Sequence[str],
    settings: DataSettings,
    notices: list[str],
) -> People:
    """Each client judges its own rows: by an identifier that repeats, or else by near copies in
    `inputs`, if any are given.
    """
    people, groups = np.arange(len(source.table)), np.arange(len(source.table))
    columns, ordinary, doubted, copied = {}, {}, set[str](), list[str]()
    identifiers, least = source.identifiers, settings.min_count
    for name, places in zip(assignment.names, assignment.places()):
        rows = assignment.rows[places]
        splits = None if assignment.splits is None else assignment.splits[places]
        others = [own for own in identifiers.values() if own.is_ordinary(rows, least)]
        ordinary[name] = frozenset(heading(c.name) for c in others if c.rank is NameRank.LIKELY)
        train = rows if splits is None else rows[splits == 0]
        if column := choose_person_column(identifiers, train, rows, least):
            own = number_people(identifiers[column], rows)
            # A client that is one person is asked about that person's other rows.
            several = bool((own != own[0]).any())
            if several or settings.controlled:
                people[rows], columns[name] = own, column
            if several and _shares_a_split(identifiers[column], splits is not None, settings):
                groups[rows] = own
                if len(parted := rows[find_parted(own, splits)]):
                    place = source.table.place(int(parted[0]))
                    raise InputError(f"{place}: an earlier row has this {quoted(column)} {_PARTED}")
            continue
        doubted.update(own.name for own in others)
        # Splits that the user gave are doubted only where most rows are copies.
        share = 0.2 if splits is None else 0.6
        if inputs and (copies := find_copies(cells, source.roles["target"], inputs, rows, share)):
            # One look at the other clients is enough, and each costs a pass over all rows.
            elsewhere = rows[:0] if copied else np.delete(assignment.rows, places)
            _refuse_doubtful(copies, cells, elsewhere, splits)
            people[rows] = groups[rows] = rows[copies.first]
            copied.append(name)
    if doubted:
        notices.append(
            f"The few values of {listed(sorted(doubted))} seem not to name people, so each row "
            "counts as a person. If they do, name the column in data.group."
        )
    grouped = bool((groups != np.arange(len(groups))).any())
    if columns:
        apart = " They also share a split, unless data.group = false." * grouped
        notices.append(explain_people(columns.values(), settings) + apart)
    if copied:
        notices.append(
            f"Many rows at {listed(copied)} are near copies of others. Each set counts as one "
            "person, and shares a split. If a column says whose they are, name it in data.group. "
            "If they are independent, set data.group = false."
        )
    return People(
        people if columns or copied else None, groups if grouped else None, columns, ordinary
    )


def find_parted(people: Ints, splits: Ints | None) -> Ints:
    """The places of the rows that are in another split than their person's first."""
    return people[:0] if splits is None else np.flatnonzero(splits != splits[first_equal(people)])


def _refuse_doubtful(copies: Copies, cells: Cells, elsewhere: Ints, splits: Ints | None) -> None:
    rows, place = copies.rows, cells.table.place
    if copies.may_be_profiles(cells, elsewhere):
        raise InputError(
            f"{place(int(rows[0]))}, and on: many rows are alike in their target and in "
            f"{listed(copies.columns)}. If they only share a tariff or a profile, set data.group = "
            "false. If they are one person's, a model would be tested on people that it has seen: "
            "add a column that says whose each row is, and name it in data.group."
        )
    if 10 * len(parted := rows[find_parted(copies.first, splits)]) > len(rows):
        raise InputError(
            f"{place(int(parted[0]))}: like many rows, this one has a near copy {_PARTED}"
        )


def _shares_a_split(column: Identifier, given: bool, settings: DataSettings) -> bool:
    """Splits by time or by the user yield only to what surely names people, not shops or wards."""
    if settings.group is False or not settings.guarded:
        return False
    if settings.time and settings.periods:
        return False
    chosen = given or settings.time or settings.steps > 1
    return column.rank <= NameRank.MAYBE or not chosen


def explain_people(columns: Collection[str], settings: DataSettings) -> str:
    """That these columns were taken for the person, and how to overrule that."""
    keep = "declare its values in data.schema" if settings.schema else "list it in data.categories"
    doubtful = any(rank_of(column, category=True) is None for column in columns)
    return (
        f"Rows with the same {listed(sorted(set(columns)))} count as one person for "
        f"data.min_count. If that is wrong, rename the column, {f'{keep}, ' * doubtful}or name the "
        "right one in data.group."
    )
