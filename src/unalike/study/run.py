"""One run from end to end: check everything, train the method and its baselines, and score them."""

from collections.abc import Mapping
from typing import Any

from unalike.config.experiment import Experiment
from unalike.core.errors import InputError
from unalike.engine.executors import selection
from unalike.engine.executors.trial_pool import InlinePool
from unalike.engine.recipes import with_defaults
from unalike.engine.simulation.backend import SimulationBackend
from unalike.engine.storage.directory import RUN, RunDirectory
from unalike.study.conclusion import conclude
from unalike.study.context import RunContext
from unalike.study.evaluation.baselines import parts_of
from unalike.study.evaluation.contributions import contributions
from unalike.study.evaluation.results import TrainedMethod
from unalike.study.leaderboard import Leaderboard, settle
from unalike.study.onboarding.warm_start import leave
from unalike.study.progress import Progress
from unalike.study.simulation_context import SimulationContext
from unalike.study.trainings import Trainings
from unalike.study.tuning.search import Search


class SingleMethodRun:
    """A method and its baselines, wherever clients are. Making one refuses what cannot work."""

    def __init__(self, context: RunContext) -> None:
        self._context, experiment = context, context.experiment
        context.check_names()
        if experiment.fallback or experiment.gate.loss is not None:
            key = "fallback" if experiment.fallback else "gate.loss"
            if "alone" not in experiment.baselines:
                raise InputError(f'{key} compares with training alone. Add "alone" to baselines.')
        if experiment.fallback or experiment.report.contributions:
            key = "fallback" if experiment.fallback else "report.contributions"
            if not context.disclosed.validation.any():
                raise InputError(f"{key} goes by validation rows. Give data.split a share of them.")
        self._main = Search.over(experiment, context.task, context.check, context.learners())
        self._baselines = {
            name: Search.over(context.baseline(name), context.task, context.check)
            for baseline in experiment.baselines
            if baseline in context.baselines
            for name in context.parts(baseline)
        }

    @property
    def searches(self) -> bool:
        """Whether validation rows have a say in the method's settings."""
        return self._main.open and bool(self._context.disclosed.validation.any())

    def train(self, directory: RunDirectory, trainings: Trainings) -> Leaderboard:
        fallback = self._context.experiment.fallback
        chosen = with_defaults(trainings.choose(self._main), self._context.objects)
        job = trainings.job(chosen, "method", directory.rounds)
        main = trainings.finish(job, None if fallback else directory.models)
        baselines: dict[str, TrainedMethod] = {}
        for name, search in {} if main.course["diverged"] else self._baselines.items():
            baselines[name] = trainings.baseline(name, search, main)
        if "alone" in baselines and (control := self._context.control(chosen)):
            name = control.method.label
            baselines[name] = trainings.baseline(name, Search([control], 0), main)
        leave(directory, trainings.backend, [main])
        alone = parts_of("alone", baselines)
        offered = {main.name: main} | alone if fallback else {}
        return Leaderboard(main, baselines, offered, best_federated=main.name)


class SimulatedRun:
    """Making one reads the data and refuses what cannot work. It writes nothing."""

    kind = RUN

    def __init__(self, experiment: Experiment, given: object, objects: Mapping[str, Any]) -> None:
        self.experiment = with_defaults(experiment, objects)
        self.context = SimulationContext(self.experiment, given, objects)
        self._solo = SingleMethodRun(self.context)

    def carry_out(
        self, directory: RunDirectory, workers: int | None, progress: Progress
    ) -> dict[str, Any]:
        """Do whatever `directory` still lacks, and return the results."""
        context, experiment, runtime = self.context, self.experiment, self.context.runtime
        context.open(directory, progress)
        with selection.executor_for(runtime, experiment.engine, workers) as executor:
            trainings = Trainings(
                directory, SimulationBackend(runtime, executor), progress, context.traits
            )
            standing = self._solo.train(directory, trainings)
            found, main = settle(context, directory, standing, trainings.store)[0], standing.leader
            if experiment.report.contributions and not main.course["diverged"]:
                lane = InlinePool(trainings.backend)
                found["contributions"] = contributions(context, trainings, lane, main)
        tuned = self._solo.searches or experiment.fallback
        return conclude(context, directory, found, progress, tuned)


def raise_if_diverged(found: Mapping[str, Any], directory: RunDirectory) -> None:
    course = found["training"]
    # A comparison goes on with the methods that held, and its verdict says if none did.
    if course["diverged"] and "methods" not in found:
        raise InputError(
            f"Every client's numbers became NaN or infinite in round {course['rounds']}, so "
            f"training stopped. {directory.path} holds the last good models. Lower train.lr (it "
            f"was {course['lr']}), or set train.clip."
        )
