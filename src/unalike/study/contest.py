"""Tune and train every contender, wherever the clients are."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import replace

import tomli_w

from unalike.config.experiment import Experiment
from unalike.core.baselines import baseline_of
from unalike.core.errors import InputError, listed
from unalike.core.registry import learner_of
from unalike.engine.executors.trial_pool import TrialJob, TrialPool
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.files import read_json, replace_file, write_json
from unalike.study.context import RunContext
from unalike.study.evaluation.results import TrainedMethod
from unalike.study.leaderboard import Leaderboard
from unalike.study.onboarding.warm_start import leave
from unalike.study.trainings import Trainings
from unalike.study.tuning.contenders import contenders
from unalike.study.tuning.tuner import Tuner, tune

# Shares of the time that is left: for tuning, and then for training in full.
_TUNING, _TRAINING = 0.5, 0.75
# After so many trials, a log loss or an RMSE of so many times the trees' is hopeless.
_FIRST_TRIALS, _FAR_BEHIND = 2, 1.07


class Contest:
    """Making one refuses what cannot work."""

    def __init__(self, context: RunContext) -> None:
        context.check_names()
        if context.real and context.experiment.compare.newcomers:
            raise InputError(
                "compare.newcomers holds clients out of a simulation. Remove it: a real newcomer "
                "runs `unalike onboard` once the run is over."
            )
        if not context.disclosed.validation.any():
            raise InputError(
                "compare tunes and chooses on validation rows, and there are none, or at no client "
                "of data.min_count people. Give data.split a larger share of them, or use `run`."
            )
        self._context = context
        self._experiment, self.contenders = context.experiment, contenders(context)

    def train(
        self, directory: RunDirectory, trainings: Trainings, places: TrialPool, end: float | None
    ) -> Leaderboard:
        """Do whatever `directory` still lacks, by the monotonic time `end`."""
        tuned, trials = self._tune(trainings, places, end)
        if "alone" in self._context.baselines:
            controls = {own.method.name: own for own in map(self._context.control, tuned) if own}
            tuned += controls.values()
        trained = self._train(directory, trainings, places, tuned, end)
        offered = {name: own for name, own in trained.items() if baseline_of(name) != "pooled"}
        winner = _winner(offered)
        replace_file(directory.rounds, winner.job.log.read_bytes())
        best = winner.experiment.but(baselines=self._experiment.baselines)
        content = {key: value for key, value in best.plain().items() if key != "compare"}
        replace_file(directory.best, tomli_w.dumps(content).encode())
        leave(directory, trainings.backend, sorted(offered.values(), key=lambda o: o is not winner))
        baselines = {name: own for name, own in trained.items() if baseline_of(name)}
        federated = {name: own for name, own in offered.items() if name not in baselines}
        runner_up = _winner(federated).name if federated else None
        return Leaderboard(winner, baselines, offered, trained, trials, runner_up)

    def _tune(
        self, trainings: Trainings, places: TrialPool, end: float | None
    ) -> tuple[list[Experiment], int]:
        """Each contender's best settings, and the most trials that any of them had."""
        tuners = [Tuner(own, self._experiment.compare.trials) for own in self.contenders]
        # Once full trainings have begun, a resumed comparison must not tune any further.
        settled = trainings.folder("tuned") / "trials.json"
        most, until = (
            (read_json(settled), None) if settled.exists() else (None, _share(_TUNING, end))
        )
        if any(learner_of(tuner.contender.name) and tuner.most for tuner in tuners):
            start = time.monotonic()
            first = _FIRST_TRIALS if most is None else min(most, _FIRST_TRIALS)
            tune(tuners, trainings, places, until, first)
            until = until and max(until - (time.monotonic() - start), 1e-3)
            tuners = self._hopeful(tuners, trainings)
        count = tune(tuners, trainings, places, until, most)
        if most is None:
            settled.parent.mkdir(parents=True, exist_ok=True)
            write_json(settled, count)
        if count < max(tuner.most for tuner in tuners):
            trainings.progress.notice(f"The budget allowed each method {count} of its trials.")
        return [tuner.best(count) for tuner in tuners], min(count, max(t.most for t in tuners))

    def _hopeful(self, tuners: list[Tuner], trainings: Trainings) -> list[Tuner]:
        """Default networks far behind the trees are tuned no further, and only the best stays.

        Training alone always gets all its trials, since every gain is measured from it.
        """
        named = {*(self._experiment.compare.methods or ()), self._experiment.method.label}
        margin = _FAR_BEHIND if self._context.task.classes else _FAR_BEHIND**2
        bar = margin * min(t.fit for t in tuners if learner_of(t.contender.name))
        behind = [
            tuner
            for tuner in tuners
            if tuner.tried and tuner.fit > bar and not tuner.contender.exhaustive
            if (name := tuner.contender.name) not in named and baseline_of(name) != "alone"
        ]
        for tuner in behind:
            tuner.most = len(tuner.tried)
        federated = [t for t in tuners if not baseline_of(t.contender.name)]
        networks = [t for t in federated if not learner_of(t.contender.name)]
        best = min(networks, key=lambda tuner: tuner.fit, default=None)
        if dropped := [t for t in behind if t in networks and t is not best]:
            trainings.progress.notice(
                f"Left out of the comparison after {_FIRST_TRIALS} trials each, far behind the "
                f"trees on validation rows: {listed(t.contender.name for t in dropped)}."
            )
        return [tuner for tuner in tuners if tuner not in dropped]

    def _train(
        self,
        directory: RunDirectory,
        trainings: Trainings,
        places: TrialPool,
        tuned: Sequence[Experiment],
        end: float | None,
    ) -> dict[str, TrainedMethod]:
        waves, left = -(-len(tuned) // places.count), _share(_TRAINING, end)
        jobs: dict[str, TrialJob] = {}
        for number, experiment in enumerate(tuned):
            name = experiment.method.label
            folder, stem = (
                (directory.baselines, name) if baseline_of(name) else (directory.methods, number)
            )
            folder.mkdir(exist_ok=True)
            job = trainings.job(
                experiment, f"method-{number}", folder / f"{stem}.jsonl", not baseline_of(name)
            )
            jobs[name] = replace(job, horizon=replace(job.horizon, seconds=left and left / waves))
        if places.count > 1:
            with trainings.progress.stage("Training"):
                # Baselines first: `alone` waits for every client to stall, and takes longest.
                started = [places.start(job) for job in reversed(jobs.values())]
                for count, done in enumerate(as_completed(started), 1):
                    done.result()
                    trainings.progress.advance(count, len(jobs), "", "method")
        return {name: trainings.finish(job, None) for name, job in jobs.items()}


def _winner(trained: Mapping[str, TrainedMethod]) -> TrainedMethod:
    """The best on validation rows of those that did not diverge. In a tie, the first."""
    return max(trained.values(), key=lambda own: (not own.course["diverged"], own.merit))


def _share(share: float, end: float | None) -> float | None:
    return None if end is None else share * max(end - time.monotonic(), 1e-3)
