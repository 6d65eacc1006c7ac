"""Tune every contender with the same number of trials: by optuna, or over the user's grid."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace

import optuna

from unalike.config.experiment import Experiment
from unalike.core.registry import learner_of
from unalike.core.seeds import derive
from unalike.engine.executors.trial_pool import TrialJob, TrialPool
from unalike.study.trainings import Trainings
from unalike.study.tuning.contenders import Contender, Point
from unalike.study.tuning.search import Trial

_MOST_TRIAL_ROUNDS = 40
_TRIES_FOR_A_NEW_POINT = 30


class Tuner:
    """One contender's trials, in a sequence that follows from the seed and their outcomes."""

    def __init__(self, contender: Contender, trials: int) -> None:
        self.contender, self.tried = contender, list[tuple[Point, Trial]]()
        self._size = math.prod(map(len, contender.space.values()))
        self.most = self._size if contender.exhaustive else min(trials, self._size)
        self._opening = contender.opening()
        if (learns := bool(learner_of(contender.experiment.method.name))) and self._size == 1:
            self.most = 0
        self._climbs = learns and not contender.exhaustive
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        seed = derive(contender.experiment.seed, "tuning", contender.name) % 2**32
        self._study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(n_startup_trials=2, seed=seed)
        )
        # Ladders are searched as whole numbers, so that neighbours inform each other.
        self._axes: dict[str, optuna.distributions.BaseDistribution] = {
            key: optuna.distributions.IntDistribution(0, len(values) - 1)
            for key, values in contender.space.items()
        }

    @property
    def done(self) -> bool:
        return len(self.tried) >= self.most or (self._climbs and self._next_step() is None)

    def _next_step(self) -> Point | None:
        """A point next to the best so far, the lower first. Few options, each dear to try."""
        best, known = self._best(len(self.tried)), [point for point, _ in self.tried]
        near = (
            best | {key: best[key] + step}
            for key, values in self.contender.space.items()
            for step in (-1, 1)
            if 0 <= best[key] + step < len(values)
        )
        return next((point for point in (best, *near) if point not in known), None)

    @property
    def fit(self) -> float:
        """Its least validation loss so far."""
        return min((trial.fit for _, trial in self.tried if not trial.unstable), default=math.inf)

    def propose(self) -> Point:
        known = [point for point, _ in self.tried]
        if self._climbs and (step := self._next_step()) is not None:
            return step
        for point in self._opening:
            if point not in known:
                return point
        for _ in range(0 if self.contender.exhaustive else _TRIES_FOR_A_NEW_POINT):
            trial = self._study.ask(self._axes)
            self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
            # With so few trials, none can be spared for a rate far from the best so far.
            near = (
                abs(trial.params.get("train.lr", 0) - self._best(len(known)).get("train.lr", 0)) < 2
            )
            if near and trial.params not in known:
                return trial.params
        return next(point for point in self.contender.points() if point not in known)

    def tell(self, point: Point, trial: Trial) -> None:
        self.tried.append((point, trial))
        self._study.add_trial(
            optuna.trial.create_trial(params=point, distributions=self._axes, value=trial.badness)
        )

    def best(self, among: int) -> Experiment:
        """Of the first `among` trials."""
        return self.contender.at(self._best(among))

    def _best(self, among: int) -> Point:
        tried = self.tried[:among]
        return min(tried, key=lambda pair: pair[1].badness)[0] if tried else self._opening[0]


def tune(
    tuners: Sequence[Tuner],
    trainings: Trainings,
    lanes: TrialPool,
    seconds: float | None,
    most: int | None,
) -> int:
    """Run trials, always for whoever has had fewest, and return how many of them count.

    None starts after `seconds`, nor beyond a contender's `most`. Where time runs out, only as many
    count as every contender has had.
    """
    start, running = time.monotonic(), dict[Future[None], tuple[Tuner, Point, TrialJob]]()
    # With little time, trials are cut short so that each contender gets two.
    allowance = None if seconds is None else seconds * lanes.count / (2 * len(tuners))
    total = sum(tuner.most for tuner in tuners)

    def wanting() -> list[Tuner]:
        return [t for t in tuners if not t.done and (most is None or len(t.tried) < most)]

    with trainings.progress.stage("Tuning"):
        while True:
            busy = [tuner for tuner, _, _ in running.values()]
            free = [tuner for tuner in wanting() if tuner not in busy]
            if seconds is not None and time.monotonic() - start > seconds:
                free = []
            if free and len(running) < lanes.count:
                tuner = min(free, key=lambda each: len(each.tried))
                point = tuner.propose()
                job = trainings.trial(tuner.contender.at(point), tuner.contender.cost)
                if (known := trainings.known(job.experiment)) is not None:
                    tuner.tell(point, known)
                    continue
                rounds = min(job.horizon.rounds, job.experiment.rounds or _MOST_TRIAL_ROUNDS)
                job = replace(job, horizon=replace(job.horizon, rounds=rounds, seconds=allowance))
                running[lanes.start(job)] = tuner, point, job
            elif not running:
                return min(
                    (len(t.tried) for t in wanting()), default=total if most is None else most
                )
            else:
                for done in wait(running, return_when=FIRST_COMPLETED).done:
                    done.result()
                    tuner, point, job = running.pop(done)
                    tuner.tell(point, trainings.record(job))
                trainings.progress.advance(sum(len(t.tried) for t in tuners), total, "", "trial")
