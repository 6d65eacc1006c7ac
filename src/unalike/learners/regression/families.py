"""The likelihoods of generalised linear models, with a common intercept or a client's own.

A row has one linear predictor for each output, and `theta` has each term's outputs in turn. The
first term is the intercept. A client's own intercept is worked out where its rows are, and is taken
out of the sums there: what leaves is the likelihood of the shared parameters alone.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from scipy.special import softmax

from unalike.core.outcomes import Outcomes
from unalike.core.task import Task
from unalike.learners.regression.design import Observations
from unalike.learners.regression.newton import Array, Derivatives, Likelihood

# An overshooting step must still give sums that a mask can hold.
_MOST_LOG_RATE = 100.0
_MOST_SHIFTS, _LONGEST_SHIFT, _SETTLED = 100, 3.0, 1e-11
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(25)


class Family(ABC):
    """The law of some rows' targets. Losses and slopes have the rows' weights in them."""

    def __init__(self, outcomes: Outcomes[Array]) -> None:
        self.y, self.weight = outcomes.target[:, None], outcomes.weight[:, None]

    @abstractmethod
    def derive(self, eta: Array) -> tuple[Array, Array, Array]:
        """Each row's loss, its slope in each predictor, and its curvature in each.

        With one output, `eta` may have a column for each of several cases.
        """

    def cross(self, eta: Array) -> Array:
        """Two outputs' columns of this, multiplied, are minus the curvature across them."""
        return np.zeros_like(eta)


class Gaussian(Family):
    def derive(self, eta: Array) -> tuple[Array, Array, Array]:
        slope = self.weight * (eta - self.y)
        return slope * (eta - self.y) / 2, slope, np.broadcast_to(self.weight, eta.shape)


class Binomial(Family):
    def derive(self, eta: Array) -> tuple[Array, Array, Array]:
        # By the chance of the other outcome, which keeps its digits when it is tiny.
        sign = 1 - 2 * self.y
        loss = np.logaddexp(0, sign * eta)
        wrong, right = -np.expm1(-loss), np.exp(-loss)
        return self.weight * loss, self.weight * sign * wrong, self.weight * wrong * right


class Poisson(Family):
    def __init__(self, outcomes: Outcomes[Array]) -> None:
        super().__init__(outcomes)
        self._offset = np.log(outcomes.exposure)[:, None]

    def derive(self, eta: Array) -> tuple[Array, Array, Array]:
        log = np.minimum(eta + self._offset, _MOST_LOG_RATE)
        mean = np.exp(log)
        # Half the deviance, so that large counts cost the loss no digits.
        loss = mean - self.y + self.y * (np.log(self.y.clip(1e-300)) - log)
        return self.weight * loss, self.weight * (mean - self.y), self.weight * mean


class Multinomial(Family):
    """The outputs are the classes but the `baseline`, whose predictor is 0."""

    def __init__(self, outcomes: Outcomes[Array], classes: int, baseline: int) -> None:
        super().__init__(outcomes)
        self._truth = self.y == np.delete(np.arange(classes), baseline)

    def derive(self, eta: Array) -> tuple[Array, Array, Array]:
        chances, total = self._normalise(eta)
        loss = total - (eta * self._truth).sum(1, keepdims=True)
        slope, curvature = chances - self._truth, chances * (1 - chances)
        return self.weight * loss, self.weight * slope, self.weight * curvature

    def cross(self, eta: Array) -> Array:
        return np.asarray(np.sqrt(self.weight) * self._normalise(eta)[0])

    def _normalise(self, eta: Array) -> tuple[Array, Array]:
        top = eta.max(1, keepdims=True, initial=0)
        total = top + np.log(np.exp(-top) + np.exp(eta - top).sum(1, keepdims=True))
        return np.exp(eta - total), total


def make_family(task: Task, outcomes: Outcomes[Array], baseline: int) -> Family:
    if task.classes is None:
        return Poisson(outcomes) if task.kind == "count" else Gaussian(outcomes)
    if task.classes == 2:
        return Binomial(outcomes)
    return Multinomial(outcomes, task.classes, baseline)


def find_shift(family: Family, eta: Array, precision: float) -> tuple[Array, Array]:
    """The best amount to add to each output, under a ridge of this `precision`, and its variance.

    Where the rows lack an outcome there is no best, and it stops once more would gain nothing.
    """
    shift, size, longest = np.zeros(eta.shape[1]), eta.shape[1], _LONGEST_SHIFT
    step, whole = np.zeros(size), family.weight.sum()
    for _ in range(_MOST_SHIFTS):
        _, slope, curvature = family.derive(eta + shift)
        across = family.cross(eta + shift)
        hessian = -across.T @ across
        hessian[np.diag_indices(size)] = curvature.sum(0) + precision
        variance = np.linalg.pinv(hessian, 1e-15) if size > 1 else 1 / hessian.clip(1e-300)
        gradient, before = slope.sum(0) + precision * shift, step
        step = -variance @ gradient
        settled = -gradient @ step <= _SETTLED * whole
        if not isinstance(family, Gaussian):
            # Long steps may swing to and fro for ever, so each turn shortens them.
            longest /= 2 if step @ before < 0 else 1
            step = step * min(1, longest / max(np.abs(step).max(), 1e-300))
        shift = shift + step
        if settled:
            break
    return shift, variance


@dataclass(frozen=True)
class CommonIntercept(Likelihood):
    rows: Observations
    family: Family

    def predict(self, theta: Array) -> Array:
        x = self.rows.x
        return np.asarray(x @ theta.reshape(x.shape[1], -1))

    def derive(self, theta: Array) -> Derivatives:
        x, eta = self.rows.x, self.predict(theta)
        loss, slope, curvature = self.family.derive(eta)
        across, outputs = self.family.cross(eta), eta.shape[1]
        hessian = np.empty((len(theta), len(theta)))
        for one, other in combinations_with_replacement(range(outputs), 2):
            by_row = curvature[:, one] if one == other else across[:, one] * across[:, other]
            scaled = x * np.sqrt(by_row)[:, None]
            block = scaled.T @ scaled * (1 if one == other else -1)
            hessian[one::outputs, other::outputs] = hessian[other::outputs, one::outputs] = block
        return Derivatives(float(loss.sum()), (x.T @ slope).ravel(), hessian)

    def score_rows(self, theta: Array) -> Array:
        slope = self.family.derive(self.predict(theta))[1]
        return (self.rows.x[:, :, None] * slope[:, None]).reshape(len(slope), len(theta))


@dataclass(frozen=True)
class OwnIntercept(Likelihood):
    """The profile likelihood: the client's intercept is the best one for each `theta`.

    With a `precision`, a ridge pulls it toward the common one. With none, that has no effect.
    """

    common: CommonIntercept
    precision: float = 0.0

    def locate(self, theta: Array) -> Array:
        """`theta` with this client's own intercept."""
        shift = find_shift(self.common.family, self.common.predict(theta), self.precision)[0]
        return np.asarray(theta + np.pad(shift, (0, len(theta) - len(shift))))

    def derive(self, theta: Array) -> Derivatives:
        own = self.locate(theta)
        loss, gradient, hessian = self.common.derive(own)
        follows, shift = self.follow(hessian), own - theta
        left = (gradient + self.precision * shift)[: len(follows)]
        loss += self.precision * float(shift @ shift) / 2
        hessian = hessian - hessian[:, : len(follows)] @ follows
        return Derivatives(loss, gradient - left @ follows, hessian)

    def score_rows(self, theta: Array) -> Array:
        own = self.locate(theta)
        scores, follows = self.common.score_rows(own), self.follow(self.common.derive(own).hessian)
        return np.asarray(scores - scores[:, : len(follows)] @ follows)

    def sum_squared_scores(self, theta: Array, people: Array | None) -> Array:
        """An intercept that is pulled in leaves a part of its own in the gradient."""
        meat = super().sum_squared_scores(theta, people)
        if not self.precision:
            return meat
        follows = self.follow(self.common.derive(self.locate(theta)).hessian)
        return np.asarray(meat + self.precision * follows.T @ follows)

    def follow(self, hessian: Array) -> Array:
        """How far the best intercept falls as each parameter rises, as (outputs, parameters)."""
        outputs = len(hessian) // self.common.rows.x.shape[1]
        block = hessian[:outputs, :outputs] + self.precision * np.eye(outputs)
        return np.asarray(np.linalg.pinv(block, 1e-15) @ hessian[:outputs])


@dataclass(frozen=True)
class RandomIntercept(Likelihood):
    """The marginal likelihood of a normal intercept, by adaptive Gauss-Hermite quadrature.

    `theta` ends with the intercepts' standard deviation, and in a linear model then the errors'.
    """

    common: CommonIntercept

    def given(self, theta: Array) -> tuple[OwnIntercept, Array, float]:
        """The model at these standard deviations, its parameters, and the errors' variance."""
        terms = self.common.rows.x.shape[1]
        variance = float(theta[-1] ** 2) if len(theta) > terms + 1 else 1.0
        return OwnIntercept(self.common, variance / theta[terms] ** 2), theta[:terms], variance

    def derive(self, theta: Array) -> Derivatives:
        """Louis's identity: the mean of the Hessians at the nodes, less their gradients' spread."""
        (own, beta, variance), (x, _, _) = self.given(theta), self.common.rows
        family, eta, sd = self.common.family, self.common.predict(beta), theta[len(beta)]
        mode, spread = find_shift(family, eta, own.precision)
        width = np.sqrt(spread.item() * variance) / sd
        z = mode.item() / sd + width * _NODES
        loss, slope, curvature = (each / variance for each in family.derive(eta + sd * z))
        losses = loss.sum(0)
        logs = np.log(_NODE_WEIGHTS * width) + (_NODES**2 - z**2) / 2 - losses
        shares, total = softmax(logs), -np.logaddexp.reduce(logs)
        gradients = np.vstack([x.T @ slope, z * slope.sum(0)])
        hessian, size = np.zeros((len(theta), len(theta))), len(beta)
        hessian[:size, :size] = (x * (curvature @ shares)[:, None]).T @ x
        hessian[size, :size] = hessian[:size, size] = x.T @ (curvature @ (shares * z))
        hessian[size, size] = curvature.sum(0) @ (shares * z**2)
        if len(theta) > size + 1:
            error, rows = theta[-1], len(x)
            hessian[-1, :-1] = hessian[:-1, -1] = -2 * gradients @ shares / error
            hessian[-1, -1] = (6 * losses @ shares - rows) / variance
            gradients = np.vstack([gradients, (rows - 2 * losses) / error])
            total += rows * np.log(error)
        gradient = gradients @ shares
        apart = gradients - gradient[:, None]
        return Derivatives(float(total), gradient, hessian - (apart * shares) @ apart.T)

    def score_rows(self, theta: Array) -> Array:
        own, beta, variance = self.given(theta)
        return np.pad(own.score_rows(beta) / variance, [(0, 0), (0, len(theta) - len(beta))])

    def sum_squared_scores(self, theta: Array, people: Array | None) -> Array:
        """Within the client as the rows show it, and between clients as the model has it."""
        own, beta, _ = self.given(theta)
        follows = own.follow(self.common.derive(own.locate(beta)).hessian)
        between = np.pad(follows[0] / theta[len(beta)], (0, len(theta) - len(beta)))
        return np.asarray(super().sum_squared_scores(theta, people) + np.outer(between, between))
