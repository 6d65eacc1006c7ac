"""DP-SGD behind `Client.fit` (Abadi et al., 2016).

The trainer alone holds the rows, and pays for all that it computes from them before it does so.
Whatever a method then does, with shared or personal tensors, is post-processing.
"""

import math
import secrets
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from unalike.aggregation.privacy.accounting import Release, noise_for
from unalike.aggregation.privacy.budget import PrivacyBudget
from unalike.aggregation.privacy.noise import gaussian, poisson_sample
from unalike.core.client import Client
from unalike.core.messages import Tensors
from unalike.core.phase import FitResult, Phase
from unalike.models import rng
from unalike.training.fit_job import TrainContext
from unalike.training.optimizer import Optimizer
from unalike.training.private.gradients import RowGradients
from unalike.training.private.rehearsal import rehearse
from unalike.training.private.sealed_client import (
    READS_ROWS,
    SealedClient,
    Unaccounted,
    refuse_unaccounted,
    sealed,
)
from unalike.training.trainer import StackingTrainer

__all__ = ["PrivacyPlan", "PrivateTrainer", "SealedClient", "Unaccounted", "rehearse", "sealed"]

ROWS = "rows"
"""The key of a client's noised count of rows, in its purse."""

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


class PrivateTrainer:
    """Serves one client, for one question. `x` and `y` are its training rows.

    `rows` is their noised count. The rate, the steps and the denominator follow from it, since
    each would otherwise tell the true one. `noise` is each step's multiplier.
    """

    def __init__(
        self, context: TrainContext, x: Tensor, y: Tensor, budget: PrivacyBudget, terms: PrivacyPlan
    ) -> None:
        self._context, self._x, self._y, self._budget, self._terms = context, x, y, budget, terms
        self._plain = StackingTrainer(context, stacking=False)
        self._count = Release(_COUNT_NOISE * noise_for(terms.epsilon, terms.delta, 1.0, 1), 1.0)
        self.rows = max(int(budget.once(ROWS, self._count, partial(self._noised, len(y)))), 1)
        self.rate = min(context.train.batch_size / self.rows, 1.0)
        self._round = sum(map(self._steps, terms.passes))
        counts = [self._count] * (2 if context.functional_model.task.classes else 1)
        planned = max(terms.rounds * self._round, 1)
        self.noise = noise_for(terms.epsilon, terms.delta, self.rate, planned, counts)

    @cached_property
    def label_counts(self) -> Tensor:
        """Each class's noised count, plus the noise's spread: one that seems absent may not be."""
        classes = self._context.functional_model.task.classes
        if not classes:
            raise Unaccounted(READS_ROWS)
        # A row is in one class, so one payment covers all the counts.
        prices = [self._count, *[self._count._replace(count=0)] * (classes - 1)]
        found = [
            self._budget.once(
                f"class {label}", price, partial(self._noised, (self._y == label).sum())
            )
            for label, price in enumerate(prices)
        ]
        return torch.tensor(found, dtype=torch.float64).clamp(min=0) + self._count.noise

    def affords_round(self) -> bool:
        return self._budget.affords(Release(self.noise, self.rate, self._round))

    def fit(self, client: Client, phase: Phase) -> FitResult:
        """Raises Spent, before any step, if the purse does not cover them all."""
        refuse_unaccounted(phase)
        if phase.rows is not None:
            return self._plain.fit(client, phase)
        train, gradients = self._context.train, RowGradients(self._context, client, phase)
        optimizer = Optimizer(train, phase, gradients.parameters, stacked=False)
        steps = math.ceil(client.effort * self._steps(phase.epochs))
        if not steps or not gradients.parameters:
            return FitResult(0, optimizer.lr, train.momentum, {}, {}, phase.given)
        with rng.preserved():
            gradients.check()
            self._budget.spend(Release(self.noise, self.rate, steps))
            for _ in range(steps):
                optimizer.step(self._noised_mean(gradients))
        self._context.functional_model.lend(client.weights, self._context.device)
        trained, raw, steered = (
            {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            for tensors in (gradients.parameters, optimizer.raw, optimizer.steered)
        )
        client.load(trained)
        return FitResult(steps, optimizer.lr, train.momentum, raw, steered, phase.given)

    def compute(self, client: Client, phase: Phase, weights: Tensors) -> Tensor:
        if phase.rows is None:
            raise Unaccounted(READS_ROWS)
        return self._plain.compute(client, phase, weights)

    def _steps(self, epochs: int | None) -> int:
        train = self._context.train
        if epochs is None and train.steps is not None:
            return train.steps
        return (train.epochs if epochs is None else epochs) * -(-self.rows // train.batch_size)

    def _noised(self, count: int | Tensor) -> float:
        return round(int(count) + float(gaussian((), self._count.noise)))

    def _noised_mean(self, gradients: RowGradients) -> list[Tensor]:
        # Dropout's masks go by a row's place in the batch. If they were known, one more row would
        # change the other rows' gradients in a known way.
        seed = secrets.randbits(63)
        rng.seed(seed, self._context.functional_model.own_code)
        if self._context.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)
        batch, clip = torch.from_numpy(poisson_sample(len(self._y), self.rate)), self._terms.clip
        sums = gradients.clipped_sum(self._x[batch], self._y[batch], clip)
        expected = min(self._context.train.batch_size, self.rows)
        return [
            ((total + gaussian(total.shape, self.noise * clip).to(total)) / expected).to(like.dtype)
            for total, like in zip(sums, gradients.parameters.values())
        ]
