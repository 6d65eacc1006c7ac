"""Which clients gain or lose, with few false claims among them.

A client's own rows decide first, by Benjamini and Hochberg's rule. The rest may lean on the other
clients, as in a random-effects meta-analysis that allows for clients which do not share the effect.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import logsumexp, ndtr, stdtr

from unalike.core.metrics import Array
from unalike.core.results import CANNOT_TELL, GAINS, LOSES
from unalike.study.evaluation.paired import Gain

_TAIL, _FALSE_CLAIMS, _Z = 0.025, 0.045, 1.96
# The share of clients that have none of the common effect is one of these, each as likely.
_EXCEPTIONS = np.array([0.1, 0.15, 0.25, 0.5])
# Under the least of those, so that a client's own rows must speak for its verdict too.
_MOST_RISK = 0.09
_FEWEST_TO_LEAN, _MOST_FITTED, _MOST_POINTS = 5, 1000, 300
# Standard errors in an effect that is found four times in five.
_POWERED, _MOST_GROWTH = 2.8, 100


def judge_clients(
    gains: Sequence[Gain | None], rows: Sequence[int], among: int
) -> list[dict[str, Any]]:
    """Each client's `verdict`, whether that is `borrowed`, and the further test `rows_needed`.

    These may be only some `among` all clients.
    """
    unsure: dict[str, Any] = {"verdict": CANNOT_TELL, "borrowed": False, "rows_needed": None}
    found = [dict(unsure) for _ in gains]
    known = {i: own for i, own in enumerate(gains) if own is not None and own.half_width()}
    if not known:
        return found
    value, variance, adjustment, degrees = np.array(
        [(own.value, own.variance, own.adjustment, own.degrees) for own in known.values()]
    ).T
    tails = stdtr(degrees, -np.abs(value) / np.sqrt(variance + adjustment))
    family = len(known) + among - len(gains)
    above, below = (_discoveries(np.where(s * value > 0, tails, 1), family) for s in (1, -1))
    errors = np.array([own.half_width() for own in known.values()]) / _Z
    leaning, expected = np.zeros(len(value)), value
    # Series may all err together, and then say nothing of each other.
    if len(known) >= _FEWEST_TO_LEAN and not any(own.blocks for own in known.values()):
        leaning, expected = _borrowed(value, errors)
    for i, own, leans, size, error in zip(known, above - below, leaning, expected, errors):
        if sign := own or leans:
            found[i] |= {"verdict": GAINS if sign > 0 else LOSES, "borrowed": not own}
        elif _POWERED * error < abs(size) * math.sqrt(_MOST_GROWTH):
            more = rows[i] * max((_POWERED * error / size) ** 2 - 1, 0.5)
            found[i]["rows_needed"] = math.ceil(float(f"{more:.2g}"))
    return found


def _discoveries(tails: Array, family: int) -> Array:
    ranked = np.sort(tails)
    passing = ranked[ranked <= _TAIL * np.arange(1, len(ranked) + 1) / family]
    return (tails <= passing.max(initial=-1)).astype(np.int64)


def _borrowed(value: Array, errors: Array) -> tuple[Array, Array]:
    """The sign that may be claimed for each client, or 0, and its expected gain.

    A client's true gain is normal about a common mean, or else it is an exception and has none.
    """
    some = slice(None, None, -(-len(value) // _MOST_FITTED))
    mean, spread, exceptions, weight = _posterior(value[some], errors[some])
    sign = 1 if weight @ mean > 0 else -1
    right, expected = np.zeros(len(value)), np.zeros(len(value))
    for start in range(0, len(value), _MOST_FITTED):
        block = slice(start, start + _MOST_FITTED)
        seen, noise = value[block], errors[block] ** 2
        usual = (1 - exceptions[:, None]) * _density(
            seen, mean[:, None], noise + spread[:, None] ** 2
        )
        usual /= usual + exceptions[:, None] * _density(seen, 0.0, noise)
        pull = spread[:, None] ** 2 / (spread[:, None] ** 2 + noise)
        centre = mean[:, None] + pull * (seen - mean[:, None])
        right[block] = weight @ (usual * ndtr(sign * centre / np.sqrt(pull * noise)))
        expected[block] = weight @ (usual * centre)
    wrong = np.sort(1 - right)
    bearable = (wrong.cumsum() <= _FALSE_CLAIMS * np.arange(1, len(wrong) + 1)) & (
        wrong <= _MOST_RISK
    )
    claimed = (1 - right <= wrong[bearable].max(initial=-1)) & (sign * value > 0)
    return sign * claimed * (weight @ (sign * mean > 0) > 1 - _TAIL / 2), expected


def _posterior(value: Array, errors: Array) -> tuple[Array, Array, Array, Array]:
    """The likeliest points of a grid of means, spreads and shares of exceptions, with weights."""
    scale = max(float(np.std(value)), float(np.median(errors)))
    means = np.median(value) + scale * np.sinh(np.linspace(-3, 3, 49)) / 4
    spreads = scale * np.linspace(0.04, 1.4, 12) ** 2
    mean, spread = (own.ravel() for own in np.meshgrid(means, spreads))
    # Flat priors, so each point counts by the size of its cell.
    cells = np.log(np.outer(np.gradient(spreads), np.gradient(means)).ravel())
    usual = _density(value, mean[:, None], errors**2 + spread[:, None] ** 2)
    none = _density(value, 0.0, errors**2)
    logs = np.concatenate([cells + np.log((1 - e) * usual + e * none).sum(1) for e in _EXCEPTIONS])
    best = np.argsort(-logs)[: _MOST_POINTS if len(value) > 100 else None]
    share, point = np.divmod(best, len(mean))
    return (
        mean[point],
        spread[point],
        _EXCEPTIONS[share],
        np.exp(logs[best] - logsumexp(logs[best])),
    )


def _density(value: Array, mean: Array | float, variance: Array) -> Array:
    """The normal one but for a constant, and never quite 0."""
    return np.exp(-np.minimum((value - mean) ** 2 / variance, 600) / 2) / np.sqrt(variance)
