"""What `run` trains, wherever the clients are: one method, and then its baselines."""

from typing import NamedTuple

from unalike.core.baselines import ALONE
from unalike.core.errors import InputError
from unalike.engine.recipes import with_defaults
from unalike.study.context import RunContext
from unalike.study.onboarding.warm_start import store_warm_starts
from unalike.study.trainings import Leaderboard, TrainedMethod, Trainings, parts_of
from unalike.study.tuning.spaces import LR, SearchSpace, is_open, search_spaces
from unalike.study.tuning.tuner import choose_settings


class RunPlan(NamedTuple):
    """The candidates for the method, and for each part of a baseline.

    It `tunes` if validation rows have a say in the method's settings.
    """

    method: list[SearchSpace]
    baselines: dict[str, list[SearchSpace]]
    tunes: bool


def plan_run(context: RunContext, begun: bool = False) -> RunPlan:
    """Raises InputError for whatever cannot work.

    A run that an earlier release has `begun` goes on as it did, with guessed settings if need be.
    """
    experiment = context.experiment
    context.check_names()
    if experiment.fallback or experiment.gate.loss is not None:
        key = "fallback" if experiment.fallback else "gate.loss"
        if ALONE not in experiment.baselines:
            raise InputError(f'{key} compares with training alone. Add "{ALONE}" to baselines.')
    method = search_spaces(experiment, context.task, context.check, context.learners())
    baselines = {
        name: search_spaces(context.baseline(name), context.task, context.check)
        for baseline in experiment.baselines
        if baseline in context.baselines
        for name in context.parts(baseline)
    }
    unsettled = [spaces for spaces in (method, *baselines.values()) if is_open(spaces)]
    judged = experiment.fallback or experiment.report.contributions
    stops = experiment.rounds is None and not experiment.uplink.privacy
    validates = bool(unsettled or judged or stops) and context.arrange_validation()
    if judged and not validates:
        key = "fallback" if experiment.fallback else "report.contributions"
        raise InputError(f"{key} goes by validation rows. Give data.split a share of them.")
    if unsettled and not (validates or begun):
        raise InputError(_no_guessing(context, unsettled))
    return RunPlan(method, baselines, is_open(method) and validates)


def _no_guessing(context: RunContext, unsettled: list[list[SearchSpace]]) -> str:
    lines: dict[str, str] = {}
    for first, *others in unsettled:
        for key in ("model", "method"):
            name = getattr(first.experiment, key).name
            if any(getattr(own.experiment, key).name != name for own in others):
                lines.setdefault(f"{key}.name", f'"{name}"')
        if first.first:
            lines[LR] = f"{first.values[LR][first.first[LR]]:g}"
    if context.real and context.experiment.uplink.privacy:
        cause, remedy = "Under uplink.privacy, sites send no validation scores", "Choose"
    else:
        cause = (
            f"There are no validation rows{' at one site' * context.real} of data.min_count people"
        )
        remedy = "Give data.split a larger validation share; or choose"
    return (
        f"{cause}, so settings cannot be tuned, and a guess can cost much. {remedy} them on other "
        f"data, and write them, as in: {', '.join(f'{key} = {lines[key]}' for key in lines)}."
    )


def train_run(context: RunContext, plan: RunPlan, trainings: Trainings) -> Leaderboard:
    directory, fallback = trainings.directory, context.experiment.fallback
    chosen = with_defaults(choose_settings(plan.method, trainings), context.objects)
    job = trainings.job(chosen, "method", directory.rounds)
    main = trainings.finish(job, None if fallback else directory.models)
    baselines: dict[str, TrainedMethod] = {}
    for name, spaces in {} if main.summary.diverged else plan.baselines.items():
        baselines[name] = trainings.train_baseline(choose_settings(spaces, trainings), main)
    if ALONE in baselines and (control := context.control(chosen)):
        baselines[control.method.label] = trainings.train_baseline(control, main)
    store_warm_starts(trainings, [main])
    offered = {main.name: main} | parts_of(ALONE, baselines) if fallback else {}
    return Leaderboard(main, baselines, offered, best_federated=main.name)
