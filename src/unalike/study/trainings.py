"""Train candidates in a run directory: briefly to choose among them, and then one in full."""

import math
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from unalike.aggregation.corruption import corrupt_among
from unalike.config.experiment import Experiment
from unalike.core.metrics import metric_for
from unalike.core.registry import learner_of
from unalike.core.seeds import derive
from unalike.engine.executors.trial_pool import TrialJob
from unalike.engine.requests import NOT_FINITE
from unalike.engine.server.coordinator import Validation
from unalike.engine.server.rounds import Checkpoint, Training
from unalike.engine.server.stopping import StoppingRule, merit
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.journal import Journal
from unalike.engine.transport import Backend, FinalPredictions
from unalike.models.factory import label
from unalike.study.evaluation.client_health import ClientHealth
from unalike.study.evaluation.guarantee import guarantee
from unalike.study.evaluation.results import TrainedMethod
from unalike.study.progress import Progress
from unalike.study.tuning.search import Search, Trial

# A trial's length is bounded by a count of multiplications, and not by the clock, so that the
# choice repeats. Each row costs some overhead too, here in multiplications.
_WORK_A_TRIAL, _OVERHEAD_A_ROW, _SHORTEST_TRIAL = 2e11, 1e5, 3
# A model whose loss is this many times a constant prediction's has blown up, though it is finite.
_UNSTABLE = 10


class Trainings:
    """`traits` are figures of each client that are at hand, by words that name them."""

    def __init__(
        self,
        directory: RunDirectory,
        backend: Backend,
        progress: Progress,
        traits: Callable[[], Mapping[str, Mapping[str, float]]] = dict,
    ) -> None:
        self._directory, self.progress, self.backend, self._traits = (
            directory,
            progress,
            backend,
            traits,
        )
        self._validation_rows = int(backend.census.validation.sum())
        self._validated = self._validation_rows > 0
        self._trials = Journal(directory.trials)
        self._tried = {repr(trial["settings"]): trial for trial in self._trials}

    def choose(self, search: Search) -> Experiment:
        if not search.open:
            return search.candidates[0]
        if not self._validated:
            chosen = search.blind()
            self.progress.notice(
                "There are no validation rows to choose settings by, or at no client of "
                f"data.min_count people, so {_describe(chosen)} is a guess. Set them, give "
                "data.split a larger validation share, or lower data.min_count."
            )
            return chosen
        return search.best(lambda candidate: self._attempt(candidate, search))

    def folder(self, role: str) -> Path:
        return self._directory.work / role

    def job(self, experiment: Experiment, role: str, log: Path, shown: bool = True) -> TrialJob:
        """A training in full. The report draws more of one that is `shown`."""
        report = experiment.report
        horizon = StoppingRule.of(experiment, self._validated)
        diagnosed = shown and (report.html or report.tensorboard) and not self.backend.real
        horizon = replace(horizon, diagnosed=diagnosed, followed=True)
        return TrialJob(experiment, self.folder(role), log, horizon)

    def finish(self, job: TrialJob, models: Path | None) -> TrainedMethod:
        """Train to the end, and predict the held-out rows from the kept round."""
        training, experiment = job.training(self.backend), job.experiment
        self._run(training, job.horizon, _describe(experiment))
        at = training.checkpoint
        self.progress.say(f"{_describe(experiment)}: kept round {at.kept} of {at.round}.")
        if at.out_of_time:
            self.progress.notice(
                f"The budget stopped {experiment.method.label} after round {at.round}."
            )
        if at.out_of_budget:
            self.progress.notice(
                f"The privacy budget stopped {experiment.method.label} after round {at.round}."
            )
        # Real sites are given their models together, once all trainings are over.
        delivered = [] if self.backend.real else training.deliver(models)
        # Predicting a constant gives at most log(classes), or half the variance of 1.
        constant = math.log(self.backend.encoding.task.classes or math.e**0.5)
        course = _choices(experiment) | {
            "weight_decay": experiment.train.weight_decay or 0.0,
            "rounds": at.round,
            "kept_round": at.kept,
            "own_rounds": len(at.own.departures),
            "validation": at.best and at.best.score,
            "improving": self._validated
            and at.improved == at.round
            and not experiment.data.periods,
            "unstable": (at.best is not None and (at.best.loss or 0) > _UNSTABLE * constant)
            or at.kept >= (at.collapsed or math.inf),
            "diverged": at.diverged,
            "out_of_time": at.out_of_time,
        }
        plan, layouts = training.coordinator.plan, {m.layout for m in training.coordinator.members}
        channels = (plan.method.uploads(op, own) for op in plan.method.ops for own in layouts)
        course["shares"] = any(c.like is None or c.like for own in channels for c in own.values())
        course |= plan.method.summary(training.state(at.kept), plan.task) if at.kept else {}
        if (seconds := training.coordinator.transport.now) is not None:
            course["clock"] = seconds
        return TrainedMethod(
            job,
            course,
            models=[member.layout.model for member in training.coordinator.members],
            predicted=[own.predicted for own in delivered],
            validated=[own.validated for own in delivered],
            stored=[own.stored for own in delivered],
            traffic=self._read_log(training),
            merit=merit(at.best, training.coordinator.plan.metric) if at.best else (),
            privacy=guarantee(training),
            alarms=[own.alarms for own in delivered],
        )

    def baseline(self, name: str, search: Search, main: TrainedMethod) -> TrainedMethod:
        """It is `main` itself, if that has just the settings that it would have."""
        chosen, logs = self.choose(search), self._directory.baselines
        logs.mkdir(exist_ok=True)
        job = self.job(chosen, name, logs / f"{name}.jsonl", shown=False)
        return main if chosen == main.experiment else self.finish(job, None)

    def deliveries(self, job: TrialJob, models: Path | None) -> list[FinalPredictions]:
        """Of a job that has ended."""
        return job.training(self.backend).deliver(models)

    def store(self, trained: TrainedMethod, models: Path) -> TrainedMethod:
        return replace(trained, stored=[own.stored for own in self.deliveries(trained.job, models)])

    def trial(self, candidate: Experiment, cost: int) -> TrialJob:
        """A short training. `cost` is the most multiplications of a row under any candidate."""
        folder = self.folder(f"trial-{derive(repr(_key(candidate)))}")
        return TrialJob(
            candidate, folder, folder / "rounds.jsonl", self._trial_horizon(candidate, cost)
        )

    def known(self, candidate: Experiment) -> Trial | None:
        """How its trial went, if it has had one."""
        if (record := self._tried.get(repr(_key(candidate)))) is None:
            return None
        metric = metric_for(candidate.metric, self.backend.encoding.task)
        validation = Validation(**record["validation"])
        loss = math.inf if validation.loss is None else validation.loss
        value = -loss if validation.score is None else metric.sign * validation.score
        # Rough standard errors: of a share, and of the root of a mean square.
        is_share = metric.higher_is_better and validation.score is not None
        variance = max(value * (1 - value), 0) if is_share else value * value / 2
        error = math.sqrt(variance / self._validation_rows) if math.isfinite(variance) else 0
        telling = loss if metric.fickle else None
        return Trial(value, error, record["kept_round"], record["unstable"], telling, loss)

    def record(self, job: TrialJob) -> Trial:
        """Note how a trial went, and clear it away."""
        at, log = Checkpoint.read(job.folder), list(Journal(job.log))
        assert at.best is not None
        corrupt = self._corrupt(job.experiment)
        record = {
            "settings": _key(job.experiment),
            "rounds": at.round,
            "kept_round": at.kept,
            "validation": asdict(at.best),
            "unstable": any(
                reason == NOT_FINITE and name not in corrupt
                for line in log
                for name, reason in line["screened"].items()
            ),
        }
        for way in ("bytes_up", "bytes_down"):
            record[way] = sum(r[way] + r.get("validation", {}).get(way, 0) for r in log)
        self._trials.append(record)
        self._tried[repr(record["settings"])] = record
        shutil.rmtree(job.folder)
        trial = self.known(job.experiment)
        assert trial is not None
        return trial

    def _attempt(self, candidate: Experiment, search: Search) -> Trial:
        if (trial := self.known(candidate)) is not None:
            return trial
        job = self.trial(candidate, search.cost)
        training = job.training(self.backend)
        self._run(training, job.horizon, f"Trying {_describe(candidate)}")
        return self.record(job)

    def _trial_horizon(self, experiment: Experiment, cost: int) -> StoppingRule:
        rows = int(self.backend.census.train.sum()) * experiment.schedule.fraction
        work = rows * experiment.train.epochs * (cost + _OVERHEAD_A_ROW)
        horizon = StoppingRule.patient(experiment)
        rounds = min(
            experiment.rounds or horizon.rounds, max(_WORK_A_TRIAL / work, _SHORTEST_TRIAL)
        )
        if not experiment.schedule.evaluate_every:
            return StoppingRule(
                int(min(rounds, StoppingRule.of(experiment, self._validated).rounds))
            )
        return replace(horizon, rounds=int(rounds))

    def _run(self, training: Training, horizon: StoppingRule, title: str) -> None:
        metric = training.coordinator.plan.metric.name

        def watch(done: int, total: int, best: Validation | None) -> None:
            known = best is not None and best.score is not None
            note = f", validation {metric} {best.score:.4g}" if best and known else ""
            self.progress.advance(done, total, note)

        with self.progress.stage(title):
            training.run(horizon, watch)

    def _sizes(self) -> dict[str, float]:
        census = self.backend.census
        return {name: rows for name, rows in zip(census.names, census.train.tolist()) if rows}

    def _corrupt(self, experiment: Experiment) -> frozenset[str]:
        """Those whose faults are rehearsed, and so say nothing of the settings."""
        return corrupt_among(experiment.faults.corrupt, list(self._sizes()), experiment.seed)

    def _read_log(self, training: Training) -> dict[str, list[int]]:
        """Each client's rounds and bytes. What went wrong on the way becomes a notice."""
        experiment = training.coordinator.plan.experiment
        corrupt, sizes = self._corrupt(experiment), self._sizes()
        health, traits = ClientHealth(training.log), {"number of rows": sizes, **self._traits()}
        for notice in health.notices(experiment.method.label, corrupt, traits):
            self.progress.notice(notice)
        return health.traffic


def _choices(experiment: Experiment) -> dict[str, Any]:
    method = experiment.method.model_dump(exclude_none=True)
    lr = None if learner_of(experiment.method.name) else experiment.train.lr
    return {"method": method, "model": experiment.model.names, "lr": lr}


def _key(candidate: Experiment) -> dict[str, Any]:
    """What tells one trial from another."""
    train = candidate.train.model_dump(exclude_defaults=True, exclude={"lr"})
    train = {key: value for key, value in train.items() if value}
    model = candidate.model.model_dump(exclude_defaults=True, exclude={"name"})
    return _choices(candidate) | {"fraction": candidate.schedule.fraction} | train | model


def _describe(experiment: Experiment) -> str:
    method, models = experiment.method, experiment.model.in_use
    model = label(min(models)) if len(models) == 1 else f"{len(models)} models"
    if learner_of(method.name):
        return method.label
    return f"{method.label} ({model}, lr {experiment.train.lr:g})"
