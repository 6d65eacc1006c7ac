"""The coordinator's `results.json`, from the scores that sites have let leave."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unalike.core.baselines import PARTS, baseline_of
from unalike.core.metrics import Metric
from unalike.deploy.protocol.tasks import Score, Shared
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.journal import Journal
from unalike.engine.transport import Census
from unalike.models.factory import label
from unalike.study.evaluation.evidence import described
from unalike.study.evaluation.paired import Gain
from unalike.study.evaluation.results import TrainedMethod, entries, headed, summarised
from unalike.study.leaderboard import Leaderboard, Scored, add_contenders


def results(
    directory: RunDirectory,
    metric: Metric,
    census: Census,
    standing: Leaderboard,
    closed: Mapping[str, Shared | None],
) -> dict[str, Any]:
    shared = [closed.get(name) for name in census.names]
    sizes = [own.test if own else 0 for own in shared]

    def scored(trained: TrainedMethod, scores: list[Score], evidence: bool = False) -> Scored:
        figures = [
            _figures(own if size else Score(), len(sizes)) for own, size in zip(scores, sizes)
        ]
        for entry, own in zip(figures, shared) if evidence else ():
            if own and own.evidence:
                entry["evidence"] = _figures(own.evidence, len(sizes))
                entry["evidence"]["method"] = standing.best_federated
        summary = summarised(metric, figures, [None] * len(sizes), sizes, len(sizes))
        models = [label(trained.experiment.model.of(*own)) for own in enumerate(census.names)]
        return entries(census, replace(trained, models=models), figures, summary), summary

    def by_itself(trained: TrainedMethod) -> Scored:
        return scored(
            trained, [own.methods.get(trained.name, Score()) if own else Score() for own in shared]
        )

    clients, summary = scored(
        standing.leader, [own.final if own else Score() for own in shared], evidence=True
    )
    found = {name: dict(entry) for name, entry in clients.items()}
    for entry, own in zip(found.values(), shared):
        entry["digest"] = own and own.digest
        entry["rows"] = entry["rows"] | ({"test": own.test} if own else {})
        if own and own.choice and own.choice.keys() <= standing.offered.keys():
            entry["choice"] = own.choice
    figures = {"clients": found, "summary": summary, "groups": [], "sites": len(found)}
    figures["withheld"] = [name for name, own in closed.items() if own is None]
    figures["left"] = {n: _departure(n, standing) for n in census.names if n not in closed}
    baselines = {name: own for name, own in standing.baselines.items() if name in PARTS}
    whole = headed(metric, standing.leader, baselines, figures)
    add_contenders(whole, directory, standing, by_itself)
    return whole


def _figures(own: Score, clients: int) -> dict[str, Any]:
    spread = own.variance, own.degrees, own.doubt, own.blocks
    gain = None if own.gain is None else Gain(own.gain, *spread)
    scores = {"score": own.score, "alone": own.alone, "pooled": None}
    return scores | described(gain) | {"joint_interval": gain and gain.interval(clients)}


def _departure(name: str, standing: Leaderboard) -> dict[str, Any]:
    """Of a site that was gone at the end: its last round, and whether a model has its updates."""
    last, in_model = None, False
    for own in (*standing.offered.values(), standing.leader):
        rounds = [line["round"] for line in Journal(own.job.log) if name in line["answered"]]
        if rounds and not baseline_of(own.name):
            last = {"method": own.name, "round": rounds[-1]}
            in_model |= rounds[0] <= own.course["kept_round"]
    return {"last_update": last, "in_model": in_model}
