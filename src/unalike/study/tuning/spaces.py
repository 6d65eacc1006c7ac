"""What an experiment leaves open, as search spaces: one for each candidate model and method."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from unalike.config.experiment import CommonOptions, Experiment
from unalike.config.reading import overridden
from unalike.core.errors import InputError
from unalike.core.forms.form import spec_of
from unalike.core.registry import learner_of
from unalike.core.task import Task
from unalike.methods import candidates
from unalike.study.context import with_learners_model

LR = "train.lr"
_SGD_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_ADAM_RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
_FIRST_RATE = 4

Point = dict[str, int]
"""For each key that is open, a place among its values."""


@dataclass(frozen=True)
class SearchSpace:
    """`experiment` names a method and a model, and `values` has a ladder for each open key.

    `cost` is the most multiplications of a row under it or its rivals, which bounds a trial's
    length, as does `most_rounds`. An `exhaustive` space is the user's grid: all of it is tried.
    """

    experiment: Experiment
    values: Mapping[str, Sequence[Any]]
    first: Point
    cost: int
    exhaustive: bool = False
    most_rounds: int | None = None

    @property
    def name(self) -> str:
        return self.experiment.method.label

    @property
    def size(self) -> int:
        return math.prod(map(len, self.values.values()))

    def at(self, point: Point) -> Experiment:
        values = {key: self.values[key][place] for key, place in point.items()}
        if self.exhaustive or values.keys() - {LR}:
            return overridden(self.experiment, values)
        # One of our own rates needs no validation.
        return self.experiment.but(train={"lr": values[LR]}) if values else self.experiment

    def points(self) -> Iterator[Point]:
        places = product(*(range(len(values)) for values in self.values.values()))
        return (dict(zip(self.values, own)) for own in places)


def search_spaces(
    experiment: Experiment,
    task: Task,
    check: Callable[[Experiment], int],
    learners: Sequence[Experiment] = (),
) -> list[SearchSpace]:
    """The candidates that `check` does not refuse, the plainest first, with the rate left open.

    `check` returns a candidate's cost for one row. If it refuses all, its last word stands.
    `learners` join unless a method is named.
    """
    if learner_of(experiment.method.name):
        return [_space(own := with_learners_model(experiment), check(own))]
    refusals, learners = [], () if experiment.method.name else learners
    usual, *others = _models(experiment, task)
    for models, methods in product([usual, *others], _methods(experiment, task)):
        accepted, cost = [], 0
        for model, method in product(models, methods):
            candidate = experiment.but(model={"name": model}, method={"name": method})
            try:
                cost = max(cost, check(candidate))
                accepted.append(candidate)
            except InputError as refusal:
                refusals += [refusal] if models is usual else []
        if accepted:
            cost = max([cost, *map(check, learners)])
            return [_space(candidate, cost) for candidate in (*accepted, *learners)]
    raise refusals[-1]


def is_open(spaces: Sequence[SearchSpace]) -> bool:
    return sum(space.size for space in spaces) > 1


def learning_rates(experiment: Experiment) -> tuple[float, ...]:
    return _SGD_RATES if experiment.train.optimizer == "sgd" else _ADAM_RATES


def _space(candidate: Experiment, cost: int) -> SearchSpace:
    if candidate.train.lr is not None or learner_of(candidate.method.name):
        return SearchSpace(candidate, {}, {}, cost)
    return SearchSpace(candidate, {LR: learning_rates(candidate)}, {LR: _FIRST_RATE}, cost)


def _methods(experiment: Experiment, task: Task) -> Sequence[Sequence[str]]:
    if experiment.method.name is not None:
        return [[experiment.method.name]]
    if own := experiment.method.options.keys() - CommonOptions.model_fields.keys():
        raise InputError(
            f"method.{min(own)} is no key of every method. Check its "
            "spelling, and set method.name to the method that it belongs to."
        )
    return candidates(task)


def _models(experiment: Experiment, task: Task) -> Sequence[Sequence[str | list[str]]]:
    """The usual candidates, and then those for a method that refuses them."""
    if experiment.model.name is not None:
        return [[experiment.model.name]]
    if usual := spec_of(task.form).model:
        return [[usual]]
    if experiment.model.hidden is not None:
        return [["mlp"], ["mlp-bn"]]
    if len(task.shape) == 3 and min(task.shape[1:]) >= 16:
        return [["cnn"], ["cnn-bn"], ["linear"]]
    return [["linear", "mlp"], ["mlp-bn"]]
