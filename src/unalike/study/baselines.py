"""`alone` and `pooled` on a table: each client's blend of their parts, chosen as any blend is."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from unalike.core.baselines import PARTS, baseline_of
from unalike.core.metrics import Array
from unalike.study import choice
from unalike.study.grounds import Grounds
from unalike.study.results import Finished
from unalike.study.stored_models import choosers, places_of_alone
from unalike.training.inference import blended


def parts_of(baseline: str, trained: Mapping[str, Finished]) -> dict[str, Finished]:
    return {name: own for name, own in trained.items() if baseline_of(name) == baseline}


def blended_baselines(
    grounds: Grounds,
    baselines: Mapping[str, Finished],
    choosing: Mapping[str, Finished],
    terms: choice.Terms | None,
) -> dict[str, Finished]:
    """One for each baseline. `terms`, if settled, are of the choice among all of `choosing`."""
    found, may_blend = {}, grounds.experiment.compare.blend
    for baseline in (name for name in PARTS if name in baselines):
        parts = parts_of(baseline, baselines)
        if len(parts) == 1:
            found[baseline] = baselines[baseline]
            continue
        if not grounds.census.validation.any() and terms is None:
            shares = np.full((len(grounds.rows.names), len(parts)), 1 / len(parts))
        elif baseline == "alone" and terms is not None:
            places = places_of_alone(choosing)
            among = terms._replace(offer=places)
            shares = choice.choose(choosers(grounds, choosing), [], may_blend, among)[:, places]
        else:
            shares = choice.choose(choosers(grounds, parts), [], may_blend)
        found[baseline] = _mixed(parts, shares)
    return found


def _mixed(parts: Mapping[str, Finished], shares: Array) -> Finished:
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
