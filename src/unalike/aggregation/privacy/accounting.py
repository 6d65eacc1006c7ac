"""What noised releases cost together, by Opacus's analysis of Rényi differential privacy.

Two data sets are neighbours if one is the other with one unit, a row or a client, added.
"""

import logging
import math
import warnings
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

from unalike.core.errors import InputError

ORDERS = (*(1 + tenths / 10 for tenths in range(1, 100)), *range(11, 64), 128, 256, 512, 1024)
"""The defaults of Google's dp-accounting, so that anyone can check a figure with it. Opacus's
binomial coefficients overflow soon after the last."""

_LEAST_NOISE, _MOST_NOISE = 2.0**-6, 2.0**24
_PRECISION = 1.001


class Release(NamedTuple):
    """The Gaussian mechanism on a Poisson sample at `rate`, `count` times.

    `noise` is the standard deviation over the sensitivity.
    """

    noise: float
    rate: float
    count: int = 1  # type: ignore[assignment]


def require_opacus() -> None:
    """Raise InputError unless Opacus is installed. Call this before importing from it."""
    _analysis()


def merge_releases(releases: Iterable[Release]) -> list[Release]:
    """One release for each noise and rate, in the order of their first use."""
    counts: Counter[tuple[float, float]] = Counter()
    for noise, rate, count in releases:
        if not (0 <= noise < math.inf and 0 <= rate <= 1 and 0 <= count == int(count)):
            raise ValueError(f"{Release(noise, rate, count)} is not a possible release")
        counts[float(noise), float(rate)] += int(count)
    return [Release(*kind, count) for kind, count in counts.items() if count]


def epsilon_of(releases: Iterable[Release], delta: float) -> float:
    """The epsilon of all `releases` together. It is infinite if one has no noise."""
    if not 0 < delta < 1:
        raise InputError(f"delta is {delta:g}. Give a number between 0 and 1, such as 1e-5.")
    return _epsilon(tuple(release for release in merge_releases(releases) if release.rate), delta)


def noise_for(
    epsilon: float, delta: float, rate: float, count: int, beside: Sequence[Release] = ()
) -> float:
    """The least noise, to 0.1%, that keeps `count` releases and those `beside` within `epsilon`."""
    return _search_noise(epsilon, delta, rate, count, tuple(beside))


@lru_cache(maxsize=1 << 14)
def _search_noise(
    epsilon: float, delta: float, rate: float, count: int, beside: tuple[Release, ...]
) -> float:
    def cost(noise: float) -> float:
        return epsilon_of([*beside, Release(noise, rate, count)], delta)

    # The search starts from 1, since the analysis is slow at absurd noises.
    low = high = 1.0
    while not cost(high) <= epsilon:
        if high >= _MOST_NOISE:
            raise InputError(
                f"No noise keeps the run within epsilon {epsilon:g} at delta {delta:g}: the least "
                f"that can be shown is {cost(high):.3g}. Raise epsilon or delta."
            )
        low, high = high, 2 * high
    while low > _LEAST_NOISE and cost(low) <= epsilon:
        low, high = low / 2, low
    while high > low * _PRECISION:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if cost(middle) <= epsilon else (middle, high)
    return high


@lru_cache(maxsize=1 << 14)
def _epsilon(releases: tuple[Release, ...], delta: float) -> float:
    if not releases:
        return 0.0
    if not all(release.noise for release in releases):
        return math.inf

    @cache
    def at(index: int) -> float:
        order = float(ORDERS[index])
        total = math.fsum(count * _divergence(*kind, order) for *kind, count in releases)
        return float(_analysis().get_privacy_spent(orders=order, rdp=total, delta=delta)[0])

    # Every order gives a true bound. The bound is a convex function over a linear one, so it falls
    # and then rises, and bisection finds the best at a tenth of the cost of trying them all.
    with warnings.catch_warnings(action="ignore"):
        best = bisect_left(range(len(ORDERS) - 1), True, key=lambda i: at(i) <= at(i + 1))
        return max(at(best), 0.0)


@lru_cache(maxsize=1 << 16)
def _divergence(noise: float, rate: float, order: float) -> float:
    found = _analysis().compute_rdp(q=rate, noise_multiplier=noise, steps=1, orders=order)
    return math.inf if math.isnan(found) else max(float(found), 0.0)


@cache
def _analysis() -> Any:
    handlers = list(logging.root.handlers)
    try:
        from opacus.accountants.analysis import rdp
    except ImportError:
        raise InputError(
            "Differential privacy needs Opacus. Install it: pip install 'unalike[privacy]'."
        ) from None
    finally:
        # Importing Opacus configures the root logger, which is the application's to configure.
        logging.root.handlers[:] = handlers
    return rdp
