"""DP-SGD behind `Client.fit` (Abadi et al., 2016).

The trainer alone holds the rows, and pays for all that it computes from them before it does so.
Whatever a method then does, with shared or personal tensors, is post-processing.
"""

import math
import secrets
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from unalike.aggregation.privacy import PrivacyBudget, Release, gaussian, noise_for, poisson_sample
from unalike.models import rng
from unalike.training.fit_job import TrainContext
from unalike.training.optimizer import Optimizer
from unalike.training.private.gradients import RowGradients
from unalike.training.private.sealed_client import SealedTrainer

ROWS = "rows"
"""The key of a client's noised count of rows, in its budget."""

_COUNT_NOISE = 6
"""Times the noise that would use the whole budget, so a count takes 1/36 of the divergence."""


@dataclass(frozen=True)
class PrivacyPlan:
    """A budget, and the plan that it is spread over.

    `rounds` are those that the client takes part in. `passes` has the `Phase.epochs` of each
    private fit in one of them.
    """

    epsilon: float
    delta: float
    clip: float
    rounds: int
    passes: tuple[int | None, ...]


class PrivateTrainer(SealedTrainer):
    """Serves one client, for one question. `x` and `y` are its training rows.

    `rows` is their noised count. The rate, the steps and the denominator follow from it, since
    each would otherwise tell the true one. `noise` is each step's multiplier.
    """

    def __init__(
        self, context: TrainContext, x: Tensor, y: Tensor, budget: PrivacyBudget, plan: PrivacyPlan
    ) -> None:
        super().__init__(context)
        self._x, self._y, self._budget, self._plan = x, y, budget, plan
        self._count = Release(_COUNT_NOISE * noise_for(plan.epsilon, plan.delta, 1.0, 1), 1.0)
        self.rows = max(int(budget.once(ROWS, self._count, partial(self._add_noise, len(y)))), 1)
        self.rate = min(context.train.batch_size / self.rows, 1.0)
        self._round = sum(map(self._count_steps, plan.passes))
        counts = [self._count] * (2 if context.functional_model.task.classes else 1)
        planned = max(plan.rounds * self._round, 1)
        self.noise = noise_for(plan.epsilon, plan.delta, self.rate, planned, *counts)

    def _count_labels(self, classes: int) -> Tensor:
        """Each class's noised count, plus the noise's spread: one that seems absent may not be."""
        # A row is in one class, so one payment covers all the counts.
        found = []
        for label in range(classes):
            price = self._count._replace(count=0) if label else self._count
            noised = partial(self._add_noise, (self._y == label).sum())
            found.append(self._budget.once(f"class {label}", price, noised))
        return torch.tensor(found, dtype=torch.float64).clamp(min=0) + self._count.noise

    def affords_round(self) -> bool:
        return self._budget.affords(Release(self.noise, self.rate, self._round))

    def _train(self, gradients: RowGradients, optimizer: Optimizer) -> int:
        """Raises BudgetExhausted, before any step, if the budget does not cover them all."""
        if steps := math.ceil(gradients.client.effort * self._count_steps(gradients.phase.epochs)):
            with rng.preserved():
                gradients.check()
                self._budget.spend(Release(self.noise, self.rate, steps))
                for _ in range(steps):
                    optimizer.step(self._take_noised_mean(gradients))
        return steps

    def _count_steps(self, epochs: int | None) -> int:
        train = self._context.train
        if epochs is None and train.steps is not None:
            return train.steps
        return (train.epochs if epochs is None else epochs) * -(-self.rows // train.batch_size)

    def _add_noise(self, count: int | Tensor) -> float:
        return round(int(count) + float(gaussian((), self._count.noise)))

    def _take_noised_mean(self, gradients: RowGradients) -> list[Tensor]:
        # Dropout's masks go by a row's place in the batch. If they were known, one more row would
        # change the other rows' gradients in a known way.
        self._context.seed(secrets.randbits(63))
        batch, clip = torch.from_numpy(poisson_sample(len(self._y), self.rate)), self._plan.clip
        sums = gradients.clipped_sum(self._x[batch], self._y[batch], clip)
        expected = min(self._context.train.batch_size, self.rows)
        return [
            ((total + gaussian(total.shape, self.noise * clip).to(total)) / expected).to(like.dtype)
            for total, like in zip(sums, gradients.parameters.values())
        ]
