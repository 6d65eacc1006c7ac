"""Choose the model, method and learning rate that an experiment leaves open, on validation rows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product

from unalike.config.experiment import CommonOptions, Experiment, ModelSettings
from unalike.core.errors import InputError
from unalike.core.forms.form import spec_of
from unalike.core.registry import learner_of
from unalike.core.task import Task
from unalike.methods import candidates

_SGD_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_ADAM_RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
_FIRST_RUNG, _CAUTIOUS_RUNG = 4, 3

# Validation rows are few. By how many standard errors a challenger has to win:
_LESS_PLAIN, _OTHER_RATE = 1.0, 0.1
_LOWER_LOSS = 0.005
# Training that took this many rounds to peak would only be slower at a lower rate.
_SLOW_ROUNDS = 25


@dataclass(frozen=True)
class Trial:
    """`merit` is on validation rows: higher is better, and `error` is its standard error.

    In an `unstable` trial, some client's numbers stopped being finite. `loss` is given where it
    tells rates apart better than the score does, and `fit` is that loss in any case.
    """

    merit: float
    error: float
    kept_round: int
    unstable: bool
    loss: float | None = None
    fit: float = math.inf

    @property
    def slow(self) -> bool:
        return self.kept_round >= _SLOW_ROUNDS and not self.unstable

    @property
    def badness(self) -> float:
        """One finite number to minimise."""
        value = -self.merit if self.loss is None else self.loss
        return 1e30 if self.unstable or not math.isfinite(value) else value

    def beats(self, other: "Trial", errors: float) -> bool:
        if self.unstable != other.unstable:
            return other.unstable
        return self.merit > other.merit + errors * other.error

    def has_better_rate(self, other: "Trial") -> bool:
        if self.loss is None or other.loss is None or self.unstable != other.unstable:
            return self.beats(other, _OTHER_RATE)
        return self.loss < other.loss * (1 - _LOWER_LOSS)


Attempt = Callable[[Experiment], Trial]


@dataclass(frozen=True)
class Search:
    """`candidates` name a model and a method, the plainest first. They may leave `lr` open."""

    candidates: Sequence[Experiment]
    cost: int

    @classmethod
    def over(
        cls,
        experiment: Experiment,
        task: Task,
        check: Callable[[Experiment], int],
        learners: Sequence[Experiment] = (),
    ) -> "Search":
        """The candidates that `check` does not refuse. If it refuses all, its last word stands.

        `check` returns a candidate's cost for one row. `learners` join unless a method is named.
        """
        if learner_of(experiment.method.name):
            return cls([own := with_model(experiment)], check(own))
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
                return cls([*accepted, *learners], max([cost, *map(check, learners)]))
        raise refusals[-1]

    @property
    def open(self) -> bool:
        return len(self.candidates) > 1 or _lacks_rate(self.candidates[0])

    def blind(self) -> Experiment:
        """The choice where there is nothing to choose by."""
        first = self.candidates[0]
        return _at(first, _CAUTIOUS_RUNG) if _lacks_rate(first) else first

    def best(self, attempt: Attempt) -> Experiment:
        """The plainest candidate within a standard error of the best, each at its own rate."""
        tuned: list[Experiment] = []
        for candidate in self.candidates:
            if not _lacks_rate(candidate):
                tuned.append(candidate)
            elif alike := [other for other in tuned if other.model == candidate.model]:
                # What is personal trains on fewer rows, and so bears no higher rate.
                tuned.append(_climb(candidate.but(train=alike[0].train), attempt, (-1,)))
            else:
                tuned.append(_climb(_at(candidate, _FIRST_RUNG), attempt, (1, -1)))
        trials = [attempt(candidate) for candidate in tuned]
        top = max(trials, key=lambda trial: (not trial.unstable, trial.merit))
        return next(c for c, trial in zip(tuned, trials) if not top.beats(trial, _LESS_PLAIN))


def with_model(experiment: Experiment) -> Experiment:
    """With the model that its method brings."""
    learner = learner_of(experiment.method.name)
    return experiment.but(model=ModelSettings(name=learner.model)) if learner else experiment


def _lacks_rate(candidate: Experiment) -> bool:
    return candidate.train.lr is None and not learner_of(candidate.method.name)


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


def _climb(start: Experiment, attempt: Attempt, directions: Sequence[int]) -> Experiment:
    """Move along the ladder of rates for as long as that pays."""
    here, ladder = start, rates(start)
    for step in directions:
        while 0 <= (rung := ladder.index(here.train.lr) + step) < len(ladder):
            trial = attempt(here)
            if trial.unstable if step > 0 else trial.slow:
                break
            # Where two rates both diverge, the way out is down.
            if not (attempt(_at(here, rung)).has_better_rate(trial) or trial.unstable):
                break
            here = _at(here, rung)
        if here is not start:
            break
    return here


def rates(candidate: Experiment) -> tuple[float, ...]:
    return _SGD_RATES if candidate.train.optimizer == "sgd" else _ADAM_RATES


def _at(candidate: Experiment, rung: int) -> Experiment:
    return candidate.but(train={"lr": rates(candidate)[rung]})
