"""`results.json`: each client's test score beside the baselines', and a summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unalike.core.metrics import METRICS, Array, Metric
from unalike.data.encoding import Encoding
from unalike.data.rows import SPLITS, Rows
from unalike.engine.directory import FORMAT
from unalike.experiment.schema import Experiment
from unalike.study import paired
from unalike.training.inference import targets


@dataclass(frozen=True)
class Finished:
    """One method's training. Lists are by client number, and `traffic` is rounds, up and down."""

    experiment: Experiment
    course: dict[str, Any]
    models: list[str]
    predicted: list[Array]
    stored: list[dict[str, str]]
    traffic: Mapping[str, Sequence[int]]


def results(
    rows: Rows,
    encoding: Encoding,
    metric: Metric,
    main: Finished,
    baselines: Mapping[str, Finished],
) -> dict[str, Any]:
    clients, gains = {}, {}
    counts = {split: rows.counts(split).tolist() for split in SPLITS}
    labels = targets(rows.y, encoding)
    for number, name in enumerate(rows.names):
        y, ours = labels[rows.span(number, "test")], main.predicted[number]
        others = {key: baseline.predicted[number] for key, baseline in baselines.items()}
        scores, gain = _scores(metric, ours, others, y)
        if scores["score"] is None and len(y) and encoding.classes:
            fallback = METRICS["accuracy"]
            scores["fallback"] = {"metric": fallback.name} | _scores(fallback, ours, others, y)[0]
        if gain is not None:
            gains[name] = gain
        answered, up, down = main.traffic.get(name, (0, 0, 0))
        clients[name] = {
            "rows": {split: counts[split][number] for split in SPLITS},
            "model": main.models[number],
            "rounds": answered,
            **scores,
            "bytes_up": up,
            "bytes_down": down,
            "digest": main.stored[number]["digest"],
        }
    return {
        "format": FORMAT,
        "metric": metric.name,
        "method": main.experiment.method.name,
        "clients": clients,
        "summary": _summary(metric, clients, gains),
        "privacy": None,
        "training": main.course,
        "baselines": {key: baseline.course for key, baseline in baselines.items()},
    }


def _scores(
    metric: Metric, ours: Array, others: Mapping[str, Array], y: Array
) -> tuple[dict[str, Any], paired.Gain | None]:
    scores: dict[str, Any] = {"score": metric.score(ours, y)}
    for key in ("alone", "pooled"):
        scores[key] = metric.score(others[key], y) if key in others else None
    gain = paired.gain(metric, ours, others["alone"], y) if "alone" in others else None
    interval = gain and paired.client_interval(metric, gain)
    return scores | {"gain": gain and gain.value, "gain_interval": interval}, gain


def _summary(
    metric: Metric, clients: Mapping[str, dict[str, Any]], gains: Mapping[str, paired.Gain]
) -> dict[str, Any]:
    def by_test_rows(key: str) -> float | None:
        pairs = [(c[key], c["rows"]["test"]) for c in clients.values() if c[key] is not None]
        return sum(v * n for v, n in pairs) / sum(n for _, n in pairs) if pairs else None

    scores = [client["score"] for client in clients.values() if client["score"] is not None]
    weights = [clients[name]["rows"]["test"] for name in gains]
    gain = paired.weighted(list(gains.values()), weights) if gains else None
    return {
        "mean": float(np.mean(scores)) if scores else None,
        "weighted": by_test_rows("score"),
        "worst": (min if metric.higher_is_better else max)(scores, default=None),
        "std": float(np.std(scores)) if scores else None,
        "undefined": len(clients) - len(scores),
        "alone": by_test_rows("alone"),
        "pooled": by_test_rows("pooled"),
        "gain": gain and gain.value,
        "gain_interval": gain and gain.interval,
        "bytes_up": sum(client["bytes_up"] for client in clients.values()),
        "bytes_down": sum(client["bytes_down"] for client in clients.values()),
    }
