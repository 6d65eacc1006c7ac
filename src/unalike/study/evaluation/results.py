"""`results.json`: each client's test score beside the baselines', and a summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unalike.config.experiment import Experiment
from unalike.core.baselines import baseline_of
from unalike.core.metrics import METRICS, Array, Metric, metrics_of
from unalike.data.rows import SPLITS
from unalike.engine.executors.trial_pool import TrialJob
from unalike.engine.storage.directory import FORMAT
from unalike.engine.transport import Census
from unalike.models.factory import label
from unalike.study.evaluation import paired
from unalike.study.evaluation.evidence import described, gain_in, judge
from unalike.study.evaluation.groups import groups
from unalike.study.evaluation.paired import Sample
from unalike.study.evaluation.summaries import spread, weighted
from unalike.study.simulation_context import SimulationContext
from unalike.training.inference import targets


@dataclass(frozen=True)
class TrainedMethod:
    """One method's training. Lists are by client number, and `traffic` is rounds, up and down.

    `predicted` is for test rows, and `validated` for validation rows. A blend has `choices`.
    """

    job: TrialJob
    course: dict[str, Any]
    models: list[str]
    predicted: list[Array]
    validated: list[Array]
    stored: list[dict[str, str]]
    traffic: Mapping[str, Sequence[int]]
    merit: tuple[float, ...]
    privacy: dict[str, Any] | None = None
    choices: list[dict[str, float]] | None = None
    alarms: Sequence[Sequence[Sequence[int]]] = ()

    @property
    def experiment(self) -> Experiment:
        return self.job.experiment

    @property
    def name(self) -> str:
        return self.experiment.method.label


def results(
    context: SimulationContext,
    main: TrainedMethod,
    baselines: Mapping[str, TrainedMethod],
    among: int | None = None,
    best_federated: TrainedMethod | None = None,
) -> dict[str, Any]:
    """`among` is the number of clients in all, where these are only some.

    A client that chose only its own models is judged by `best_federated`, and not against itself.
    """
    rows, metric = context.rows, context.metric
    clients, summary = scored(context, main, baselines, among)
    metrics = metrics_of(context.task).values()
    labels = targets(rows.y, context.data.encoding)
    for number, client in enumerate(clients.values()):
        y, ours = labels[rows.span(number, "test")], main.predicted[number]
        client["metrics"] = {each.name: each.score(ours, y) for each in metrics}
        client["digest"] = main.stored[number]["digest"]
        if main.choices is not None:
            client["choice"] = main.choices[number]
    sizes = rows.counts("test").tolist()
    home = [own for own in clients if all(map(baseline_of, clients[own].get("choice", [None])))]
    if home and best_federated:
        theirs = scored(context, best_federated, baselines, among)[0]
        for name in home:
            figures = {key: theirs[name][key] for key in ("score", *described(None))}
            clients[name]["evidence"] = figures | {"method": best_federated.name}
        judge(list(clients.values()), summary, sizes, among or len(sizes))
    summary["metrics"] = {
        each.name: spread([c["metrics"][each.name] for c in clients.values()], sizes, each)
        for each in metrics
    }
    alone = baselines["alone"].predicted if "alone" in baselines else None
    figures = {"clients": clients, "summary": summary}
    return headed(
        metric, main, baselines, figures | {"groups": groups(context, main.predicted, alone)}
    )


def headed(
    metric: Metric,
    main: TrainedMethod,
    baselines: Mapping[str, TrainedMethod],
    figures: dict[str, Any],
) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "metric": metric.name,
        "method": label(main.experiment.method.name or ""),
        **figures,
        "privacy": main.privacy,
        "training": main.course,
        "baselines": {key: baseline.course for key, baseline in baselines.items()},
    }


def scored(
    context: SimulationContext,
    main: TrainedMethod,
    baselines: Mapping[str, TrainedMethod],
    among: int | None = None,
) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """Each client's entry and the summary, by the run's own metric."""
    rows, labels = context.rows, targets(context.rows.y, context.data.encoding)
    tests = [Sample.of(rows, labels, number) for number in range(len(rows.names))]
    others = {key: baseline.predicted for key, baseline in baselines.items()}
    if "alone" in others:
        # Without training rows, a client has no model of its own to compare with.
        trains = rows.counts("train") > 0
        others["alone"] = [
            own if has else own * np.nan for own, has in zip(others["alone"], trains)
        ]
    scores, summary = compared(context.metric, main.predicted, others, tests, among)
    return entries(context.census, main, scores, summary), summary


def entries(
    census: Census,
    main: TrainedMethod,
    scores: Sequence[Mapping[str, Any]],
    summary: dict[str, Any],
) -> dict[str, dict[str, Any]]:
    """Each client's scores beside its rows and traffic. `summary` gets the traffic's totals."""
    counts, clients = {split: getattr(census, split).tolist() for split in SPLITS}, {}
    for number, name in enumerate(census.names):
        answered, up, down = main.traffic.get(name, (0, 0, 0))
        clients[name] = {
            "rows": {split: counts[split][number] for split in SPLITS},
            "model": main.models[number],
            "rounds": answered,
            **scores[number],
            "bytes_up": up,
            "bytes_down": down,
        }
    for way in ("bytes_up", "bytes_down"):
        summary[way] = sum(client[way] for client in clients.values())
    return clients


def compared(
    metric: Metric,
    ours: Sequence[Array],
    others: Mapping[str, Sequence[Array]],
    tests: Sequence[Sample],
    among: int | None = None,
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """All the statistics, from each client's predictions and test rows."""
    clients, behind, among = [], [], among or len(tests)
    for number, (mine, test) in enumerate(zip(ours, tests)):
        theirs = {key: predicted[number] for key, predicted in others.items()}
        scores = _scores(metric, mine, theirs, test, among)
        if scores["score"] is None and len(test.y) and mine.ndim == 2:
            fallback = METRICS["accuracy"]
            scores["fallback"] = {"metric": fallback.name}
            scores["fallback"] |= _scores(fallback, mine, theirs, test, among)
        clients.append(scores)
        behind.append(
            paired.gain(metric, theirs["pooled"], mine, test) if "pooled" in theirs else None
        )
    return clients, summarised(metric, clients, behind, [len(own.y) for own in tests], among)


def summarised(
    metric: Metric,
    clients: Sequence[dict[str, Any]],
    behind: Sequence[paired.Gain | None],
    sizes: Sequence[int],
    among: int,
) -> dict[str, Any]:
    """The clients get their verdicts too. `behind` are the gains that pooling would bring."""
    gap = paired.weighted(behind, sizes)
    summary = spread([client["score"] for client in clients], sizes, metric) | {
        **{
            key: weighted([client[key] for client in clients], sizes) for key in ("alone", "pooled")
        },
        **described(paired.weighted(list(map(gain_in, clients)), sizes)),
        "pooled_gain_interval": gap and gap.interval(),
    }
    judge(clients, summary, sizes, among)
    return summary


def _scores(
    metric: Metric, ours: Array, others: Mapping[str, Array], test: Sample, clients: int
) -> dict[str, Any]:
    scores: dict[str, Any] = {"score": metric.score(ours, test.y)}
    for key in ("alone", "pooled"):
        scores[key] = metric.score(others[key], test.y) if key in others else None
    gain = paired.gain(metric, ours, others["alone"], test) if "alone" in others else None
    return scores | described(gain) | {"joint_interval": gain and gain.interval(clients)}
