"""Ways to propose the next point of a search space, given how the earlier ones did.

A sampler is a generator: it yields a point, and is sent that point's trial. Its sequence follows
from the seed and the trials alone, so a resumed search walks through the same points again.
"""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import optuna

from unalike.core.seeds import derive
from unalike.study.tuning.spaces import LR, Point, SearchSpace

# Validation rows are few. Another rate must win by so many standard errors, or this share of loss.
_OTHER_RATE, _LOWER_LOSS = 0.1, 0.005
# Training that took this many rounds to peak would only be slower at a lower rate.
_SLOW_ROUNDS = 25
_TRIES_FOR_A_NEW_POINT = 30


@dataclass(frozen=True)
class Trial:
    """A short training's `merit` on validation rows: higher is better, give or take `error`.

    In an `unstable` trial, some client's numbers stopped being finite. Where the score can be high
    by luck, settings are compared `by_loss`.
    """

    merit: float
    error: float
    kept_round: int
    unstable: bool
    loss: float = math.inf
    by_loss: bool = False

    @property
    def slow(self) -> bool:
        return self.kept_round >= _SLOW_ROUNDS and not self.unstable

    @property
    def badness(self) -> float:
        """One finite number to minimise."""
        value = self.loss if self.by_loss else -self.merit
        return 1e30 if self.unstable or not math.isfinite(value) else value

    def beats(self, other: "Trial", errors: float) -> bool:
        if self.unstable != other.unstable:
            return other.unstable
        return self.merit > other.merit + errors * other.error

    def has_better_rate(self, other: "Trial") -> bool:
        if self.by_loss and self.unstable == other.unstable:
            return self.loss < other.loss * (1 - _LOWER_LOSS)
        return self.beats(other, _OTHER_RATE)


Tried = tuple[Point, Trial]
Sampler = Generator[Point, Trial, Tried | None]
"""One that returns a point has chosen it. Otherwise the least bad trial wins."""


def least_bad(tried: Sequence[Tried]) -> Tried:
    return min(tried, key=lambda pair: pair[1].badness)


def climb_rates(space: SearchSpace, start: Point, directions: Sequence[int]) -> Sampler:
    """Move along the ladder of learning rates for as long as that clearly pays."""
    here, trial = start, (yield start)
    for step in directions if start else ():
        while 0 <= here[LR] + step < len(space.values[LR]):
            if trial.unstable if step > 0 else trial.slow:
                break
            other = yield (point := {LR: here[LR] + step})
            # Where two rates both diverge, the way out is down.
            if not (other.has_better_rate(trial) or trial.unstable):
                break
            here, trial = point, other
        if here is not start:
            break
    return here, trial


def try_neighbours(space: SearchSpace) -> Sampler:
    """A point next to the best so far, the lower first. For few options, each dear to try."""
    tried = [(space.first, (yield space.first))]
    while True:
        best, known = least_bad(tried)[0], [point for point, _ in tried]
        near = [
            best | {key: best[key] + step}
            for key, values in space.values.items()
            for step in (-1, 1)
            if 0 <= best[key] + step < len(values)
        ]
        if (point := next((own for own in near if own not in known), None)) is None:
            return None
        tried.append((point, (yield point)))


def sample_by_tpe(space: SearchSpace) -> Sampler:
    """Each model at the usual settings and at a lower rate; then optuna's proposals, or a grid."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    seed = derive(space.experiment.seed, "tuning", space.name) % 2**32
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=2, seed=seed))
    # Ladders are searched as whole numbers, so that neighbours inform each other.
    axes: dict[str, optuna.distributions.BaseDistribution] = {
        key: optuna.distributions.IntDistribution(0, len(values) - 1)
        for key, values in space.values.items()
    }
    models = [{"model.name": i} for i in range(len(space.values.get("model.name", ())))]
    lower = [{LR: space.first[LR] - 1}] if space.first.get(LR) else []
    opening = [space.first | model | rate for rate in ({}, *lower) for model in models or [{}]]
    tried: list[Tried] = []

    def proposals() -> Iterator[Point]:
        yield from opening
        for _ in range(0 if space.exhaustive else _TRIES_FOR_A_NEW_POINT):
            asked = study.ask(axes)
            study.tell(asked, state=optuna.trial.TrialState.FAIL)
            # With so few trials, none can be spared for a rate far from the best so far.
            if abs(asked.params.get(LR, 0) - least_bad(tried)[0].get(LR, 0)) < 2:
                yield asked.params
        yield from space.points()

    while len(tried) < space.size:
        known = [point for point, _ in tried]
        point = next(own for own in proposals() if own not in known)
        trial = yield point
        tried.append((point, trial))
        study.add_trial(
            optuna.trial.create_trial(params=point, distributions=axes, value=trial.badness)
        )
    return None
