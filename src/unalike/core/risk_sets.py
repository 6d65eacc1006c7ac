"""Sums over risk sets, the rows still followed at a time, in n log n steps.

A row that is censored at the time of an event was at risk of it. Ties are Breslow's.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from unalike.core.outcomes import Outcomes

Array = NDArray[Any]

# Log hazards further below the largest would make a risk set's sum 0.
_WIDEST = 300.0


def _sum_risks(scores: Array, outcomes: Outcomes[Array]) -> tuple[Array, Array, Array]:
    """Each row's hazard up to a factor, the place of its time, and each time's weighted total."""
    hazard = np.exp(np.maximum(scores - scores.max(initial=-np.inf), -_WIDEST), dtype=np.float64)
    place = np.unique(outcomes.target, return_inverse=True)[1]
    return hazard, place, np.bincount(place, outcomes.weight * hazard)[::-1].cumsum()[::-1]


def expected_events(scores: Array, outcomes: Outcomes[Array], strata: Array | None = None) -> Array:
    """Each row's exp(score), times Breslow's baseline hazard summed up to the row's own time.

    The partial likelihood's gradient is that of a Poisson loss with these as the expected counts.
    Each of the `strata` has a baseline of its own.
    """
    if strata is not None:
        expected = np.zeros(len(scores))
        for own in split_strata(strata):
            expected[own] = expected_events(scores[own], Outcomes(*(c[own] for c in outcomes)))
        return expected
    hazard, place, at_risk = _sum_risks(scores, outcomes)
    return hazard * (np.bincount(place, outcomes.weight * outcomes.event) / at_risk).cumsum()[place]


def partial_losses(scores: Array, outcomes: Outcomes[Array], strata: Array | None = None) -> Array:
    """Minus the log of the chance that, of those at risk, this row had the event; 0 if censored.

    Times the weights, they add up to minus the log partial likelihood, but for a constant.
    """
    if strata is not None:
        losses = np.zeros(len(scores))
        for own in split_strata(strata):
            losses[own] = partial_losses(scores[own], Outcomes(*(c[own] for c in outcomes)))
        return losses
    hazard, place, at_risk = _sum_risks(scores, outcomes)
    return outcomes.event * np.log(np.maximum(at_risk[place] / (outcomes.weight * hazard), 1))


def split_strata(strata: Array) -> list[Array]:
    """The places of each one's rows, in order."""
    order = np.argsort(strata, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)


def count_concordant(scores: Array, outcomes: Outcomes[Array]) -> tuple[Array, Array]:
    """For each row, the weight of its pairs whose scores are in the right order, and of them all.

    A pair counts if one row is known to have had the event first, which should have the higher
    score. Equal scores count as half. As in a merge sort, each step pairs neighbouring blocks of
    times.
    """
    time, weight, _, event = outcomes
    moment = np.unique(time, return_inverse=True)[1]
    key = np.unique(2 * moment + (event == 0), return_inverse=True)[1]
    rank, size = np.unique(scores, return_inverse=True)[1], len(scores)
    right, pairs, order = np.zeros(size), np.zeros(size), np.arange(size)
    for bit in range(int(key.max(initial=0)).bit_length()):
        order = order[((key >> bit + 1) * size + rank)[order].argsort(kind="stable")]
        block, later = key[order] >> bit + 1, key[order] >> bit & 1
        ends = _find_runs(block)
        ties = _find_runs(block * size + rank[order])
        first, second = (weight * event)[order] * (1 - later), weight[order] * later
        firsts, seconds = (np.append(0, own.cumsum()) for own in (first, second))
        below = (seconds[ties[0]] + seconds[ties[1]]) / 2 - seconds[ends[0]]
        above = firsts[ends[1]] - (firsts[ties[0]] + firsts[ties[1]]) / 2
        right[order] += first * below + second * above
        pairs[order] += first * (seconds[ends[1]] - seconds[ends[0]])
        pairs[order] += second * (firsts[ends[1]] - firsts[ends[0]])
    return right, pairs


def _find_runs(values: Array) -> tuple[Array, Array]:
    """For each of some sorted values, where its equals start and end."""
    fresh = np.append(True, values[1:] != values[:-1])
    starts, run = np.append(np.flatnonzero(fresh), len(values)), fresh.cumsum()
    return starts[run - 1], starts[run]
