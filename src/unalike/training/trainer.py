"""Run client code, and gather the calls to `fit` that can share a stack.

A method's client half is straight-line code for one client. To stack, each client runs in a
greenlet that pauses in `fit`. When all have paused or ended, like jobs train together.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from unalike.core.client import Client
from unalike.core.messages import Tensors
from unalike.core.phase import Batch, FitResult, Phase
from unalike.training import inference, loop, stack
from unalike.training.fit_job import FitJob, TrainContext, pick_columns

_Result = TypeVar("_Result")


class StackingTrainer:
    """Serves `Client.fit` and `Client.compute` for clients of one architecture."""

    def __init__(self, context: TrainContext, stacking: bool) -> None:
        self._context, self._stacking = context, stacking

    def fit(self, client: Client, phase: Phase) -> FitResult:
        job = FitJob.draw(client, phase, self._context.train)
        if self._stacking and job.batches.size and job.trained and phase.step is None:
            parent: Any = getcurrent().parent
            return parent.switch(job)
        return loop.fit(job, self._context)

    def compute(self, client: Client, phase: Phase, weights: Tensors) -> Tensor:
        model, device = self._context.functional_model, self._context.device

        def function(x: Tensor, y: Tensor) -> Tensor:
            return phase.loss(model.module, Batch(x, y, {}, model.task))

        return inference.compute_in_batches(
            model, weights, function, pick_columns(client, phase), device
        )

    def run(self, halves: Sequence[Callable[[], _Result]]) -> list[_Result]:
        """The result of each client's half."""
        if not self._stacking:
            return [half() for half in halves]
        runners = [greenlet(half) for half in halves]
        said: list[Any] = [runner.switch() for runner in runners]
        while paused := [i for i, runner in enumerate(runners) if not runner.dead]:
            kinds: dict[Hashable, list[int]] = {}
            for i in paused:
                kinds.setdefault(stack.kind(said[i]), []).append(i)
            for alike in kinds.values():
                for i, fitted in zip(alike, self._fit([said[i] for i in alike])):
                    said[i] = runners[i].switch(fitted)
        return said

    def outputs(self, clients: Sequence[Client], rows: Sequence[Tensor]) -> Tensor:
        """Each client's scores for its `rows`, one client after another."""
        model, device = self._context.functional_model, self._context.device
        weights = [client.weights for client in clients]
        if self._stacking and max(map(len, rows)) <= stack.MOST_ROWS:
            with suppress(RuntimeError):
                return stack.outputs(model, weights, rows, device)
        return torch.cat([inference.score_rows(model, *own, device) for own in zip(weights, rows)])

    def _fit(self, jobs: list[FitJob]) -> list[FitResult]:
        if len(jobs) >= stack.FEWEST_CLIENTS:
            # vmap cannot follow every loss. A real fault shows again in the loop.
            with suppress(RuntimeError, ValueError):
                return stack.fit(jobs, self._context)
        return [loop.fit(job, self._context) for job in jobs]
