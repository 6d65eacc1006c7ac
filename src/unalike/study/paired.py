"""The gain of one model over another on the same test rows, with a 95% interval.

The interval allows for the draw of test rows. It does not allow for the seed of training.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from unalike.core.metrics import Array, Metric


@dataclass(frozen=True)
class Gain:
    """`parts` are independent shares of the variance, each with its degrees of freedom."""

    value: float
    parts: Sequence[tuple[float, float]] | None

    @property
    def interval(self) -> list[float] | None:
        """None where the rows are too few to show any spread."""
        if self.parts is None:
            return None
        variance = sum(part for part, _ in self.parts)
        if variance == 0:
            return [self.value, self.value]
        # Welch and Satterthwaite's degrees of freedom.
        freedom = 1 / sum((part / variance) ** 2 / degrees for part, degrees in self.parts)
        reach = float(stdtrit(freedom, 0.975)) * math.sqrt(variance)
        return [self.value - reach, self.value + reach]


def gain(
    metric: Metric, ours: Array, theirs: Array, y: Array, cautious: bool = True
) -> Gain | None:
    """Positive where `ours` is better. None where either score is undefined.

    A few rows on which two models happen to agree do not show that they always do. So for shares
    (accuracy, AUC) a `cautious` interval adds half a row that favours each (Agresti and Min, 2005).
    """
    mine, other = metric.score(ours, y), metric.score(theirs, y)
    if mine is None or other is None:
        return None
    value = metric.sign * (mine - other) + 0.0
    groups = [a - b for a, b in zip(metric.terms(ours, y), metric.terms(theirs, y))]
    if min(map(len, groups)) < 2:
        return Gain(value, None)
    # A difference of roots is the difference of their squares, over their sum.
    scale = (mine + other if metric.root else 1.0) or 1.0
    parts = []
    for differences in groups:
        count = len(differences)
        squares = float(np.square(differences - differences.mean()).sum())
        if cautious and metric.higher_is_better:
            squares += 1.0 if count == min(map(len, groups)) else 0.0
        parts.append((squares / (count * (count - 1) * scale**2), count - 1.0))
    return Gain(value, parts)


def weighted(gains: Sequence[Gain], weights: Sequence[int]) -> Gain:
    """The weighted mean over clients, whose test rows are independent."""
    shares = np.divide(weights, sum(weights)).tolist()
    value = sum(share * each.value for share, each in zip(shares, gains))
    if all(each.parts is None for each in gains):
        return Gain(value, None)
    parts = []
    for share, each in zip(shares, gains):
        # Where a client's spread is unknown, its one difference is the best guess at its size.
        for part, degrees in each.parts or [(each.value**2, 1.0)]:
            parts.append((share**2 * part, degrees))
    return Gain(value, parts)
