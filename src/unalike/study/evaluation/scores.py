"""From predictions to each client's scores, gain and verdict, and their summary.

A verdict mostly goes by the delivered model's figures on its test rows. Where it goes by others,
those are the `evidence`. Undefined scores are skipped, and counted.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from unalike.core.baselines import ALONE, POOLED
from unalike.core.metrics import METRICS, Array, Metric
from unalike.core.results import ClientScores, Evidence, Figures, Results, Scores, Summary
from unalike.study.evaluation import paired
from unalike.study.evaluation.client_verdicts import judge_clients
from unalike.study.evaluation.paired import Gain, Sample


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
    joint = gain.interval(among) if gain else None
    return ClientScores(
        score=score, alone=alone, pooled=pooled, **_gain_fields(gain), joint_interval=joint
    )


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
        score = weighted([own.score for own in judged], sizes)
        overall = _gain_fields(paired.weighted(gains, sizes))
        summary = summary.but(
            evidence=Evidence(weighted=score, **overall, method=_stand_ins(judged))
        )
    verdicts = judge_clients(gains, sizes, among)
    clients = {name: own.but(**said) for (name, own), said in zip(clients.items(), verdicts)}
    return Scores(clients=clients, summary=summary)


def with_stand_in(client: ClientScores, other: ClientScores, method: str) -> ClientScores:
    """A client that chose only its own models is judged by another method, not against itself."""
    return client.but(
        evidence=Evidence(score=other.score, **_gain_fields(gain_in(other)), method=method)
    )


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
