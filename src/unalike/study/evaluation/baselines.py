"""`alone` and `pooled` on a table: each client's blend of their parts, chosen as any blend is."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from unalike.core.baselines import PARTS, baseline_of
from unalike.core.metrics import Array
from unalike.study.evaluation import blending
from unalike.study.evaluation.results import TrainedMethod
from unalike.study.simulation_context import SimulationContext
from unalike.study.stored_models import choosers, places_of_alone
from unalike.training.inference import blended


def parts_of(baseline: str, trained: Mapping[str, TrainedMethod]) -> dict[str, TrainedMethod]:
    return {name: own for name, own in trained.items() if baseline_of(name) == baseline}


def blended_baselines(
    context: SimulationContext,
    baselines: Mapping[str, TrainedMethod],
    choosing: Mapping[str, TrainedMethod],
    terms: blending.BlendTerms | None,
) -> dict[str, TrainedMethod]:
    """One for each baseline. `terms`, if settled, are of the choice among all of `choosing`."""
    found, may_blend = {}, context.experiment.compare.blend
    for baseline in (name for name in PARTS if name in baselines):
        parts = parts_of(baseline, baselines)
        if len(parts) == 1:
            found[baseline] = baselines[baseline]
            continue
        if not context.census.validation.any() and terms is None:
            shares = np.full((len(context.rows.names), len(parts)), 1 / len(parts))
        elif baseline == "alone" and terms is not None:
            places = places_of_alone(choosing)
            among = terms._replace(offer=places)
            shares = blending.choose(choosers(context, choosing), [], may_blend, among)[:, places]
        else:
            shares = blending.choose(choosers(context, parts), [], may_blend)
        found[baseline] = _mixed(parts, shares)
    return found


def _mixed(parts: Mapping[str, TrainedMethod], shares: Array) -> TrainedMethod:
    """It has the course of the first part."""
    # A client that can use none of them has no score.
    shares = np.where(shares.any(1, keepdims=True), shares, 1 / len(parts))
    each = [[(s, own) for s, own in zip(row.tolist(), parts.values()) if s] for row in shares]
    return replace(
        next(iter(parts.values())),
        predicted=[
            blended([(s, own.predicted[n]) for s, own in mix]) for n, mix in enumerate(each)
        ],
        choices=[{own.name: share for share, own in mix} for mix in each],
    )
