"""A client's baseline hazard and survival curve, coarse enough to show nobody's time.

`people` numbers each row's person, and no figure rests on fewer than `fewest` of them.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from unalike.core.outcomes import Outcomes
from unalike.learners.regression.partial_likelihood import Floats, RiskSets

Ints = NDArray[np.int64]

STEPS = 50
_MOST_POINTS = 200


class BaselineHazard(NamedTuple):
    """The cumulative hazard of a row whose relative risk is 1. It is straight between points."""

    time: list[float]
    hazard: list[float]

    def risk(self, scores: Floats, horizon: float) -> Floats:
        """The chance of an event by then, for rows with these log relative hazards."""
        with np.errstate(over="ignore", divide="ignore"):
            return -np.expm1(-np.exp(scores + np.log(np.interp(horizon, self.time, self.hazard))))


def estimate_baseline(
    scores: Floats, outcomes: Outcomes[Floats], people: Ints, fewest: int
) -> BaselineHazard | None:
    """None if too few people had an event.

    A point is the mean time and the mean hazard of people whose events are neighbours. The last
    is that of the people without an event who were followed longest.
    """
    time, event = outcomes.target, outcomes.event > 0
    first = _pick_first(np.flatnonzero(event), time, people)
    if len(first) < fewest:
        return None
    ties = np.unique(time[first], return_counts=True)[1]
    ends = ties.cumsum()[_close_runs(ties, max(fewest, len(first) // _MOST_POINTS))]
    groups = np.split(first, ends[:-1])
    spared = np.flatnonzero(~np.isin(people, people[event]))
    longest = _pick_first(spared, -time, people)[:fewest]
    if len(longest) == fewest and time[longest].mean() > time[groups[-1]].mean():
        groups.append(longest)
    hazard = RiskSets(outcomes).cumulative_hazard(scores)
    times = [float(f"{time[own].mean():.4g}") for own in groups]
    hazards = np.maximum.accumulate([hazard[own].mean() for own in groups]) * np.exp(-scores.max())
    points = {0.0: 0.0} | dict(zip(times, hazards.tolist()))
    return BaselineHazard(list(points), list(points.values()))


def measure_follow_up(time: Floats) -> float:
    """The mean of the longest quarter of the times, or of the longest ten if those are more."""
    return float(np.sort(time)[-max(len(time) // 4, 10) :].mean()) if len(time) else 0.0


def choose_grid(follow_up: float) -> Floats:
    """`STEPS` round steps from 0, of which that follow-up takes half at most."""
    rough = (follow_up or 1) / (STEPS / 2)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(size * unit for size in (1, 2, 5, 10) if size * unit >= rough)
    return np.array([float(f"{step * place:.6g}") for place in range(STEPS + 1)])


class LifeTable(NamedTuple):
    """At each time of a grid: Kaplan and Meier's estimate, and two counts of people.

    Those are the people still at risk, and those with an event so far. Events at time 0 count in
    the first step.
    """

    survival: Floats
    at_risk: Floats
    events: Floats

    @classmethod
    def of(cls, outcomes: Outcomes[Floats], people: Ints, grid: Floats) -> Self:
        time, event, weight = outcomes.target, outcomes.event > 0, outcomes.weight
        times, places = np.unique(time, return_inverse=True)
        exposed = np.bincount(places, weight)[::-1].cumsum()[::-1]
        survival = np.r_[1, np.cumprod(1 - np.bincount(places, weight * event) / exposed)].clip(0)
        followed = time[_pick_first(np.arange(len(time)), -time, people)][::-1]
        first, ends = time[_pick_first(np.flatnonzero(event), time, people)], np.r_[-1, grid[1:]]
        at_risk = len(followed) - followed.searchsorted(grid)
        counts = np.array([at_risk, np.searchsorted(first, ends, "right")], np.float64)
        return cls(survival[times.searchsorted(ends, "right")], *counts)

    @classmethod
    def join(cls, sums: Floats) -> Self:
        """From the total of the clients' `to_sums`. A step's survival is the mean of theirs."""
        exposed, survivors, at_risk, events = sums
        steps = np.divide(survivors, exposed, out=np.ones(len(exposed)), where=exposed > 0)
        return cls(steps.cumprod(), at_risk, events.cumsum())

    def to_sums(self, weight: float) -> Floats:
        """As (4, times), for a client whose people have this mean weight."""
        before = np.r_[1, self.survival[:-1]]
        steps = np.divide(self.survival, before, out=np.zeros(len(before)), where=before > 0)
        exposed = weight * np.r_[0, self.at_risk[:-1]] * np.isfinite(steps)
        sums = exposed, exposed * steps, self.at_risk, np.diff(self.events, prepend=0)
        return np.nan_to_num(np.stack(sums))

    def coarsen(self, fewest: int) -> list[int]:
        """The times that may be shown: between two, none or enough people had an event."""
        followed = np.flatnonzero(self.at_risk >= fewest)
        if not (end := int(followed.max(initial=0))):
            return []
        # A hair less, since the counts of smoothed tables are not whole.
        kept = [0, *_close_runs(np.diff(self.events[: end + 1], prepend=0), fewest - 1e-6)]
        if self.survival[kept[-1]] == self.survival[end]:
            return sorted({*kept, end})
        return [*kept[:-1], end] if len(kept) > 1 else []

    def smooth(self, fewest: int) -> Self:
        """Straight between the times that may be shown, and so telling no more than those."""
        places, kept = np.arange(len(self.survival)), self.coarsen(fewest)
        if not kept:
            return type(self)(*np.zeros((3, len(places))))
        at_risk = self.at_risk[kept] // fewest * fewest
        return type(self)(
            np.interp(places, kept, self.survival[kept], right=np.nan),
            np.interp(places, kept, at_risk, right=0),
            np.interp(places, kept, self.events[kept]),
        )

    def to_curve(self, grid: Floats, fewest: int) -> dict[str, list[float]] | None:
        """As the results have it. People at risk are rounded down to a multiple of `fewest`."""
        if not (kept := self.coarsen(fewest)):
            return None
        return {
            "time": grid[kept].tolist(),
            "survival": self.survival[kept].round(4).tolist(),
            "at_risk": (self.at_risk[kept] // fewest * fewest).astype(np.int64).tolist(),
        }


def _pick_first(rows: Ints, key: Floats, people: Ints) -> Ints:
    """Of `rows`, each person's with the lowest `key`, in the order of that."""
    rows = rows[np.argsort(key[rows], kind="stable")]
    return rows[np.sort(np.unique(people[rows], return_index=True)[1])]


def _close_runs(counts: Ints | Floats, size: float) -> list[int]:
    """The places at which runs of neighbours end, each as soon as it has `size` in all."""
    running, ends, done = counts.cumsum(), [], 0
    while (end := int(running.searchsorted(done + size))) < len(counts):
        ends.append(end)
        done = running[end]
    return ends
