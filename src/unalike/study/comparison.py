"""One comparison in simulation: a contest on one split, and each client's choice."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from unalike.config.experiment import Experiment
from unalike.core.baselines import baseline_of
from unalike.core.registry import learner_of
from unalike.data.rows import Rows
from unalike.engine.executors import selection
from unalike.engine.executors.trial_pool import InlinePool, TrialPool, lanes
from unalike.engine.plan import devices
from unalike.engine.requests import Executor
from unalike.engine.simulation.backend import SimulationBackend
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.files import write_json
from unalike.engine.system import usable_cores
from unalike.inspection.inspect import inspect_data
from unalike.study.contest import Contest
from unalike.study.evaluation.contributions import contributions
from unalike.study.evaluation.results import TrainedMethod
from unalike.study.leaderboard import settle
from unalike.study.onboarding.held_out import members_and_newcomers, scored_as_newcomers
from unalike.study.progress import Progress
from unalike.study.simulation_context import SimulationContext
from unalike.study.stored_inspection import without_small_cells
from unalike.study.trainings import Trainings

# Unasked, contributions are measured only where that is quick.
_FEW_CLIENTS, _LITTLE_WORK = 10, 2e11


class Comparison:
    """Making one reads the data and refuses what cannot work. It writes nothing."""

    def __init__(self, experiment: Experiment, given: object, objects: Mapping[str, Any]) -> None:
        self._newcomers: Rows | None = None
        if experiment.compare.newcomers:
            given, self._newcomers = members_and_newcomers(experiment, given)
        self.context = SimulationContext(experiment, given, objects)
        self._contest = Contest(self.context)

    def carry_out(
        self, directory: RunDirectory, workers: int | None, progress: Progress, end: float | None
    ) -> dict[str, Any]:
        """Do whatever `directory` still lacks, by the monotonic time `end`. Returns the results."""
        context, experiment = self.context, self.context.experiment
        context.open(directory, progress)
        with self._places(workers) as (executor, places):
            backend = SimulationBackend(context.runtime, executor)
            trainings = Trainings(directory, backend, progress, context.traits)
            standing = self._contest.train(directory, trainings, places, end)
            found, _ = settle(context, directory, standing, trainings.store)
            # Not the winner: a method that shields clients from a harmful one also hides the harm.
            first = next(iter(standing.contenders.values()))
            if not baseline_of(first.name) and self._wants_contributions(first):
                found["contributions"] = contributions(context, trainings, places, first)
        if self._newcomers is not None:
            found |= scored_as_newcomers(context, self._newcomers, directory, progress)
        if experiment.report.html:
            inspected = inspect_data(context.data, experiment.data, experiment.seed)
            write_json(directory.inspection, without_small_cells(inspected, context.data))
        return found

    @contextmanager
    def _places(self, workers: int | None) -> Iterator[tuple[Executor, TrialPool]]:
        """Trainings side by side, unless dividing their rounds would use the workers better."""
        runtime, engine = self.context.runtime, self.context.experiment.engine
        cores, count = workers or usable_cores(), len(self._contest.contenders)
        local = engine.executor == "processes" and devices(engine)[0].type == "cpu"
        if local and cores > 1 and (len(self.context.task.shape) == 1 or cores <= count):
            with lanes(runtime, min(cores, count)) as several:
                yield runtime, several
        else:
            with selection.executor_for(runtime, engine, workers) as executor:
                yield executor, InlinePool(SimulationBackend(runtime, executor))

    def _wants_contributions(self, trained: TrainedMethod) -> bool:
        experiment, rows = self.context.experiment, self.context.rows
        if experiment.report.contributions is not None:
            return experiment.report.contributions
        cost = (
            max(contender.cost for contender in self._contest.contenders)
            * trained.experiment.train.epochs
        )
        work = len(rows.names) * trained.course["kept_round"] * rows.counts("train").sum() * cost
        unhurried = experiment.compare.budget is None and not learner_of(trained.name)
        return unhurried and len(rows.names) <= _FEW_CLIENTS and bool(work <= _LITTLE_WORK)
