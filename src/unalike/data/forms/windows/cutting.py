"""Stretches of rows that follow one another in time, and the windows that fit in them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from unalike.core.errors import InputError
from unalike.data.splitting.assignment import read_times
from unalike.data.table import limits
from unalike.data.table.cells import Cells
from unalike.data.table.parsing import Floats
from unalike.data.table.table import Ints

Marks = NDArray[np.bool_]


@dataclass(frozen=True)
class Timeline:
    """`rows` series after series, each in the order of time. `fresh` marks where a stretch starts.

    `pauses` are the rows that come after one.
    """

    rows: Ints
    fresh: Marks
    pauses: Ints

    @classmethod
    def of(cls, cells: Cells, time: str, rows: Ints, series: Sequence[Ints], pause: float) -> Self:
        """Each of `series` has a code for every row of the table. Equal codes make a series."""
        times = read_times(cells, time, rows, "data.windows")
        rows = rows[np.lexsort([times[rows], *(codes[rows] for codes in reversed(series))])]
        fresh = changes(rows, series)
        steps = np.diff(times[rows], prepend=np.nan)
        if len(again := np.flatnonzero(~fresh & (steps == 0))):
            first, second = sorted(rows[again[0] - 1 : again[0] + 1].tolist())
            raise InputError(
                f"{cells.describe(time, second)}, as at {cells.table.place(first)}, so their order "
                "is in doubt. If they are of two series, name the column that says which in "
                "data.windows.series. Otherwise use a finer time, or a count of the rows."
            )
        paused = np.zeros_like(fresh)
        for start, stop in pairwise([*np.flatnonzero(fresh).tolist(), len(rows)]):
            if len(own := steps[start + 1 : stop]):
                # The lower median is a step that occurs. Rounding must not decide a tie.
                usual = np.quantile(own, 0.5, method="lower")
                paused[start + 1 : stop] = own > pause * usual * (1 - 1e-3)
        return cls(rows, fresh | paused, rows[paused])

    def parted(self, codes: Sequence[Ints]) -> "Timeline":
        """A stretch also ends wherever one of these changes."""
        return Timeline(self.rows, self.fresh | changes(self.rows, codes), self.pauses)

    @property
    def ages(self) -> Ints:
        """For each place, how many rows of its stretch come before it."""
        places = np.arange(len(self.rows))
        return places - np.maximum.accumulate(places * self.fresh)

    def ends(self, labelled: Marks, length: int, strides: Ints) -> Ints:
        """The places at which whole windows end: at labelled rows, as early as strides allow."""
        possible = np.flatnonzero(labelled & (self.ages >= length - 1))
        stretch = np.cumsum(self.fresh)[possible]
        following = np.minimum(
            possible.searchsorted(possible + strides[possible]),
            stretch.searchsorted(stretch, "right"),
        )
        chosen, at = [], 0
        while at < len(possible):
            chosen.append(at)
            at = following[at]
        return possible[chosen]

    def windows(self, values: Floats, ends: Ints, length: int) -> Floats:
        """As (ends, channels, length). A stretch's first row stands in for those before it."""
        advice = "Raise data.windows.stride, or give fewer rows."
        cells = len(ends) * length * values.shape[1]
        limits.check(cells, limits.CELLS // 8, "The set of windows", "values", advice)
        places = ends[:, None] - np.minimum(np.arange(length)[::-1], self.ages[ends, None])
        return values[places].transpose(0, 2, 1)


def changes(rows: Ints, codes: Sequence[Ints]) -> Marks:
    """Whether each row is the first, or differs from the one before in some code."""
    changed = np.arange(len(rows)) == 0
    for own in codes:
        changed[1:] |= np.diff(own[rows]) != 0
    return changed
