"""Rows that are near copies of one another, as one person's are, where no column says so."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unalike.core.seeds import stream
from unalike.data.table.cells import Cells
from unalike.data.table.parsing import NUMBER, Floats
from unalike.data.table.table import Ints
from unalike.disclosure.persons import first_equal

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


@dataclass(frozen=True)
class Copies:
    """`first` has, for each of one client's `rows`, the place of the first that it is a copy of.

    They match in `columns`.
    """

    rows: Ints
    first: Ints
    columns: list[str]

    def may_be_profiles(self, cells: Cells, elsewhere: Ints) -> bool:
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


def find_copies(
    cells: Cells, target: str, inputs: Sequence[str], rows: Ints, share: float
) -> Copies | None:
    """Among one client's rows, if that `share` have an exact copy, or most have a near one.

    Rows are copies if they lie far closer to each other than to any other row, chance does not
    explain that, and their targets agree. In a table with few distinct rows, chance does.
    """
    if len(rows) < _FEWEST_ROWS:
        return None
    inputs = inputs[:: (len(inputs) - 1) // _MOST_COLUMNS + 1]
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
