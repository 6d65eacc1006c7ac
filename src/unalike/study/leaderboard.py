"""How the trainings of a run or comparison ended, and the results that clients' rows make of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from unalike.engine.storage.directory import RunDirectory
from unalike.study import stored_models
from unalike.study.evaluation.baselines import blended_baselines, parts_of
from unalike.study.evaluation.blending import BlendTerms, terms_among
from unalike.study.evaluation.periods import periods
from unalike.study.evaluation.results import TrainedMethod, results, scored
from unalike.study.simulation_context import SimulationContext
from unalike.study.stored_models import places_of_alone

Scored = tuple[Mapping[str, Mapping[str, Any]], dict[str, Any]]


@dataclass(frozen=True)
class Leaderboard:
    """Clients choose among those `offered`, if any are. Only a comparison has `contenders`.

    `baselines` has each of their parts, by its method's name. `best_federated` names the one on
    offer that did best on validation rows, among those that share anything.
    """

    leader: TrainedMethod
    baselines: Mapping[str, TrainedMethod]
    offered: Mapping[str, TrainedMethod] = field(default_factory=dict)
    contenders: Mapping[str, TrainedMethod] = field(default_factory=dict)
    trials: int = 0
    best_federated: str | None = None

    @property
    def choosing(self) -> Mapping[str, TrainedMethod]:
        """Those that clients' validation sums are compared over: the offer, or `alone`'s parts."""
        alone = parts_of("alone", self.baselines)
        return self.offered or (alone if len(alone) > 1 else {})

    @property
    def trained(self) -> dict[str, TrainedMethod]:
        """Each once, by the name of its folder."""
        every = (self.leader, *self.baselines.values(), *self.contenders.values())
        return {own.job.folder.name: own for own in every}


def settle(
    context: SimulationContext,
    directory: RunDirectory,
    standing: Leaderboard,
    store: stored_models.Store,
    terms: BlendTerms | None = None,
    among: int | None = None,
) -> tuple[dict[str, Any], dict[str, TrainedMethod]]:
    """Store these clients' models and score them. A real site is one `among` several.

    Returns the results, and the baselines that they were set against.
    """
    leader, choosing = standing.leader, standing.choosing
    if choosing and terms is None and context.census.validation.any():
        choosers, alone = stored_models.choosers(context, choosing), places_of_alone(choosing)
        terms = terms_among(choosers, alone, context.experiment.compare.blend)
    baselines = blended_baselines(context, standing.baselines, choosing, terms)
    if standing.offered:
        final = stored_models.blend(context, store, directory, standing.offered, leader, terms)
    else:
        stored = leader if any(leader.stored) else store(leader, directory.models)
        final = stored_models.index(context, directory.models, stored)
    best = standing.offered.get(standing.best_federated or "")
    found = results(context, final, baselines, among, best)
    for name, blend in baselines.items():
        if blend.choices:
            found["baselines"][name] = blend.course | {
                "parts": {
                    part: {
                        "model": own.course["model"],
                        "score": scored(context, own, {})[1]["weighted"],
                        "chosen": fmean(choice.get(part, 0) for choice in blend.choices),
                    }
                    for part, own in parts_of(name, standing.baselines).items()
                }
            }
    add_contenders(found, directory, standing, lambda own: scored(context, own, baselines, among))
    if followed := periods(context, leader, {**standing.contenders, **baselines}):
        found["periods"] = followed
    return found, baselines


def add_contenders(
    found: dict[str, Any],
    directory: RunDirectory,
    standing: Leaderboard,
    score: Callable[[TrainedMethod], Scored],
) -> None:
    """A summary of each contender by itself. Its scores also join the clients' entries."""
    if not standing.contenders:
        return
    clients, methods = found["clients"], {}
    choices = [entry["choice"] for entry in clients.values() if "choice" in entry]
    for name, own in standing.contenders.items():
        scores, summary = score(own)
        for client, entry in clients.items():
            entry.setdefault("methods", {})[name] = scores[client]["score"]
        share = sum(choice.get(name, 0) for choice in choices) / max(len(choices), 1)
        log = own.job.log.relative_to(directory.path).as_posix()
        methods[name] = summary | {"chosen": share, "training": own.course, "log": log}
    found.update(winner=standing.leader.name, trials=standing.trials, methods=methods)
