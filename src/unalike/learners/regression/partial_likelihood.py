"""Cox's partial likelihood for one stratum, with Efron's ties (Efron, 1977).

The rows are sorted once. All else is running sums and products of n by p arrays.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unalike.core.outcomes import Outcomes

Floats = NDArray[np.float64]

# Below the highest of a stratum. Further down, a late risk set's total could round to zero.
_LOWEST_LOG_HAZARD = -300.0


class _Steps(NamedTuple):
    """For each event, the total hazard of those at risk, and their mean row weighted by hazard."""

    hazard: Floats
    total: Floats
    mean: Floats


class RiskSets:
    """Who is at risk at each event. Whoever is censored at the time of an event still is.

    Of d tied events, the k-th sees k/d of their hazard removed, and has their mean weight.
    Without `efron` it sees none removed, which is Breslow's way. A `factor` has a number for each
    event, in order of time, that multiplies its term.
    """

    def __init__(self, outcomes: Outcomes[Floats], efron: bool = True) -> None:
        time, self._weight = outcomes.target, outcomes.weight
        self._order = np.argsort(time, kind="stable")
        self._events = self._order[outcomes.event[self._order] > 0]
        times, self._first, self._tie, self._ties = np.unique(
            time[self._events], return_index=True, return_inverse=True, return_counts=True
        )
        self._starts = np.searchsorted(time[self._order], times)
        self._lived = np.searchsorted(times, time, side="right")
        earlier = np.arange(len(self._tie)) - self._first[self._tie]
        self._removed = efron * earlier / self._ties[self._tie]
        self._share = (self._sum_ties(self._weight[self._events]) / self._ties)[self._tie]

    @property
    def ranks(self) -> Floats:
        """For each event, the share of the events before it less a half. Their mean is 0."""
        each = self._sum_ties(self._share)
        return ((each.cumsum() - each / 2) / (each.sum() or 1) - 0.5)[self._tie]

    def log_likelihood(self, scores: Floats) -> float:
        """`scores` are log hazards."""
        scores = _lowered(scores)
        total = self._sum_at_risk(self._weight * np.exp(scores))
        return float((self._weight * scores)[self._events].sum() - self._share @ np.log(total))

    def derivatives(
        self, x: Floats, scores: Floats, factor: Floats | float = 1.0
    ) -> tuple[Floats, Floats]:
        """The gradient and the information, for coefficients of `x`.

        The gradient is the sum of the Schoenfeld residuals.
        """
        steps, share = self._weigh(x, scores), self._share * factor
        gradient = (self._weight[self._events] * factor) @ x[self._events] - share @ steps.mean
        expected = steps.hazard * self._sum_lived(share / steps.total, self._removed)
        return gradient, (x.T * expected) @ x - (steps.mean.T * share) @ steps.mean

    def residuals(self, x: Floats, scores: Floats, factor: Floats | float = 1.0) -> Floats:
        """Each row's part of the gradient (Lin and Wei, 1989)."""
        steps, share = self._weigh(x, scores), self._share * factor
        jump = share / steps.total
        found = self._sum_lived(jump[:, None] * steps.mean, self._removed)
        found -= x * self._sum_lived(jump, self._removed)[:, None]
        found *= steps.hazard[:, None]
        mean = (self._sum_ties(steps.mean) / self._ties[:, None])[self._tie]
        weight = self._weight[self._events] * factor
        found[self._events] += weight[:, None] * (x[self._events] - mean)
        return found

    def cumulative_hazard(self, scores: Floats) -> Floats:
        """At each row's time, that of a row whose score is the highest of `scores`."""
        total = self._sum_at_risk(self._weight * np.exp(_lowered(scores)))
        return self._sum_lived(self._share / total, np.zeros(len(total)))

    def _weigh(self, x: Floats, scores: Floats) -> _Steps:
        hazard = self._weight * np.exp(_lowered(scores))
        total = self._sum_at_risk(hazard)
        return _Steps(hazard, total, self._sum_at_risk(hazard[:, None] * x) / total[:, None])

    def _sum_ties(self, by_event: Floats) -> Floats:
        return np.add.reduceat(by_event, self._first)

    def _sum_at_risk(self, by_row: Floats) -> Floats:
        """For each event, over the rows at risk."""
        between = np.add.reduceat(by_row[self._order], self._starts)
        at_risk, tied = between[::-1].cumsum(0)[::-1], self._sum_ties(by_row[self._events])
        return at_risk[self._tie] - (tied[self._tie].T * self._removed).T

    def _sum_lived(self, by_event: Floats, removed: Floats) -> Floats:
        """For each row, over the events at which it was at risk."""
        running = np.insert(self._sum_ties(by_event).cumsum(0), 0, 0, axis=0)
        found: Floats = running[self._lived]
        found[self._events] -= self._sum_ties((by_event.T * removed).T)[self._tie]
        return found


def _lowered(scores: Floats) -> Floats:
    return np.maximum(scores - scores.max(initial=-np.inf), _LOWEST_LOG_HAZARD)
