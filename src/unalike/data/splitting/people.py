"""Which person each row is about. Splits and minimum counts go by people.

An identifier may say so. Where none does, rows that are near copies count as one person's.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed, quoted
from unalike.core.seeds import stream
from unalike.data.cells import Cells
from unalike.data.config.settings import DataSettings
from unalike.data.sources import Source
from unalike.data.splitting.splits import RowAssignment
from unalike.data.table.names import heading
from unalike.data.table.parsing import NUMBER, Floats
from unalike.data.table.table import Ints
from unalike.disclosure.persons import (
    Identifier,
    NameRank,
    choose_person_column,
    first_equal,
    may_identify,
    number_people,
    rank_of,
)

_FEWEST_ROWS, _FEWEST_SETS = 30, 20
_MOST_COLUMNS, _MOST_COPIES = 32, 100
_FIRST_PROBES, _PROBES = 12, 48
_MOST, _MOST_VISITS = 0.6, 20
_STEADY = (0.02, 0.45)
"""In spreads: what a column may differ by between copies, if some are fixed and if none is."""
_RADII = 0.002 * 1.25 ** np.arange(38)
_MIX = stream("copies").uniform(1, 2, _MOST_COLUMNS)

_Found = tuple[Ints, NDArray[np.bool_] | slice]
"""For each row the first that it is a copy of, and the columns in which copies match."""

_PARTED = (
    "in another split, so a model would be tested on people that it has seen. Give each person's "
    "rows one split, or let unalike draw the splits. If that is what you want to test, set "
    "data.group = false."
)


@dataclass(frozen=True)
class ParsedSource:
    """A source with its cells, as `data.labels` has renamed them."""

    source: Source
    settings: DataSettings
    cells: Cells

    @property
    def target(self) -> str:
        return self.source.roles["target"]

    @cached_property
    def inputs(self) -> list[str]:
        """The columns of a table that may be inputs, in an order that is the same at every site."""
        if self.source.x is not None or self.settings.form:
            return []
        unused = [*self.source.roles.values(), *undeclared_columns(self.source, self.settings)]
        names = self.source.table.without(unused).columns
        return sorted((name for name in names if not may_identify(name)), key=heading)


def undeclared_columns(source: Source, settings: DataSettings) -> list[str]:
    """The columns that a schema leaves out."""
    if settings.schema is None:
        return []
    return source.table.without([*settings.schema.columns, *source.roles.values()]).columns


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
    parsed: ParsedSource, assignment: RowAssignment, by_copies: bool, notices: list[str]
) -> People:
    """Each client judges its own rows: by an identifier that repeats, or else `by_copies`."""
    source, settings = parsed.source, parsed.settings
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
        if by_copies and (copies := _find_copies(parsed, rows, share)):
            # One look at the other clients is enough, and each costs a pass over all rows.
            elsewhere = rows[:0] if copied else np.delete(assignment.rows, places)
            copies.refuse_doubtful(parsed.cells, elsewhere, splits)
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
    numbers = people if columns or copied else None
    return People(numbers, groups if grouped else None, columns, ordinary)


def find_parted(people: Ints, splits: Ints | None) -> Ints:
    """The places of the rows that are in another split than their person's first."""
    return people[:0] if splits is None else np.flatnonzero(splits != splits[first_equal(people)])


def _shares_a_split(column: Identifier, given: bool, settings: DataSettings) -> bool:
    """Splits by time or by the user yield only to what surely names people, not shops or wards."""
    if settings.group is False or not settings.guarded or (settings.time and settings.periods):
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


@dataclass(frozen=True)
class Copies:
    """`first` has, for each of one client's `rows`, the place of the first that it is a copy of.

    They match in `columns`.
    """

    rows: Ints
    first: Ints
    columns: list[str]

    def refuse_doubtful(self, cells: Cells, elsewhere: Ints, splits: Ints | None) -> None:
        rows, place = self.rows, cells.table.place
        if self._may_be_profiles(cells, elsewhere):
            raise InputError(
                f"{place(int(rows[0]))}, and on: many rows are alike in their target and in "
                f"{listed(self.columns)}. If they only share a tariff or a profile, set data.group "
                "= false. If they are one person's, a model would be tested on people that it has "
                "seen: add a column that says whose each row is, and name it in data.group."
            )
        if 10 * len(parted := rows[find_parted(self.first, splits)]) > len(rows):
            raise InputError(
                f"{place(int(parted[0]))}: like many rows, this one has a near copy {_PARTED}"
            )

    def _may_be_profiles(self, cells: Cells, elsewhere: Ints) -> bool:
        """Whether each set may as well be a tariff that unrelated people share: the sets are large,
        or match in no measurement, or are found `elsewhere`, in other clients' rows, too.
        """
        sizes = np.bincount(self.first)
        if 3 * sizes[sizes > _MOST_VISITS].sum() > sizes[sizes > 1].sum():
            return True
        ours, theirs = (
            np.nan_to_num(cells.as_numbers(self.columns, rows))
            for rows in (self.rows[np.flatnonzero(sizes > 1)], elsewhere)
        )
        if max(len(np.unique(own)) for own in ours) <= min(_FEWEST_SETS, ours.shape[1] / 2):
            return True
        return bool(np.isin(_mixed(ours), _mixed(theirs)).mean() > 0.5)


def _find_copies(parsed: ParsedSource, rows: Ints, share: float) -> Copies | None:
    """Among one client's rows, if that `share` have an exact copy, or most have a near one.

    Rows are copies if they lie far closer to each other than to any other row, chance does not
    explain that, and their targets agree. In a table with few distinct rows, chance does.
    """
    if len(rows) < _FEWEST_ROWS:
        return None
    cells, target = parsed.cells, parsed.target
    inputs = parsed.inputs[:: (len(parsed.inputs) - 1) // _MOST_COLUMNS + 1]
    numbers = _standardised(cells.as_numbers([target, *inputs], rows))
    varying = np.flatnonzero(numbers[1:].any(1))
    y, x = numbers[0], numbers[1:][varying]
    if (found := _near(x, y) or _exact(x, y, share)) is None:
        return None
    first, matching = found
    later = first != np.arange(len(rows))
    numeric = (cells.kinds[cells.index(target), rows] >= NUMBER).all()
    # Classes that lie far apart are tight sets too, and there are no more of those than labels.
    fewest = max(min(3 * len(np.unique(y)), _FEWEST_SETS if numeric else len(rows)), 10)
    many = later.sum() >= 10 and len(rows) - later.sum() >= fewest
    # A few large sets among single rows are standard cases, not people.
    standard = (sets := len(np.unique(first[later]))) < 10 and later.sum() > 5 * sets
    if standard or not (many and _agree(y[later], y[first[later]])):
        return None
    return Copies(rows, first, [inputs[at] for at in varying[matching]])


def _mixed(x: Floats) -> Floats:
    """One number for each row of (columns, rows), which only equal rows share."""
    return (_MIX[: len(x), None] * x).sum(0)


def _standardised(numbers: Floats) -> Floats:
    """Each of (columns, rows). A missing value is 0, and so is all of a constant."""
    with np.errstate(all="ignore"):
        numbers -= np.fmin.reduce(numbers, axis=1, keepdims=True)
        gaps = np.isnan(numbers)
        numbers[gaps] = 0
        numbers -= (numbers.sum(1) / (gaps.shape[1] - gaps.sum(1)))[:, None]
        numbers[gaps] = 0
        scales = (np.einsum("ij,ij->i", numbers, numbers) / gaps.shape[1]) ** -0.5
        numbers[~np.isfinite(scales) | (scales == 0)] = 0
        numbers *= np.where(np.isfinite(scales), scales, 0)[:, None]
    return numbers


def _agree(ours: Floats, theirs: Floats, most: float = 0.2) -> bool:
    """Whether standardised targets differ by at `most` that share of what unrelated ones do."""
    return bool(np.sum((ours - theirs) ** 2) <= most * np.sum(ours**2 + theirs**2))


def _exact(x: Floats, y: Floats, share: float) -> _Found | None:
    keys = _mixed(x).round(11)
    if 2 * np.count_nonzero(np.diff(np.sort(keys)) == 0) < share * len(y):
        return None
    first = first_equal(keys)
    again = first != np.arange(len(y))
    found = _agree(y[again], y[first[again]]) and _radius(x, y, share)
    return (first, slice(None)) if found else None


def _near(x: Floats, y: Floats) -> _Found | None:
    """By the columns in which rows match their nearest neighbours. A visit's number does not."""
    # Rows of a rare class weigh as much as the rest, or any neighbour would agree.
    weights = (np.abs(y) + 1e-9).cumsum()
    probes = weights.searchsorted((np.arange(_FIRST_PROBES) + 0.5) * weights[-1] / _FIRST_PROBES)
    nearest = _squared_distances(x, probes).argmin(1)
    if not _agree(y[probes], y[nearest], 0.35):
        return None
    gaps = np.median(np.abs(x[:, probes] - x[:, nearest]), axis=1)
    for most in {np.sum(gaps <= most): most for most in _STEADY}.values():
        if radius := _radius(steady := x[gaps <= most], y, _MOST):
            return _linked(steady.T, radius), gaps <= most
    return None


def _squared_distances(x: Floats, probes: Ints) -> Floats:
    """From each probe to every row. A row is no neighbour of itself."""
    sizes = np.einsum("ij,ij->j", x, x)
    # Not a matrix product, whose last bits depend on the number of threads.
    squares = np.einsum("ip,ij->pj", -2 * x[:, probes], x)
    squares += sizes
    squares += sizes[probes, None]
    squares[np.arange(len(probes)), probes] = np.inf
    return squares


def _radius(x: Floats, y: Floats, share: float) -> float | None:
    """A distance within which that share of rows have neighbours with their target, and
    hardly any just beyond.
    """
    if len(x) < 2:
        return None
    rows = x.shape[1]
    probes, most = stream("copies").permutation(rows)[:_PROBES], min(_MOST_COPIES, rows // 8)
    found = _squared_distances(x, probes)
    near = np.partition(found, most, axis=1)[:, : most + 1]
    pairs = np.sort(near, axis=None).searchsorted(_RADII**2)
    paired = np.sort(near.min(1)).searchsorted(_RADII**2)
    crowded = np.sort(near[:, most]).searchsorted(_RADII**2)
    enough = (paired >= share * len(probes)) & (crowded <= len(probes) / 4)
    growth = np.where(enough[:-2], pairs[2:] / np.maximum(pairs[:-2], 1), np.inf)
    if growth[best := growth.argmin()] > 1.25:
        return None
    draw, radius = stream("copies"), float(_RADII[best])
    ours, theirs = np.nonzero(found < radius**2)
    if not _agree(y[probes[ours]], y[theirs]):
        return None
    shuffled = (_squared_distances(draw.permuted(x, axis=1), probes) for _ in range(4))
    chance = np.mean([np.count_nonzero(squares < radius**2) for squares in shuffled])
    return radius if 20 * chance < pairs[best] else None


def _linked(x: Floats, radius: float) -> Ints:
    """For each row, the first that a chain of steps within `radius` leads to."""
    # Importing these takes longer than most tables do.
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    points, place = np.unique(x, axis=0, return_inverse=True)
    distances, others = KDTree(points).query(points, 8, eps=1, distance_upper_bound=1.25 * radius)
    linked = np.isfinite(distances)
    edges = np.ones(linked.sum()), (linked.nonzero()[0], others[linked])
    sets = connected_components(coo_array(edges, (len(points),) * 2), directed=False)[1]
    return first_equal(sets[place.ravel()])
