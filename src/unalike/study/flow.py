"""`run` and `compare` in a simulation, from end to end: read, agree, train, judge, write.

A coordinator of real sites takes the same steps from `plan_run` or `plan_comparison` on, and each
site those from `deliver_models` on. Every step does only what the directory still lacks, so the
same code resumes a run.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from unalike.config.experiment import Experiment
from unalike.core.errors import InputError
from unalike.core.files import read_json, write_json
from unalike.core.results import Results
from unalike.engine.executors import selection
from unalike.engine.executors.trial_pool import InlinePool, TrialPool, parallel_pool
from unalike.engine.plan import devices
from unalike.engine.recipes import with_defaults
from unalike.engine.requests import Executor
from unalike.engine.simulation.backend import SimulationBackend
from unalike.engine.storage.directory import COMPARISON, RUN, RunDirectory
from unalike.engine.system import usable_cores
from unalike.inspection.inspect import inspect_data
from unalike.inspection.label_counts import label_counts
from unalike.study.context import SimulationContext, load_context
from unalike.study.delivery import deliver_models
from unalike.study.evaluation import contributions
from unalike.study.evaluation.scores import build_results
from unalike.study.evaluation.verdict import judge
from unalike.study.onboarding import score_newcomers
from unalike.study.plans import plan_run, train_comparison, train_run
from unalike.study.progress import Progress
from unalike.study.series import Comparison, Series, plan_series
from unalike.study.stored_inspection import without_small_cells
from unalike.study.trainings import Trainings

OpenDirectory = Callable[[Experiment, Mapping[str, str], str], RunDirectory]
"""Starts or reopens the run with these settings, fingerprints and kind.

Until it is called there is no directory, so whatever is refused leaves nothing behind.
"""


def run(
    experiment: Experiment,
    given: object,
    objects: Mapping[str, Any],
    open_directory: OpenDirectory,
    workers: int | None,
    progress: Progress,
) -> Results:
    """One method and its baselines. `given` is data, and `objects` are code, from Python."""
    experiment = with_defaults(experiment, objects)
    context = load_context(experiment, given, objects)
    plan = plan_run(context, begun=not experiment.data.guarded)

    directory = open_directory(experiment, context.fingerprints, RUN)
    context.begin(directory, progress)
    with selection.executor_for(context.runtime, experiment.engine, workers) as executor:
        backend = SimulationBackend(context.runtime, executor)
        trainings = Trainings(directory, backend, progress, context.traits)
        leaderboard = train_run(context, plan, trainings)
        delivered = deliver_models(context, directory, leaderboard, trainings.store)
        results = build_results(context, directory, leaderboard, *delivered)
        if experiment.report.contributions and not results.training.diverged:
            added = contributions.measure(
                context, trainings, InlinePool(backend), leaderboard.leader
            )
            results = results.but(contributions=added)
    return _finish(context, directory, results, progress, plan.tunes or experiment.fallback)


def compare(
    experiment: Experiment,
    given: object,
    objects: Mapping[str, Any],
    open_directory: OpenDirectory,
    workers: int | None,
    progress: Progress,
) -> Results:
    """Many methods, on each split of a series. The first is done last, and sums up the others."""
    series = plan_series(experiment, given, objects)
    first = series.take(0)

    directory = open_directory(experiment, first.context.fingerprints, COMPARISON)
    others = [_repeat(series, n, directory, workers, progress) for n in range(1, len(series))]
    if others:
        progress.say(series.title(0))
    results = _compare_once(first, directory, workers, progress, series.deadline(0))
    return _finish(first.context, directory, series.sum_up(results, others), progress, tuned=True)


def _compare_once(
    comparison: Comparison,
    directory: RunDirectory,
    workers: int | None,
    progress: Progress,
    deadline: float | None,
) -> Results:
    context, contenders, newcomers = comparison
    context.begin(directory, progress)
    with _workers_for(context, workers, len(contenders)) as (executor, pool):
        backend = SimulationBackend(context.runtime, executor)
        trainings = Trainings(directory, backend, progress, context.traits)
        leaderboard = train_comparison(context, contenders, trainings, pool, deadline)
        delivered = deliver_models(context, directory, leaderboard, trainings.store)
        results = build_results(context, directory, leaderboard, *delivered)
        # Not the winner: a method that shields clients from a harmful one also hides the harm.
        first = next(iter(leaderboard.contenders.values()))
        if contributions.are_wanted(context, first, max(own.cost for own in contenders)):
            added = contributions.measure(context, trainings, pool, first)
            results = results.but(contributions=added)
    if newcomers and (scores := score_newcomers(context, newcomers, directory, progress)):
        results = results.but(newcomers=scores)
    if context.experiment.report.html:
        inspected = inspect_data(context.data, context.experiment.data, context.experiment.seed)
        write_json(directory.inspection, without_small_cells(inspected, context.data))
    return results


def _repeat(
    series: Series, number: int, parent: RunDirectory, workers: int | None, progress: Progress
) -> Results:
    """A comparison on another fold, seed or point of the sweep, in a directory of its own."""
    directory = RunDirectory(parent.repeats / str(number))
    if directory.results.exists():
        return Results.model_validate(read_json(directory.results))
    progress.say(series.title(number))
    comparison, progress = series.take(number), progress.fresh()
    context = comparison.context
    with directory.locked():
        if not directory.manifest.exists():
            directory.start(context.experiment, context.fingerprints, COMPARISON)
        results = _compare_once(comparison, directory, workers, progress, series.deadline(number))
        return _finish(context, directory, results, progress, tuned=True)


@contextmanager
def _workers_for(
    context: SimulationContext, workers: int | None, trainings: int
) -> Iterator[tuple[Executor, TrialPool]]:
    """Trainings side by side, unless dividing their rounds would use the workers better."""
    runtime, engine, cores = context.runtime, context.experiment.engine, workers or usable_cores()
    local = engine.executor == "processes" and devices(engine)[0].type == "cpu"
    if local and cores > 1 and (len(context.task.shape) == 1 or cores <= trainings):
        with parallel_pool(runtime, min(cores, trainings)) as pool:
            yield runtime, pool
    else:
        with selection.executor_for(runtime, engine, workers) as executor:
            yield executor, InlinePool(SimulationBackend(runtime, executor))


def _finish(
    context: SimulationContext,
    directory: RunDirectory,
    results: Results,
    progress: Progress,
    tuned: bool,
) -> Results:
    results = judge(context, results, progress, tuned)
    write_results(context, directory, results)
    directory.tidy()
    return results


def write_results(context: SimulationContext, directory: RunDirectory, results: Results) -> None:
    """`results.json` comes last, since its arrival marks the run as finished."""
    if context.experiment.report.html:
        write_json(directory.labels, label_counts(context.data))
    write_json(directory.results, results.plain())


def raise_if_diverged(results: Mapping[str, Any], directory: RunDirectory) -> None:
    training = results["training"]
    # A comparison goes on with the methods that held, and its verdict says if none did.
    if training["diverged"] and "methods" not in results:
        raise InputError(
            f"Every client's numbers became NaN or infinite in round {training['rounds']}, so "
            f"training stopped. {directory.path} holds the last good models. Lower train.lr (it "
            f"was {training['lr']}), or set train.clip."
        )
