"""Outside validation: all is done again without some clients, who are then scored on all rows.

Such a repeat is a fold. Its clients agree on an encoding, tune, and choose a method and a round by
their own validation rows, scored under the model that a stranger would get.
"""

import math
import shutil
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from unalike.config.experiment import Experiment, GateSettings, ReportSettings
from unalike.core.errors import InputError, listed, without_cells
from unalike.core.files import read_json, write_json
from unalike.core.messages import Message
from unalike.core.metrics import Metric
from unalike.core.results import ExternalScore, Results, Section
from unalike.core.seeds import derive
from unalike.engine.plan import with_defaults
from unalike.engine.recovery import recover
from unalike.engine.storage.directory import RunDirectory
from unalike.models.client_data import without_client_data
from unalike.study.context import RunContext
from unalike.study.evaluation.scores import spread
from unalike.study.plans import plan_comparison, plan_run, train_best
from unalike.study.progress import Progress
from unalike.study.refitting import refit
from unalike.study.search_spaces import SearchSpace
from unalike.study.strangers import keep_for_strangers
from unalike.study.trainings import TrainingRunner
from unalike.study.tuning import choose_settings

# Each fold costs a whole training, so a fold for each client would cost the square of their number.
_MOST_IN_TURN, _USUAL_FOLDS = 40, 10

External = dict[str, ExternalScore]


class Fold(NamedTuple):
    """`experiment` is for the clients that remain. `deadline` is a monotonic time."""

    number: int
    left_out: list[str]
    experiment: Experiment
    directory: RunDirectory
    deadline: float | None


def check_external(experiment: Experiment) -> None:
    """Refuse what is wrong whatever the data holds."""
    obstacles = {
        "uplink.privacy, since each fold would spend the budget": experiment.uplink.privacy,
        "data that changes between rounds": experiment.data.changes,
        "compare.newcomers": experiment.compare.newcomers,
        "clock.trace": experiment.clock and experiment.clock.trace,
        "clients whose models differ": len(experiment.model.in_use) > 1 or experiment.model.clients,
    }
    if experiment.compare.external and (found := [key for key, own in obstacles.items() if own]):
        raise InputError(f"compare.external cannot be had with {found[0]}. Remove one of the two.")


def deal_folds(experiment: Experiment, names: Sequence[str]) -> list[list[str]]:
    """Who is left out of each. Among many, a client's lot depends on the names alone."""
    count = experiment.compare.external
    if count is True:
        count = len(names) if len(names) <= _MOST_IN_TURN else _USUAL_FOLDS
    if count >= len(names):
        return [[name] for name in names]
    drawn = sorted(names, key=lambda name: derive(experiment.seed, "external", name.casefold()))
    return [drawn[number::count] for number in range(count)]


def plan_external(context: RunContext, spaces: Sequence[SearchSpace]) -> list[list[str]]:
    """The folds, if any are asked for. `spaces` are the run's. It says what they will cost."""
    experiment, names = context.experiment, context.census.names
    if not experiment.compare.external:
        return []
    check_external(experiment)
    if len(names) < 2:
        raise InputError(
            "compare.external leaves one client out, and there is no other. Remove it."
        )
    methods = dict.fromkeys(own.name for own in keep_for_strangers(context, spaces))
    folds = deal_folds(experiment, names)
    whom = "client" if len(folds) == len(names) else f"of {len(folds)} groups of clients"
    context.notices.append(
        f"Outside validation tunes and trains {listed(methods)} {len(folds)} more times, without "
        f"each {whom} in turn. Each time costs about as much as the run's own training of them."
    )
    return folds


@dataclass(frozen=True)
class ExternalValidation:
    """The folds of the run in `directory`. They share the time until any `deadline`."""

    experiment: Experiment
    folds: Sequence[list[str]]
    directory: RunDirectory
    progress: Progress
    deadline: float | None = None

    def run(self, validate: Callable[[Fold], External]) -> External:
        """Those that the directory still lacks. A fold that fails does not lose the run."""
        found, folder = External(), self.directory.work / "external"
        for number, left_out in enumerate(self.folds):
            done, work = folder / f"{number}.json", RunDirectory(folder / str(number))
            if not done.exists():
                self.progress.say(
                    f"Outside validation {number + 1} of {len(self.folds)}: without "
                    f"{listed(left_out)}."
                )
                work.path.mkdir(parents=True, exist_ok=True)
                experiment = _without(self.experiment, left_out)
                recover(work, experiment)
                try:
                    scores = validate(Fold(number, left_out, experiment, work, self._share(number)))
                except InputError as error:
                    scores = dict.fromkeys(
                        left_out, ExternalScore.lacking(without_cells(str(error)))
                    )
                write_json(done, {name: own.plain() for name, own in scores.items()})
            shutil.rmtree(work.path, ignore_errors=True)
            found |= {name: ExternalScore(**own) for name, own in read_json(done).items()}
        return found

    def _share(self, number: int) -> float | None:
        now = time.monotonic()
        return self.deadline and now + (self.deadline - now) / (len(self.folds) - number)


def _without(experiment: Experiment, names: Collection[str]) -> Experiment:
    """With no word of these clients, and with nothing but the federated training."""
    absent = [name for name in experiment.schedule.absent if name not in names]
    if (corrupt := experiment.faults.corrupt) and corrupt.clients:
        clients = [name for name in corrupt.clients if name not in names]
        corrupt = corrupt.model_copy(update={"clients": clients}) if clients else None
    return experiment.but(
        baselines=[],
        fallback=False,
        gate=GateSettings(),
        report=ReportSettings(html=False, contributions=False),
        schedule={"absent": absent, "test_every": 0},
        faults={"corrupt": corrupt},
    )


def plan_fold(context: RunContext, compare: bool) -> list[SearchSpace]:
    spaces = plan_comparison(context) if compare else plan_run(context).method
    return keep_for_strangers(context, spaces)


class FoldModel(NamedTuple):
    """What a fold's clients have chosen, and what a stranger is given of it.

    The method's `notices` may name clients, and so stay with the server.
    """

    experiment: Experiment
    welcome: Message
    training: Section
    notices: list[str]


def train_fold(
    context: RunContext,
    spaces: Sequence[SearchSpace],
    trainings: TrainingRunner,
    compare: bool,
    deadline: float | None,
) -> FoldModel:
    """As `compare` or `run` would, refit included."""
    if compare:
        best = train_best(context, spaces, trainings, deadline)
    else:
        chosen = with_defaults(choose_settings(spaces, trainings), context.objects)
        best = trainings.finish(trainings.job(chosen, "method", trainings.directory.rounds), None)
    if context.experiment.refit or not compare:
        best = refit(best, trainings)
    if best.summary.blew_up or best.summary.collapsed:
        raise InputError(f"Training under {best.name} blew up. Lower train.lr, or set train.clip.")
    training = best.final.job.training(trainings.backend)
    server, state = training.coordinator, training.state(training.checkpoint.kept)
    left = server.plan.method.welcome(state, server.trainees)
    welcome = {key: without_client_data(own, server.layouts[0]) for key, own in left.items() if own}
    course = best.summary.model_dump(include={"method", "model", "lr", "kept_round"})
    notices = [*server.plan.method.notices(state, server.members)]
    return FoldModel(best.experiment, welcome, course | {"refitted": bool(best.refit)}, notices)


def add_external(results: Results, found: Mapping[str, ExternalScore], metric: Metric) -> Results:
    """The summary's `interval` is for the `mean`, and takes the clients as a sample of clients."""
    if not found:
        return results
    found = {name: found[name] for name in results.clients if name in found}
    scores = [own.score for own in found.values()]
    summary: dict[str, Any] = spread(scores, [own.rows or 0 for own in found.values()], metric)
    summary["interval"] = None
    if len(known := [score for score in scores if score is not None]) > 1:
        error = float(np.std(known, ddof=1)) / math.sqrt(len(known))
        reach, most = (
            float(stdtrit(len(known) - 1, 0.975)) * error,
            1 if metric.sign > 0 else np.inf,
        )
        summary["interval"] = [max(summary["mean"] - reach, 0), min(summary["mean"] + reach, most)]
    return results.but(external=found, external_summary=summary)
