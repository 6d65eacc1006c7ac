"""Adapt a warm start to a few rows, as far as cross-validation on those rows says that it pays."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from unalike.core.client import Client
from unalike.core.messages import Message, Tensors
from unalike.core.metrics import Array, residuals
from unalike.core.parts import PARAMETERS
from unalike.core.phase import Phase, task_scores
from unalike.core.seeds import stream
from unalike.data.encoding.encoding import Encoding
from unalike.engine.plan import Plan
from unalike.models.functional import FunctionalModel
from unalike.study.tuning.spaces import learning_rates
from unalike.training import inference
from unalike.training.fit_job import TrainContext
from unalike.training.trainer import StackingTrainer

FEWEST_ROWS = 2

_FOLDS = 4
# Training is judged after each of these stretches of epochs, so after 1, 2, 4, ... 256 in all.
_STRETCHES = (1, 1, 2, 4, 8, 16, 32, 64, 128)
_PATIENCE, _PROGRESS = 3, 0.005
# Training that took this many stretches to peak would only be slower at a lower rate.
_SLOW = 5

Arrival = tuple[Client, Sequence[Phase]]
"""A newcomer before any training, and the ways in which it may adapt."""


@dataclass(frozen=True)
class Start:
    """What a newcomer may start from. Without a method's `message`, it trains alone.

    `initial` stands in for the model's first weights.
    """

    plan: Plan
    functional_model: FunctionalModel
    message: Message = field(default_factory=dict)
    initial: Tensors = field(default_factory=dict)


class NewcomerRows(NamedTuple):
    """A newcomer's rows to learn from."""

    name: str
    x: Tensor
    y: Tensor
    context: Tensors
    encoding: Encoding


class AdaptationTrial(NamedTuple):
    """Each row is `predicted` by a model that did not train on it. `way` is a phase's place.

    `error` is the mean of the rows' `errors`.
    """

    error: float
    errors: Array
    predicted: Array
    way: int = 0
    lr: float = 0.0
    stretches: int = 0


class Adaptation:
    """Its methods raise InputError if the start does not fit the newcomer's model."""

    def __init__(self, start: Start, rows: NewcomerRows) -> None:
        self.start, self.rows = start, rows
        self._key = start.plan.experiment.seed, rows.name.casefold(), "newcomer"
        # In the order of their targets, so that each fold has a like share of each.
        order = stream(*self._key).permutation(len(rows.y))
        order = order[rows.y.numpy()[order].argsort(kind="stable")]
        self._folds = torch.from_numpy(order.argsort() % _FOLDS)

    @cached_property
    def best(self) -> AdaptationTrial:
        """Found by cross-validation. It is no training at all, unless some clearly does better."""
        arrived = [self._arrive(self._folds != fold) for fold in self._folds.unique()]
        trials = [self._judge([client for client, _ in arrived])]
        if not self.start.message:
            # Weights that were never trained are no baseline.
            trials[0] = trials[0]._replace(error=math.inf)
        for way in range(len(arrived[0][1])):
            for lr in reversed(learning_rates(self.start.plan.experiment)[1::2]):
                trials.append(min(self._trials(arrived, way, lr), key=lambda own: own.error))
                if trials[-1].stretches >= _SLOW:
                    break
        best = min(trials, key=lambda own: own.error)
        return best if _clearly_beats(best, trials[0]) else trials[0]

    def arrival(self) -> Arrival:
        """With all its rows."""
        return self._arrive(torch.ones_like(self._folds, dtype=torch.bool))

    def finish(self) -> tuple[Client, dict[str, object]]:
        """The newcomer after the best trial's training on all its rows, and that in figures."""
        (client, ways), best = self.arrival(), self.best
        if not best.stretches:
            return client, {"epochs": 0, "lr": None, "parameters": 0}
        client, stretches = self._at(client, best.lr), _STRETCHES[: best.stretches]
        for epochs in stretches:
            client.fit(replace(ways[best.way], epochs=epochs))
        trained = sum(own.numel() for own in client.take(ways[best.way].part & PARAMETERS).values())
        return client, {"epochs": sum(stretches), "lr": best.lr, "parameters": trained}

    def _trainer(self, lr: float) -> StackingTrainer:
        plan = self.start.plan
        train = plan.experiment.train.model_copy(update={"lr": lr})
        return StackingTrainer(
            TrainContext(self.start.functional_model, train, plan.device(0), False), stacking=False
        )

    def _arrive(self, among: Tensor) -> Arrival:
        start, rows, plan = self.start, self.rows, self.start.plan
        layout, trainer = (
            start.functional_model.layout,
            self._trainer(plan.experiment.train.lr or 0),
        )
        own = rows.x[among], rows.y[among]
        client = Client(
            rows.name, plan.task, layout, *own, {}, self._key, trainer, context=rows.context
        )
        client.load({n: t for n, t in start.initial.items() if n not in layout.context})
        return client, plan.method.arrive(client, start.message)

    def _at(self, client: Client, lr: float) -> Client:
        copy = replace(client, trainer=self._trainer(lr), fits=[])
        copy.load(client.weights)
        return copy

    def _trials(self, arrived: Sequence[Arrival], way: int, lr: float) -> Iterator[AdaptationTrial]:
        """A trial after each stretch, until several in a row have brought nothing."""
        clients = [self._at(client, lr) for client, _ in arrived]
        least, improved = math.inf, 0
        for count, epochs in enumerate(_STRETCHES, 1):
            for client, (_, ways) in zip(clients, arrived):
                client.fit(replace(ways[way], epochs=epochs))
            trial = self._judge(clients)._replace(way=way, lr=lr, stretches=count)
            yield trial
            if trial.error < least * (1 - _PROGRESS):
                least, improved = trial.error, count
            if count - improved >= _PATIENCE or trial.error == math.inf:
                return

    def _judge(self, clients: Sequence[Client]) -> AdaptationTrial:
        """By squared error, of chances too: one confident miss cannot outweigh all other rows."""
        rows, task = self.rows, self.start.plan.task
        scores = torch.empty(len(rows.y), task.outputs, dtype=torch.float64)
        for fold, client in enumerate(clients):
            held = self._folds == fold
            scores[held] = client.compute(task_scores, rows=(rows.x[held], rows.y[held])).double()
        predicted = inference.decode_scores(scores, rows.encoding)
        squares = np.square(
            residuals(predicted, inference.decode_targets(rows.y, rows.encoding))
        ).sum(1)
        if task.weights:
            weights = np.take(task.weights, rows.y.numpy())
            squares = squares * weights / weights.mean()
        error = float(squares.mean())
        return AdaptationTrial(error if math.isfinite(error) else math.inf, squares, predicted)


def _clearly_beats(trial: AdaptationTrial, other: AdaptationTrial) -> bool:
    """By a standard error: of many trials on few rows, some is ahead by chance."""
    if other.error == math.inf:
        return True
    gains = other.errors - trial.errors
    return bool(gains.mean() > gains.std(ddof=1) / math.sqrt(len(gains)))
