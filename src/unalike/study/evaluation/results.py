"""Build a run's `Results`: each client's test scores beside the baselines', and their summaries."""

from collections.abc import Callable, Mapping
from statistics import fmean
from typing import Any

import numpy as np

from unalike.core.baselines import ALONE, Baseline, baseline_of
from unalike.core.metrics import Metric, metrics_of
from unalike.core.results import Results, Scores, TrainingSummary
from unalike.data.rows import SPLITS
from unalike.engine.storage.directory import FORMAT, RunDirectory
from unalike.engine.transport import Census
from unalike.models.factory import label
from unalike.study.context import SimulationContext
from unalike.study.evaluation.breakdowns import score_groups, score_periods
from unalike.study.evaluation.paired import Sample
from unalike.study.evaluation.scores import score_predictions, spread, with_stand_in, with_verdicts
from unalike.study.trainings import Leaderboard, TrainedMethod, parts_of


def build_results(
    context: SimulationContext,
    directory: RunDirectory,
    leaderboard: Leaderboard,
    delivered: TrainedMethod,
    baselines: Mapping[str, TrainedMethod],
    among: int | None = None,
) -> Results:
    """From rows that are at hand. A real site is one `among` several clients."""

    def score(trained: TrainedMethod) -> Scores:
        return score_method(context, trained, baselines, among)

    rows, scores, metrics = context.rows, score(delivered), metrics_of(context.task)
    clients, sizes = dict(scores.clients), rows.counts("test").tolist()
    for number, (name, client) in enumerate(scores.clients.items()):
        y, ours = context.labels[rows.span(number, "test")], delivered.predicted[number]
        clients[name] = client.but(
            metrics={key: metric.score(ours, y) for key, metric in metrics.items()},
            digest=delivered.stored[number]["digest"],
            **{"choice": delivered.choices[number]} if delivered.choices else {},
        )
    spreads = {
        key: spread([own.metrics[key] for own in clients.values()], sizes, metric)
        for key, metric in metrics.items()
    }
    scores = Scores(clients=clients, summary=scores.summary.but(metrics=spreads))
    at_home = [n for n, own in clients.items() if own.choice and all(map(baseline_of, own.choice))]
    if at_home and (best := leaderboard.offered.get(leaderboard.best_federated or "")):
        theirs = score(best).clients
        clients |= {n: with_stand_in(clients[n], theirs[n], best.name) for n in at_home}
        scores = with_verdicts(clients, scores.summary, sizes, among or len(sizes))
    alone = baselines[ALONE].predicted if ALONE in baselines else None
    sections: dict[str, Any] = {
        "groups": score_groups(context, delivered.predicted, alone),
        "encoding": {"bytes_up": context.data.bytes_up, "bytes_down": context.data.bytes_down},
        "baselines": {
            name: _summarise_baseline(context, own, parts_of(Baseline(name), leaderboard.baselines))
            for name, own in baselines.items()
        },
    }
    if context.experiment.data.periods:
        every = {**leaderboard.contenders, **baselines}
        sections["periods"] = score_periods(context, leaderboard.leader, every)
    return assemble(context.metric, directory, leaderboard, delivered, scores, score, **sections)


def assemble(
    metric: Metric,
    directory: RunDirectory,
    leaderboard: Leaderboard,
    delivered: TrainedMethod,
    scores: Scores,
    score: Callable[[TrainedMethod], Scores],
    **sections: Any,
) -> Results:
    """`scores` are those of what was `delivered`, and `score` gives a contender's by itself."""
    clients = scores.clients
    if leaderboard.contenders:
        choices = [own.choice for own in clients.values() if own.choice]
        methods, by_client = {}, {name: dict[str, float | None]() for name in clients}
        for method, trained in leaderboard.contenders.items():
            theirs = score(trained)
            for name, own in theirs.clients.items():
                by_client[name][method] = own.score
            methods[method] = theirs.summary.but(
                chosen=sum(choice.get(method, 0) for choice in choices) / max(len(choices), 1),
                training=trained.summary,
                log=trained.job.log.relative_to(directory.path).as_posix(),
            )
        clients = {name: own.but(methods=by_client[name]) for name, own in clients.items()}
        sections.update(winner=leaderboard.leader.name, trials=leaderboard.trials, methods=methods)
    return Results(
        format=FORMAT,
        metric=metric.name,
        method=label(delivered.experiment.method.name or ""),
        clients=clients,
        summary=scores.summary,
        privacy=delivered.privacy,
        training=delivered.summary,
        **sections,
    )


def score_method(
    context: SimulationContext,
    trained: TrainedMethod,
    baselines: Mapping[str, TrainedMethod],
    among: int | None = None,
) -> Scores:
    """By the run's own metric."""
    rows = context.rows
    tests = {name: Sample.of(rows, context.labels, n) for n, name in enumerate(rows.names)}
    theirs = {name: baseline.predicted for name, baseline in baselines.items()}
    if ALONE in theirs:
        # Without training rows, a client has no model of its own to compare with.
        trains = rows.counts("train") > 0
        theirs[ALONE] = [own if has else own * np.nan for own, has in zip(theirs[ALONE], trains)]
    scores = score_predictions(context.metric, trained.predicted, theirs, tests, among)
    return with_traffic(scores, context.census, trained)


def with_traffic(scores: Scores, census: Census, trained: TrainedMethod) -> Scores:
    """With each client's rows, model, rounds and bytes, and the totals of the bytes."""
    counts, clients = {split: getattr(census, split).tolist() for split in SPLITS}, {}
    for number, name in enumerate(census.names):
        rounds, up, down = trained.traffic.get(name, (0, 0, 0))
        rows = {split: counts[split][number] for split in SPLITS}
        clients[name] = scores.clients[name].but(
            rows=rows, model=trained.models[number], rounds=rounds, bytes_up=up, bytes_down=down
        )
    summary = scores.summary.but(
        bytes_up=sum(own.bytes_up for own in clients.values()),
        bytes_down=sum(own.bytes_down for own in clients.values()),
    )
    return Scores(clients=clients, summary=summary)


def _summarise_baseline(
    context: SimulationContext, blend: TrainedMethod, parts: Mapping[str, TrainedMethod]
) -> TrainingSummary:
    if not blend.choices:
        return blend.summary
    entries = {
        name: {
            "model": part.summary.model,
            "score": score_method(context, part, {}).summary.weighted,
            "chosen": fmean(choice.get(name, 0) for choice in blend.choices),
        }
        for name, part in parts.items()
    }
    return blend.summary.but(parts=entries)
