"""From predictions to `Results`: each client's scores, gain and verdict, and their summaries.

A verdict mostly goes by the delivered model's figures on its test rows. Where it goes by others,
those are the `evidence`. Undefined scores are skipped, and counted.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, replace
from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import binomtest

from unalike.core.baselines import ALONE, POOLED, Baseline, baseline_of
from unalike.core.metrics import METRICS, Array, Metric, decisions, metrics_of
from unalike.core.outcomes import labels_of
from unalike.core.results import (
    ClientScores,
    Evidence,
    Figures,
    Results,
    Scores,
    Section,
    Summary,
    TrainingSummary,
)
from unalike.data.rows import SPLITS, Rows
from unalike.engine.client.replay_memory import CHANGES
from unalike.engine.storage.directory import FORMAT
from unalike.engine.storage.journal import Journal
from unalike.engine.transport import Census
from unalike.models.factory import label
from unalike.study.context import LocalContext
from unalike.study.evaluation import paired
from unalike.study.evaluation.paired import Gain, Sample, judge_clients
from unalike.study.evaluation.regression import find_regression, read_own_estimates
from unalike.study.trainings import ByMethod, Leaderboard, TrainedMethod, parts_of

Scorer = Callable[[TrainedMethod], Scores]
Group = Mapping[int, Any]
"""By client number, which of its test rows are in a group."""


def build_results(
    context: LocalContext,
    leaderboard: Leaderboard,
    delivered: TrainedMethod,
    baselines: ByMethod,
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
            **read_own_estimates(delivered.stored[number]),
            **{"choice": delivered.choices[number]} if delivered.choices else {},
        )
    spreads = {
        key: spread([own.metrics[key] for own in clients.values()], sizes, metric)
        for key, metric in metrics.items()
    }
    scores = Scores(clients=clients, summary=scores.summary.but(metrics=spreads))
    at_home = [n for n, own in clients.items() if own.choice and all(map(baseline_of, own.choice))]
    if at_home and (best := leaderboard.offered.get(leaderboard.best_federated or "")):
        # A client that chose only its own models is judged by another method, not against itself.
        theirs = score(best).clients
        for name in at_home:
            figures = {"score": theirs[name].score, **_gain_fields(gain_in(theirs[name]))}
            clients[name] = clients[name].but(evidence=Evidence(**figures, method=best.name))
        scores = with_verdicts(clients, scores.summary, sizes, among or len(sizes))
    alone = baselines[ALONE].predicted if ALONE in baselines else []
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
    return assemble(
        context.metric, replace(leaderboard, leader=delivered), scores, score, **sections
    )


def assemble(
    metric: Metric, leaderboard: Leaderboard, scores: Scores, score: Scorer, **sections: Any
) -> Results:
    """`scores` are those of the leader as it was delivered, and `score` gives a contender's."""
    clients, delivered = scores.clients, leaderboard.leader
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
                log=f"{trained.job.log.parent.name}/{trained.job.log.name}",
            )
        clients = {name: own.but(methods=by_client[name]) for name, own in clients.items()}
        sections.update(winner=delivered.name, trials=leaderboard.trials, methods=methods)
    every = {delivered.name: delivered, **leaderboard.offered}
    if refitted := [name for name, own in every.items() if own.refit]:
        sections["refitted"] = refitted
    sections |= find_regression(leaderboard)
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
    context: LocalContext,
    trained: TrainedMethod,
    baselines: ByMethod,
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
    context: LocalContext, blend: TrainedMethod, parts: ByMethod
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


def score_predictions(
    metric: Metric,
    ours: Sequence[Array],
    baselines: Mapping[str, Sequence[Array]],
    tests: Mapping[str, Sample],
    among: int | None = None,
) -> Scores:
    """Predictions are in the order of `tests`. These may be only some `among` all clients."""
    clients, pooling_gains, among = {}, [], among or len(tests)
    for number, (name, test) in enumerate(tests.items()):
        mine, theirs = ours[number], {key: own[number] for key, own in baselines.items()}
        scores = _score_client(metric, mine, theirs, test, among)
        if scores.score is None and len(test.y) and mine.ndim == 2:
            fallback = _score_client(METRICS["accuracy"], mine, theirs, test, among)
            scores = scores.but(fallback={"metric": "accuracy"} | fallback.plain())
        clients[name] = scores
        if POOLED in theirs:
            pooling_gains.append(paired.gain(metric, theirs[POOLED], mine, test))
    sizes = [len(test.y) for test in tests.values()]
    return summarise(metric, clients, sizes, among, paired.weighted(pooling_gains, sizes))


def _score_client(
    metric: Metric, ours: Array, baselines: Mapping[str, Array], test: Sample, among: int
) -> ClientScores:
    theirs = {name: metric.score(predicted, test.y) for name, predicted in baselines.items()}
    gain = paired.gain(metric, ours, baselines[ALONE], test) if ALONE in baselines else None
    score = metric.score(ours, test.y)
    return client_scores(score, theirs.get(ALONE), theirs.get(POOLED), gain, among)


def client_scores(
    score: float | None, alone: float | None, pooled: float | None, gain: Gain | None, among: int
) -> ClientScores:
    figures, joint = _gain_fields(gain), gain.interval(among) if gain else None
    return ClientScores(score=score, alone=alone, pooled=pooled, **figures, joint_interval=joint)


def summarise(
    metric: Metric,
    clients: Mapping[str, ClientScores],
    sizes: Sequence[int],
    among: int,
    pooling_gain: Gain | None = None,
) -> Scores:
    """`sizes` are the clients' test rows."""
    every = list(clients.values())
    summary = Summary(
        **spread([own.score for own in every], sizes, metric),
        **_means(every, sizes, ALONE, POOLED),
        **_gain_fields(paired.weighted(list(map(gain_in, every)), sizes)),
        pooled_gain_interval=pooling_gain.interval() if pooling_gain else None,
    )
    return with_verdicts(clients, summary, sizes, among)


def with_verdicts(
    clients: Mapping[str, ClientScores], summary: Summary, sizes: Sequence[int], among: int
) -> Scores:
    """Where every client is judged by `evidence`, so is the summary."""
    judged = [own.judged for own in clients.values()]
    gains = list(map(gain_in, judged))
    if any(gains) and all(own.evidence for own, gain in zip(judged, gains) if gain):
        score, gain = weighted([own.score for own in judged], sizes), paired.weighted(gains, sizes)
        evidence = Evidence(weighted=score, **_gain_fields(gain), method=_stand_ins(judged))
        summary = summary.but(evidence=evidence)
    verdicts = judge_clients(gains, sizes, among)
    clients = {name: own.but(**said) for (name, own), said in zip(clients.items(), verdicts)}
    return Scores(clients=clients, summary=summary)


def cross_fit(folds: Sequence[Results]) -> Results:
    """The first of these results, judged by all of them. Their test rows do not overlap."""

    def combine(each: Sequence[Figures], rows: Sequence[int], score: str, **more: Any) -> Evidence:
        each = [own.judged for own in each]
        gain = paired.cross_fitted(list(map(gain_in, each)), rows)
        means = _means(each, rows, score, ALONE, POOLED)
        return Evidence(**means, **_gain_fields(gain), **more, method=_stand_ins(each))

    clients, totals = {}, []
    for name, client in folds[0].clients.items():
        each = [fold.clients[name] for fold in folds if name in fold.clients]
        rows = [own.rows["test"] for own in each]
        clients[name] = client.but(evidence=combine(each, rows, "score", test_rows=sum(rows)))
        totals.append(sum(rows))
    # Not from the clients' evidence: one's stand-in is no part of what the others gain.
    rows = [sum(own.rows["test"] for own in fold.clients.values()) for fold in folds]
    overall = combine([fold.summary for fold in folds], rows, "weighted", folds=len(folds))
    summary = folds[0].summary.but(evidence=overall)
    judged = with_verdicts(clients, summary, totals, len(clients))
    return folds[0].but(clients=judged.clients, summary=summary)


def gain_in(figures: Figures) -> Gain | None:
    return None if figures.gain is None else Gain(figures.gain, *figures.gain_error or [None])


def weighted(scores: Sequence[float | None], rows: Sequence[int]) -> float | None:
    pairs = [(score, count) for score, count in zip(scores, rows) if score is not None]
    return sum(v * n for v, n in pairs) / sum(n for _, n in pairs) if pairs else None


def spread(scores: Sequence[float | None], rows: Sequence[int], metric: Metric) -> dict[str, Any]:
    known = [score for score in scores if score is not None]
    worst = sorted(known, reverse=not metric.higher_is_better)[: math.ceil(len(known) / 10)]
    return {
        "mean": float(np.mean(known)) if known else None,
        "weighted": weighted(scores, rows),
        "worst": worst[0] if known else None,
        "worst_tenth": float(np.mean(worst)) if known else None,
        "std": float(np.std(known)) if known else None,
        "undefined": len(scores) - len(known),
    }


def _gain_fields(gain: Gain | None) -> dict[str, Any]:
    return {
        "gain": gain and gain.value,
        "gain_interval": gain and gain.interval(),
        "gain_error": gain and list(astuple(gain)[1:]),
    }


def _means(each: Sequence[Figures], rows: Sequence[int], *fields: str) -> dict[str, Any]:
    return {str(name): weighted([getattr(own, name) for own in each], rows) for name in fields}


def _stand_ins(each: Iterable[Figures]) -> str | None:
    return " or ".join(dict.fromkeys(own.stand_in for own in each if own.stand_in)) or None


def score_groups(context: LocalContext, ours: list[Array], alone: list[Array]) -> list[Section]:
    """An entry for each way of grouping. A group's scores are means over its clients' own.

    A column's value that too few people in the test rows have is not named, only counted.
    """
    rows, named = context.rows, context.experiment.report.groups
    numbers = {name: number for number, name in enumerate(rows.names)}
    ways: dict[str | None, dict[str, Group]] = {}
    if named:
        ways[None] = {g: {numbers[name]: slice(None) for name in own} for g, own in named.items()}
    for column, (words, codes) in context.data.strata.items():
        own = [codes[rows.span(number, "test")] for number in range(len(rows.names))]
        ways[column] = {w: dict(enumerate(c == i for c in own)) for i, w in enumerate(words)}
    found = []
    for by, members in ways.items():
        scored = {
            group: _score_group(context, picked, ours, alone)
            for group, picked in members.items()
            if by is None or len(np.unique(_people(rows, picked))) >= rows.min_people
        }
        rates = [own["tpr"] for own in scored.values() if own["tpr"] is not None]
        gap = max(rates) - min(rates) if len(rates) > 1 else None
        too_small = len(members) - len(scored)
        found.append({"column": by, "groups": scored, "tpr_gap": gap, "too_small": too_small})
    return found


def _people(rows: Rows, picked: Group) -> Array:
    return np.concatenate([rows.people(rows.span(n, "test"))[own] for n, own in picked.items()])


def _score_group(
    context: LocalContext, picked: Group, ours: list[Array], alone: list[Array]
) -> Section:
    labels, task = context.labels, context.task
    ys = {n: labels[context.rows.span(n, "test")][rows] for n, rows in picked.items()}
    sizes, metrics = [len(y) for y in ys.values()], metrics_of(task)

    def mean(name: str, predicted: Sequence[Array]) -> float | None:
        scores = [metrics[name].score(predicted[n][picked[n]], y) for n, y in ys.items()]
        return weighted(scores, sizes)

    own = context.metric.name
    found: Section = {
        "rows": sum(sizes),
        **Figures(score=mean(own, ours), alone=mean(own, alone) if alone else None).plain(),
        "metrics": {name: mean(name, ours) for name in metrics},
        "tpr": None,
        "tpr_interval": None,
    }
    if task.classes == 2:
        positive = {n: labels_of(y) == 1 for n, y in ys.items()}
        of_positives = np.concatenate([ours[n][picked[n]][own] for n, own in positive.items()])
        hits = decisions(of_positives, task.weights)
        positives = _people(context.rows, picked)[np.concatenate(list(positive.values()))]
        if len(np.unique(positives)) >= context.rows.min_people:
            interval = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
            found |= {"tpr": float(hits.mean()), "tpr_interval": list(map(float, interval))}
    return found


def score_periods(context: LocalContext, main: TrainedMethod, trained: ByMethod) -> Section:
    """Scores, alarms and forgetting under each training. Only `main` has them for each client."""
    keys = context.experiment.data.periods
    assert keys is not None
    every = {main.name: main, **trained}
    methods = {name: _follow_periods(context, own) for name, own in every.items()}
    clients = {name: own.pop("clients") for name, own in methods.items()}[main.name]
    found = {"starts": keys.starts, "rounds": keys.rounds, "method": main.name}
    return found | {"methods": methods, "clients": clients}


def _follow_periods(context: LocalContext, trained: TrainedMethod) -> Section:
    rows, metric, keys = context.rows, context.metric, context.experiment.data.periods
    assert keys is not None
    every, labels = range(len(keys.starts)), context.labels
    lines = Journal.open(trained.job.log)
    log = {line["round"]: line["periods"] for line in lines if "periods" in line}
    ends = [log.get((period + 1) * keys.rounds, {}).get("clients", {}) for period in every]
    clients, sizes = {}, []
    for number, name in enumerate(rows.names):
        first = rows.span(number, "test").start
        spans = [rows.span(number, "test", period, period) for period in every]
        own = [trained.predicted[number][s.start - first : s.stop - first] for s in spans]
        final = [metric.score(predicted, labels[span]) for predicted, span in zip(own, spans)]
        clients[name] = _forgetting([end.get(name) for end in ends], final, metric.sign)
        clients[name]["alarms"] = [
            {"round": round, "period": keys.starts[period], "change": CHANGES[change]}
            for round, period, change in (trained.alarms[number] if trained.alarms else ())
        ]
        sizes.append(list(map(len, own)))
    then, final = (
        [weighted([own[key][p] for own in clients.values()], [n[p] for n in sizes]) for p in every]
        for key in ("then", "final")
    )
    curve = [{"round": round, "scores": own["scores"]} for round, own in log.items()]
    return _forgetting(then, final, metric.sign) | {"curve": curve, "clients": clients}


def _forgetting(then: Sequence[float | None], final: Sequence[float | None], sign: int) -> Section:
    """The mean loss on an earlier period's test rows, from that period's end to the run's."""
    pairs = zip(then[:-1], final)
    losses = [sign * (old - new) for old, new in pairs if old is not None and new is not None]
    return {"then": then, "final": final, "forgetting": fmean(losses) if losses else None}
