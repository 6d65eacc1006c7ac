"""Scores by named group: groups of clients, and the values of a column such as sex."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unalike.core.metrics import Array, decisions, metrics_of
from unalike.data.rows import Rows
from unalike.study.evaluation.summaries import weighted
from unalike.study.simulation_context import SimulationContext
from unalike.training.inference import targets


def groups(
    context: SimulationContext, ours: Sequence[Array], alone: Sequence[Array] | None
) -> list[dict[str, Any]]:
    """An entry for each way of grouping. A group's scores are means over its clients' own.

    A column's value that too few people in the test rows have is not named, only counted.
    """
    rows, named = context.rows, context.experiment.report.groups
    numbers = {name: number for number, name in enumerate(rows.names)}
    ways: list[tuple[str | None, dict[str, dict[int, Any]]]] = []
    if named:
        members = {g: {numbers[name]: slice(None) for name in own} for g, own in named.items()}
        ways.append((None, members))
    for column, (words, codes) in context.data.strata.items():
        own = [codes[rows.span(number, "test")] for number in range(len(rows.names))]
        ways.append(
            (column, {w: dict(enumerate(c == i for c in own)) for i, w in enumerate(words)})
        )
    found = []
    for by, members in ways:
        scored = {
            group: _group(context, picked, ours, alone)
            for group, picked in members.items()
            if by is None or len(np.unique(_people(rows, picked))) >= rows.min_people
        }
        rates = [own["tpr"] for own in scored.values() if own["tpr"] is not None]
        gap = max(rates) - min(rates) if len(rates) > 1 else None
        too_small = len(members) - len(scored)
        found.append({"column": by, "groups": scored, "tpr_gap": gap, "too_small": too_small})
    return found


def _people(rows: Rows, picked: Mapping[int, Any]) -> Array:
    return np.concatenate([rows.people(rows.span(n, "test"))[own] for n, own in picked.items()])


def _group(
    context: SimulationContext,
    picked: Mapping[int, Any],
    ours: Sequence[Array],
    alone: Sequence[Array] | None,
) -> dict[str, Any]:
    """`picked` says which of each client's test rows are in the group."""
    labels, task = targets(context.rows.y, context.data.encoding), context.task
    ys = {n: labels[context.rows.span(n, "test")][rows] for n, rows in picked.items()}
    sizes, metrics = [len(y) for y in ys.values()], metrics_of(task)

    def mean(name: str, predicted: Sequence[Array]) -> float | None:
        return weighted(
            [metrics[name].score(predicted[n][picked[n]], y) for n, y in ys.items()], sizes
        )

    found: dict[str, Any] = {
        "rows": sum(sizes),
        "score": mean(context.metric.name, ours),
        "alone": None if alone is None else mean(context.metric.name, alone),
        "metrics": {name: mean(name, ours) for name in metrics},
        "tpr": None,
        "tpr_interval": None,
    }
    if task.classes == 2:
        hits = decisions(
            np.concatenate([ours[n][picked[n]][y == 1] for n, y in ys.items()]), task.weights
        )
        positives = _people(context.rows, picked)[np.concatenate(list(ys.values())) == 1]
        if len(np.unique(positives)) >= context.rows.min_people:
            # It is slow to import, and most runs have no groups.
            from scipy.stats import binomtest

            interval = binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
            found |= {"tpr": float(hits.mean()), "tpr_interval": list(map(float, interval))}
    return found
