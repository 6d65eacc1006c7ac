"""One run from end to end: check everything, train the method and its baselines, and score them."""

from collections.abc import Mapping
from typing import Any

from unalike.core.errors import InputError
from unalike.engine import executors
from unalike.engine.directory import RUN, RunDirectory
from unalike.engine.lanes import OneLane
from unalike.engine.recipes import with_defaults
from unalike.engine.simulation import Simulated
from unalike.experiment.schema import Experiment
from unalike.study.baselines import parts_of
from unalike.study.conclusion import conclude
from unalike.study.contributions import contributions
from unalike.study.grounds import Grounds
from unalike.study.premises import Premises
from unalike.study.progress import Progress
from unalike.study.results import Finished
from unalike.study.search import Search
from unalike.study.standing import Standing, settle
from unalike.study.trainings import Trainings
from unalike.study.welcomes import leave


class Solo:
    """A method and its baselines, wherever clients are. Making one refuses what cannot work."""

    def __init__(self, premises: Premises) -> None:
        self._premises, experiment = premises, premises.experiment
        premises.check_names()
        if experiment.fallback or experiment.gate.loss is not None:
            key = "fallback" if experiment.fallback else "gate.loss"
            if "alone" not in experiment.baselines:
                raise InputError(f'{key} compares with training alone. Add "alone" to baselines.')
        if experiment.fallback or experiment.report.contributions:
            key = "fallback" if experiment.fallback else "report.contributions"
            if not premises.disclosed.validation.any():
                raise InputError(f"{key} goes by validation rows. Give data.split a share of them.")
        self._main = Search.over(experiment, premises.task, premises.check, premises.learners())
        self._baselines = {
            name: Search.over(premises.baseline(name), premises.task, premises.check)
            for baseline in experiment.baselines
            if baseline in premises.baselines
            for name in premises.parts(baseline)
        }

    @property
    def searches(self) -> bool:
        """Whether validation rows have a say in the method's settings."""
        return self._main.open and bool(self._premises.disclosed.validation.any())

    def train(self, directory: RunDirectory, trainings: Trainings) -> Standing:
        fallback = self._premises.experiment.fallback
        chosen = with_defaults(trainings.choose(self._main), self._premises.objects)
        job = trainings.job(chosen, "method", directory.rounds)
        main = trainings.finish(job, None if fallback else directory.models)
        baselines: dict[str, Finished] = {}
        for name, search in {} if main.course["diverged"] else self._baselines.items():
            baselines[name] = trainings.baseline(name, search, main)
        if "alone" in baselines and (control := self._premises.control(chosen)):
            name = control.method.label
            baselines[name] = trainings.baseline(name, Search([control], 0), main)
        leave(directory, trainings.venue, [main])
        alone = parts_of("alone", baselines)
        offered = {main.name: main} | alone if fallback else {}
        return Standing(main, baselines, offered, best_federated=main.name)


class Study:
    """Making one reads the data and refuses what cannot work. It writes nothing."""

    kind = RUN

    def __init__(self, experiment: Experiment, given: object, objects: Mapping[str, Any]) -> None:
        self.experiment = with_defaults(experiment, objects)
        self.grounds = Grounds(self.experiment, given, objects)
        self._solo = Solo(self.grounds)

    def carry_out(
        self, directory: RunDirectory, workers: int | None, progress: Progress
    ) -> dict[str, Any]:
        """Do whatever `directory` still lacks, and return the results."""
        grounds, experiment, host = self.grounds, self.experiment, self.grounds.host
        grounds.open(directory, progress)
        with executors.executor_for(host, experiment.engine, workers) as executor:
            trainings = Trainings(directory, Simulated(host, executor), progress, grounds.traits)
            standing = self._solo.train(directory, trainings)
            found, main = settle(grounds, directory, standing, trainings.store)[0], standing.leader
            if experiment.report.contributions and not main.course["diverged"]:
                lane = OneLane(trainings.venue)
                found["contributions"] = contributions(grounds, trainings, lane, main)
        tuned = self._solo.searches or experiment.fallback
        return conclude(grounds, directory, found, progress, tuned)


def raise_if_diverged(found: Mapping[str, Any], directory: RunDirectory) -> None:
    course = found["training"]
    # A comparison goes on with the methods that held, and its verdict says if none did.
    if course["diverged"] and "methods" not in found:
        raise InputError(
            f"Every client's numbers became NaN or infinite in round {course['rounds']}, so "
            f"training stopped. {directory.path} holds the last good models. Lower train.lr (it "
            f"was {course['lr']}), or set train.clip."
        )
