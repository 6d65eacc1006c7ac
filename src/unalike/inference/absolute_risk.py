"""From a survival model's relative hazards to the chance of an event by a horizon."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Real

from unalike.core.errors import InputError, quoted
from unalike.core.metrics import Array
from unalike.inference.stored import RunModels
from unalike.learners.regression.survival_curves import BaselineHazard

Risks = Mapping[str, Callable[[Array], Array]]
"""By the name of its column, each horizon's risk as a function of log relative hazards."""


def read_baseline(models: RunModels, client: str) -> BaselineHazard | None:
    """None unless the task is survival, and enough of the client's people had an event."""
    found = models.index.get("baseline_hazards", {}).get(models.find(client))
    return BaselineHazard(**found) if found else None


def plan_risks(models: RunModels, client: str, given: float | Iterable[float]) -> Risks:
    """Raises InputError for a horizon that the client's rows say nothing of."""
    many = isinstance(given, Iterable) and not isinstance(given, str)
    horizons: list[object] = [*given] if isinstance(given, Iterable) and many else [given]
    if not horizons:
        return {}
    if "baseline_hazards" not in models.index:
        raise InputError(
            "--horizon is for a run on times to an event (data.event), and this is none. "
            "Leave it out."
        )
    if (baseline := read_baseline(models, client)) is None:
        raise InputError(
            f"{quoted(client)} has no baseline hazard, since too few people there had an event "
            "(data.min_count). Leave out --horizon to get relative risks, or name another client."
        )
    risks, longest = {}, baseline.time[-1]
    for own in horizons:
        if not isinstance(own, Real) or not 0 < float(own) <= longest:
            raise InputError(
                f"--horizon is {own!r}, and {quoted(client)} has followed enough people only to "
                f"{longest:.10g}. Give a number above 0 and up to that, in the target's units."
            )
        risks[f"risk_by_{float(own):.10g}"] = partial(baseline.risk, horizon=float(own))
    return risks
