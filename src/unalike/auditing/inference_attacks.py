"""Membership and attribute inference. `miss` is the chance that an interval is wrong."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.stats import beta, norm

from unalike.auditing.targets import FEWEST, AttackTarget, MatchedRows
from unalike.core.metrics import Array, placements
from unalike.data.encoding.encoding import Encoding, TableInputs

_FEWEST_OF_A_CLASS, _THRESHOLDS = 10, 200
_MOST_COLUMNS, _MOST_PAIRS, _MOST_VALUES = 32, 2000, 1 << 24


def infer_membership(
    fits: Array, classes: NDArray[np.int64], delta: float, miss: float
) -> dict[str, Any]:
    """A model fits its training rows better than others (Yeom et al., 2018).

    `fits` has a member's and another row's for each pair, in random order. The first half
    sets the attack up, and the second alone measures it.
    """
    half = len(fits) // 2
    scores = _calibrate(fits, classes, half)
    practice, trial = scores[:half], scores[half:]
    cuts = np.quantile(practice, np.linspace(0, 1, _THRESHOLDS))
    caught, accused = (practice[:, :, None] > cuts).sum(0)
    # The most telling answers are rare and sure ones, so epsilon has a threshold of its own.
    widest = trial > cuts[np.argmax(caught - accused)]
    surest = trial > cuts[np.argmax(least_epsilon(caught, accused, half, delta, miss))]
    area, area_interval = auc(trial[:, 0], trial[:, 1], miss)
    advantage, interval = compare_shares(widest[:, 0], widest[:, 1], miss)
    caught, accused = surest.sum(0)
    return {
        "pairs": len(trial),
        "auc": area,
        "auc_interval": area_interval,
        "advantage": advantage,
        "advantage_interval": interval,
        "epsilon_at_least": float(least_epsilon(caught, accused, len(trial), delta, miss)),
    }


def _calibrate(fits: Array, classes: NDArray[np.int64], half: int) -> Array:
    """Against held-out rows of the same class, since some classes are easy for every model."""
    usual = fits[:half, 1]
    scores = (fits - usual.mean()) / (usual.std() or 1)
    for label in np.unique(classes):
        if len(own := usual[classes[:half] == label]) >= _FEWEST_OF_A_CLASS:
            scores[classes == label] = (fits[classes == label] - own.mean()) / (own.std() or 1)
    return scores


def infer_attributes(
    target: AttackTarget,
    pairs: MatchedRows,
    encoding: Encoding,
    draw: np.random.Generator,
    miss: float,
) -> list[dict[str, Any]]:
    """Which of two values does a row have in a column, given its label and all the rest?

    A model that has learned anything answers better than chance for any row. Only the excess on
    training rows is a leak. The largest comes first, and the intervals hold together.
    """
    if not (columns := _columns(encoding)[:_MOST_COLUMNS]):
        return []
    size = 2 * (1 + len(columns)) * math.prod(encoding.task.shape)
    pairs = pairs.first(min(_MOST_PAIRS, max(_MOST_VALUES // size, FEWEST)))
    x = pairs.x
    # Members and held-out rows get their wrong values from the same rows.
    donors = x[draw.integers(len(x), size=len(x)), draw.integers(2, size=len(x))].unsqueeze(1)
    versions = x.unsqueeze(2).repeat(1, 1, 1 + len(columns), 1)
    for number, (_, place) in enumerate(columns, 1):
        versions[:, :, number, place] = donors[:, :, place]
    fits, found = pairs.measure_fit(target, versions), []
    for number, (name, _) in enumerate(columns, 1):
        asked = torch.any(versions[:, :, number] != x, dim=2).numpy()
        if asked.sum(0).min() < FEWEST:
            continue
        lead = fits[:, :, 0] - fits[:, :, number]
        right = np.where(lead == 0, draw.random(lead.shape) < 0.5, lead > 0)
        members, others = (right[asked[:, side], side] for side in (0, 1))
        excess, interval = compare_shares(members, others, miss / len(columns))
        shares = {"members": float(members.mean()), "held_out": float(others.mean())}
        found.append({"column": name, **shares, "excess": excess, "excess_interval": interval})
    return sorted(found, key=lambda own: -own["excess"])


def _columns(encoding: Encoding) -> list[tuple[str, slice]]:
    if isinstance(features := encoding.features, TableInputs):
        return [(column.name, place) for column, place in features.placed]
    count = features.shape[0] if len(features.shape) == 1 else 0
    return [(f"input {i}", slice(i, i + 1)) for i in range(count)]


def least_share(hits: ArrayLike, count: int, miss: float) -> Array:
    """The one-sided bound of Clopper and Pearson."""
    hits = np.asarray(hits)
    return np.where(hits > 0, beta.ppf(miss, np.maximum(hits, 1), count - hits + 1), 0.0)


def most_share(hits: ArrayLike, count: int, miss: float) -> Array:
    return 1 - least_share(count - np.asarray(hits), count, miss)


def compare_shares(ours: Array, theirs: Array, miss: float) -> tuple[float, list[float]]:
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
    value, margin = float(above.mean()), float(norm.isf(miss / 2) * np.sqrt(variance))
    return value, [max(value - margin, 0.0), min(value + margin, 1.0)]
