"""Choose the model, method and learning rate that an experiment leaves open, on validation rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from unalike.core.errors import InputError
from unalike.core.task import Task
from unalike.experiment.schema import Experiment
from unalike.methods import CANDIDATES

Merit = tuple[float, ...]

_SGD_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_ADAM_RATES = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
_FIRST_RATE = 3


@dataclass(frozen=True)
class Search:
    """`candidates` name a model and a method, the plainest first. They may leave `lr` open."""

    candidates: Sequence[Experiment]
    cost: int

    @classmethod
    def over(
        cls, experiment: Experiment, task: Task, check: Callable[[Experiment], int]
    ) -> "Search":
        """The candidates that `check` does not refuse. If it refuses all, its last word stands.

        `check` returns a candidate's cost for one row.
        """
        accepted, refusals, cost = [], [], 0
        for candidate in _candidates(experiment, task):
            try:
                cost = max(cost, check(candidate))
                accepted.append(candidate)
            except InputError as refusal:
                refusals.append(refusal)
        if not accepted:
            raise refusals[-1]
        return cls(accepted, cost)

    @property
    def open(self) -> bool:
        return len(self.candidates) > 1 or self.candidates[0].train.lr is None

    def blind(self) -> Experiment:
        """The choice where there is nothing to choose by."""
        first = self.candidates[0]
        return _at(first, _FIRST_RATE) if first.train.lr is None else first

    def best(self, merit: Callable[[Experiment], Merit]) -> Experiment:
        """Tune each model's rate under its first method, try the others at it, tune the winner."""
        if self.candidates[0].train.lr is not None:
            return max(self.candidates, key=merit)
        rungs: dict[str, int] = {}
        for candidate in self.candidates:
            if repr(candidate.model) not in rungs:
                rungs[repr(candidate.model)] = _climb(candidate, _FIRST_RATE, merit)
        winner = max(self.candidates, key=lambda each: merit(_at(each, rungs[repr(each.model)])))
        return _at(winner, _climb(winner, rungs[repr(winner.model)], merit))


def _candidates(experiment: Experiment, task: Task) -> Iterator[Experiment]:
    if experiment.method.name is None and experiment.method.options:
        raise InputError(
            f"method.{min(experiment.method.options)} is no key of every method. Check its "
            "spelling, and set method.name to the method that it belongs to."
        )
    if experiment.model.names:
        models = [experiment.model.name]
    elif experiment.model.hidden is not None:
        models = ["mlp"]
    elif len(task.shape) == 3 and min(task.shape[1:]) >= 16:
        models = ["cnn"]
    else:
        models = ["linear", "mlp"]
    for model in models:
        for method in [experiment.method.name] if experiment.method.name else CANDIDATES:
            yield experiment.but(model={"name": model}, method={"name": method})


def _climb(candidate: Experiment, start: int, merit: Callable[[Experiment], Merit]) -> int:
    """The rung of the ladder of rates from which neither neighbour is better."""
    rung = start
    for step in (1, -1):
        while 0 <= rung + step < len(_SGD_RATES):
            here, there = (merit(_at(candidate, r)) for r in (rung, rung + step))
            # Where both rates diverge, the way out is down.
            if not (there > here or (step < 0 and there == here and here[0] < 0)):
                break
            rung += step
        if rung != start:
            break
    return rung


def _at(candidate: Experiment, rung: int) -> Experiment:
    rates = _SGD_RATES if candidate.train.optimizer == "sgd" else _ADAM_RATES
    return candidate.but(train={"lr": rates[rung]})
