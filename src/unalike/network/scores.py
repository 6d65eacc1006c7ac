"""The coordinator's `results.json`, from the scores that sites have let leave."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unalike.core.baselines import PARTS
from unalike.core.metrics import Metric
from unalike.engine.directory import RunDirectory
from unalike.engine.trips import Census
from unalike.models.workshop import label
from unalike.network.tasks import Score, Shared
from unalike.study.paired import Gain
from unalike.study.results import Finished, entries, headed, judgement, summarised
from unalike.study.standing import Scored, Standing, add_contenders


def results(
    directory: RunDirectory,
    metric: Metric,
    census: Census,
    standing: Standing,
    closed: Mapping[str, Shared | None],
) -> dict[str, Any]:
    shared = [closed.get(name) for name in census.names]
    sizes = [own.test if own else 0 for own in shared]

    def scored(trained: Finished, scores: list[Score]) -> Scored:
        scores = [own if size else Score() for own, size in zip(scores, sizes)]
        gains = [None if own.gain is None else Gain(own.gain, own.parts or None) for own in scores]
        figures = [
            {"score": own.score, "alone": own.alone, "pooled": None}
            | judgement(metric, gain, len(scores))
            for own, gain in zip(scores, gains)
        ]
        summary = summarised(metric, figures, gains, [None] * len(gains), sizes)
        models = [label(trained.experiment.model.of(*own)) for own in enumerate(census.names)]
        return entries(census, replace(trained, models=models), figures, summary), summary

    def by_itself(trained: Finished) -> Scored:
        return scored(
            trained, [own.methods.get(trained.name, Score()) if own else Score() for own in shared]
        )

    clients, summary = scored(standing.leader, [own.final if own else Score() for own in shared])
    found = {name: dict(entry) for name, entry in clients.items()}
    for entry, own in zip(found.values(), shared):
        entry["digest"] = own and own.digest
        entry["rows"] = entry["rows"] | ({"test": own.test} if own else {})
        if own and own.choice and own.choice.keys() <= standing.offered.keys():
            entry["choice"] = own.choice
    figures = {"clients": found, "summary": summary, "groups": [], "sites": len(found)}
    figures["withheld"] = [name for name, own in zip(census.names, shared) if own is None]
    baselines = {name: own for name, own in standing.baselines.items() if name in PARTS}
    whole = headed(metric, standing.leader, baselines, figures)
    add_contenders(whole, directory, standing, by_itself)
    return whole
