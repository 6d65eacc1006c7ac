"""Newton's method on a negative log likelihood, wherever its sums come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MOST_STEPS = 60
# A decrement is the square of a step's length in standard errors.
_SETTLED, _NEAR, _TRUSTED = 1e-10, 1e-4, 1e-3
# Where a likelihood has no maximum, each step is about 1 long, and gains 1/e of what the last did.
_FLAT, _SLOW, _RUNAWAY = 1e-6, 0.2, 0.02
# A column is a combination of others if they leave so little of it, or of the rows' whole weight.
_LEFT_OF_COLUMN, _LEFT_OF_MASS = 1e-11, 1e-13
_MOST_FACTOR = 3.0


class Derivatives(NamedTuple):
    """A negative log likelihood, with its first and second derivatives."""

    loss: float
    gradient: Array
    hessian: Array


class Likelihood(ABC):
    """Of one client's rows, as a function of the parameters that all clients share."""

    @abstractmethod
    def derive(self, theta: Array) -> Derivatives:
        """At these parameters."""

    @abstractmethod
    def score_rows(self, theta: Array) -> Array:
        """Each row's part in the gradient, as (rows, parameters), for the sandwich."""

    def sum_squared_scores(self, theta: Array, people: Array | None) -> Array:
        """The sandwich's meat: over people, or with None over rows."""
        scores = self.score_rows(theta)
        if people is not None and len(people):
            order = np.argsort(people, kind="stable")
            starts = np.flatnonzero(np.diff(people[order], prepend=people.min() - 1))
            scores = np.add.reduceat(scores[order], starts)
        return np.asarray(scores.T @ scores)


@dataclass(frozen=True)
class Objective:
    """What is minimised: `evaluate`, plus half of each parameter's `penalty` times its square.

    `evaluate` is also told whether this is likely to be its last call. The last `spreads`
    parameters are standard deviations. The rows have a total `weight`, of `unit` each on average.
    """

    evaluate: Callable[[Array, bool], Derivatives]
    penalty: Array
    weight: float
    unit: float
    spreads: int = 0
    quadratic: bool = False


class Solution(NamedTuple):
    """`loss` and `hessian` are from the last call, and only the Hessian has the penalty.

    Parameters that are not `free` are combinations of earlier ones, and stay where they started.
    `drift` is the direction in which the likelihood rises for ever, or zeros.
    """

    theta: Array
    loss: float
    hessian: Array
    free: Array
    drift: Array
    converged: bool


def minimise(objective: Objective, start: Array) -> Solution:
    """A step that raises the loss is cut back. The last call of `evaluate` was told so."""
    theta, free, penalty = start, np.zeros(0, np.bool_), objective.penalty
    step, lowest, before, last = np.zeros_like(start), np.inf, np.inf, False
    for count in range(1, MOST_STEPS + 1):
        last = last or count == MOST_STEPS
        loss, gradient, hessian = objective.evaluate(theta, last)
        whole = loss + penalty @ theta**2 / 2
        if whole > lowest and before > _TRUSTED and count < MOST_STEPS:
            cut = 0.5 if whole - lowest < 10 * before * objective.unit else 0.8
            theta, step, last = theta - cut * step, (1 - cut) * step, False
            continue
        gradient, hessian = gradient + penalty * theta, hessian + np.diag(penalty)
        if not len(free):
            free = find_free(hessian, objective.weight, objective.spreads)
        step, curved = _find_step(gradient, hessian, free, theta, objective.spreads)
        decrement = abs(gradient @ step) / objective.unit
        drift = step * (np.arange(len(step)) < len(step) - objective.spreads)
        runs_away = _SLOW * before < decrement < _FLAT and np.abs(drift).max() > _RUNAWAY
        if last and (runs_away or (curved and decrement < _SETTLED)):
            return Solution(theta + step, loss, hessian, free, drift * runs_away, True)
        # Near a minimum, each decrement is in proportion to the square of the one before.
        expected = decrement**3 / before**2 if 0 < before < np.inf else np.inf
        near = _FLAT * 3 if decrement > _SLOW * before else _NEAR
        last = objective.quadratic or decrement < near or expected < _SETTLED
        if count == 1 and not (last or objective.spreads):
            step = _temper(step, gradient, hessian)
        theta, lowest, before = theta + step, whole, decrement
    return Solution(theta - step, loss, hessian, free, np.zeros_like(start), False)


def find_free(hessian: Array, weight: float, spreads: int = 0) -> Array:
    """Which parameters are no combination of earlier ones, by a Cholesky that skips those."""
    size = len(hessian) - spreads
    diagonal, factor = np.diag(hessian)[:size], np.zeros((size, size))
    floor = _LEFT_OF_MASS * max(weight, diagonal.max(initial=0))
    free = np.ones(len(hessian), np.bool_)
    for at in range(size):
        left = hessian[at:size, at] - factor[at:, :at] @ factor[at, :at]
        free[at] = left[0] > _LEFT_OF_COLUMN * diagonal[at] + floor
        if free[at]:
            factor[at:, at] = left / np.sqrt(left[0])
    return free


def invert(hessian: Array, free: Array) -> Array:
    """Over the `free` parameters, with zeros for the others."""
    inverse = np.zeros_like(hessian)
    inverse[np.ix_(free, free)] = _invert_magnitudes(hessian[np.ix_(free, free)])[0]
    return inverse


def find_partners(hessian: Array, free: Array) -> Array:
    """As (parameters, those not free): which free ones each of those is a combination of."""
    shares = invert(hessian, free) @ hessian[:, ~free]
    sizes = np.sqrt(np.abs(np.diag(hessian)))
    return np.asarray(np.abs(shares) * sizes[:, None] > 1e-4 * (sizes[~free] + 1e-3 * sizes.max()))


def _find_step(
    gradient: Array, hessian: Array, free: Array, theta: Array, spreads: int
) -> tuple[Array, bool]:
    """A step downhill, and whether the loss curves up in every direction."""
    inverse = np.zeros_like(hessian)
    inverse[np.ix_(free, free)], curved = _invert_magnitudes(hessian[np.ix_(free, free)])
    step = -inverse @ gradient
    # The loss is far from quadratic in a standard deviation, which must also stay above 0.
    for at in range(len(theta) - spreads, len(theta)):
        bounded = np.clip(theta[at] + step[at], theta[at] / _MOST_FACTOR, theta[at] * _MOST_FACTOR)
        if bounded != theta[at] + step[at]:
            follow = inverse[:, at] / inverse[at, at]
            step = step + follow * (bounded - theta[at] - step[at])
            inverse = inverse - np.outer(follow, inverse[at])
    return step, curved or not spreads


def _temper(step: Array, gradient: Array, hessian: Array) -> Array:
    """From no effects at all, a step overshoots the strong ones, and that costs trips to undo.

    Long parts are shortened, unless they balance each other as those of near-collinear terms do.
    """
    short = np.arcsinh(step)
    gain, most = (-(gradient + hessian @ own / 2) @ own for own in (short, step))
    return short if gain > most / 2 else step


def _invert_magnitudes(matrix: Array) -> tuple[Array, bool]:
    """The inverse with each eigenvalue's size in its place, and whether all were above 0."""
    if not len(matrix):
        return matrix, True
    sizes = np.sqrt(np.abs(np.diag(matrix))).clip(1e-150)
    values, vectors = np.linalg.eigh(matrix / sizes / sizes[:, None])
    vectors = vectors / sizes[:, None]
    return (vectors / np.abs(values).clip(1e-15)) @ vectors.T, bool(values[0] > 0)
