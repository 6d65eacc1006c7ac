"""What an attack's hits and misses show. `miss` is the chance that an interval is wrong."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import beta, norm

from unalike.core.metrics import Array, placements


def least_share(hits: ArrayLike, count: int, miss: float) -> Array:
    """The one-sided bound of Clopper and Pearson."""
    hits = np.asarray(hits)
    return np.where(hits > 0, beta.ppf(miss, np.maximum(hits, 1), count - hits + 1), 0.0)


def most_share(hits: ArrayLike, count: int, miss: float) -> Array:
    return 1 - least_share(count - np.asarray(hits), count, miss)


def gap(ours: Array, theirs: Array, miss: float) -> tuple[float, list[float]]:
    """How much more often `ours` are true than `theirs`, and an interval for that."""

    def least(one: Array, other: Array) -> float:
        low = least_share(one.sum(), len(one), miss / 4)
        return float(low - most_share(other.sum(), len(other), miss / 4))

    return float(ours.mean() - theirs.mean()), [least(ours, theirs), -least(theirs, ours)]


def least_epsilon(
    caught: ArrayLike, accused: ArrayLike, count: int, delta: float, miss: float
) -> Array:
    """For an attack that `caught` so many of `count` members, and `accused` so many others.

    Under (epsilon, delta), no rate of true answers exceeds e^epsilon times the false one + delta.
    """
    true, false = least_share(caught, count, miss / 2), most_share(accused, count, miss / 2)
    ratio = np.maximum((true - delta) / false, (1 - false - delta) / (1 - true))
    return np.log(np.maximum(ratio, 1))


def auc(ours: Array, theirs: Array, miss: float) -> tuple[float, list[float]]:
    """The chance that one of `ours` is above one of `theirs`, and DeLong's interval."""
    above, below = placements(ours, theirs)
    variance = above.var(ddof=1) / len(ours) + below.var(ddof=1) / len(theirs)
    value, reach = float(above.mean()), float(norm.isf(miss / 2) * np.sqrt(variance))
    return value, [max(value - reach, 0.0), min(value + reach, 1.0)]
