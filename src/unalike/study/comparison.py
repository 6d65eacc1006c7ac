"""One comparison in simulation: a contest on one split, and each client's choice."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from unalike.core.baselines import baseline_of
from unalike.core.registry import learner_of
from unalike.data.rows import Rows
from unalike.engine import executors
from unalike.engine.directory import RunDirectory
from unalike.engine.files import write_json
from unalike.engine.lanes import Lanes, OneLane, lanes
from unalike.engine.orders import Executor
from unalike.engine.plan import devices
from unalike.engine.simulation import Simulated
from unalike.engine.system import usable_cores
from unalike.experiment.schema import Experiment
from unalike.inspection import inspect_data
from unalike.study.contest import Contest
from unalike.study.contributions import contributions
from unalike.study.grounds import Grounds
from unalike.study.held_out import members_and_newcomers, scored_as_newcomers
from unalike.study.progress import Progress
from unalike.study.results import Finished
from unalike.study.standing import settle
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
        self.grounds = Grounds(experiment, given, objects)
        self._contest = Contest(self.grounds)

    def carry_out(
        self, directory: RunDirectory, workers: int | None, progress: Progress, end: float | None
    ) -> dict[str, Any]:
        """Do whatever `directory` still lacks, by the monotonic time `end`. Returns the results."""
        grounds, experiment = self.grounds, self.grounds.experiment
        grounds.open(directory, progress)
        with self._places(workers) as (executor, places):
            venue = Simulated(grounds.host, executor)
            trainings = Trainings(directory, venue, progress, grounds.traits)
            standing = self._contest.train(directory, trainings, places, end)
            found, _ = settle(grounds, directory, standing, trainings.store)
            # Not the winner: a method that shields clients from a harmful one also hides the harm.
            first = next(iter(standing.contenders.values()))
            if not baseline_of(first.name) and self._wants_contributions(first):
                found["contributions"] = contributions(grounds, trainings, places, first)
        if self._newcomers is not None:
            found |= scored_as_newcomers(grounds, self._newcomers, directory, progress)
        if experiment.report.html:
            inspected = inspect_data(grounds.data, experiment.data, experiment.seed)
            write_json(directory.inspection, without_small_cells(inspected, grounds.data))
        return found

    @contextmanager
    def _places(self, workers: int | None) -> Iterator[tuple[Executor, Lanes]]:
        """Trainings side by side, unless dividing their rounds would use the workers better."""
        host, engine = self.grounds.host, self.grounds.experiment.engine
        cores, count = workers or usable_cores(), len(self._contest.contenders)
        local = engine.executor == "processes" and devices(engine)[0].type == "cpu"
        if local and cores > 1 and (len(self.grounds.task.shape) == 1 or cores <= count):
            with lanes(host, min(cores, count)) as several:
                yield host, several
        else:
            with executors.executor_for(host, engine, workers) as executor:
                yield executor, OneLane(Simulated(host, executor))

    def _wants_contributions(self, trained: Finished) -> bool:
        experiment, rows = self.grounds.experiment, self.grounds.rows
        if experiment.report.contributions is not None:
            return experiment.report.contributions
        cost = (
            max(contender.cost for contender in self._contest.contenders)
            * trained.experiment.train.epochs
        )
        work = len(rows.names) * trained.course["kept_round"] * rows.counts("train").sum() * cost
        unhurried = experiment.compare.budget is None and not learner_of(trained.name)
        return unhurried and len(rows.names) <= _FEW_CLIENTS and bool(work <= _LITTLE_WORK)
