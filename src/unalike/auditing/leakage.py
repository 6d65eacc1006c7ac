"""Every attack on one finished run, beside what its guarantee allows."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from unalike.auditing.inference_attacks import infer_attributes, infer_membership
from unalike.auditing.reconstruction import NoUpdate, reconstruct
from unalike.auditing.targets import FEWEST, AttackTarget, find_targets, match_rows
from unalike.core.client import Client
from unalike.core.errors import said
from unalike.core.parts import Layout
from unalike.core.seeds import stream
from unalike.data.prepared import PreparedData
from unalike.engine.client import record_privacy
from unalike.engine.plan import Plan
from unalike.inference.stored import RunModels
from unalike.models.functional import FunctionalModel
from unalike.training.private.sealed_client import Unaccounted, sealed

Guarantee = Mapping[str, Any] | None


def attack_models(
    models: RunModels, data: PreparedData, privacy: Guarantee, miss: float, gaps: list[str]
) -> dict[str, Any]:
    """Membership and attribute inference. `gaps` gets sentences on what could not be measured."""
    first, found = models.load(data.rows.names[0])[0], {}
    targets = find_targets(models, data.rows)
    if all(target.name != "shared" for target in targets):
        gaps.append(
            "No shared model was attacked by itself: the run stores none apart from clients' own, "
            "or has too few validation rows to complete one with."
        )
    for target in targets:
        draw = stream(first.plan.experiment.seed, "audit", target.name)
        if len(pairs := match_rows(data.rows, target.held_out, draw)) < FEWEST:
            gaps.append(
                f"The {target.name} model was not targets: {len(pairs)} training rows have a "
                f"held-out row of their client and class, and it takes {FEWEST}. Hold out more."
            )
            continue
        allowed, delta = _allowed(target, first.plan, first.functional_model, privacy)
        fits = pairs.measure_fit(target, pairs.x.unsqueeze(2))[:, :, 0]
        found[target.name] = {
            "model": target.description,
            "epsilon_allowed": allowed,
            "membership": infer_membership(fits, pairs.classes, delta, miss),
            "attributes": infer_attributes(target, pairs, data.encoding, draw, miss),
        }
    return found


def attack_updates(
    trainings: Iterable[tuple[Plan, FunctionalModel]],
    data: PreparedData,
    privacy: Guarantee,
    gaps: list[str],
) -> dict[str, Any]:
    """Reconstruction under each method that sends anything. The most telling result is kept."""
    senders: dict[str, tuple[Plan, FunctionalModel]] = {}
    for plan, model in trainings:
        if any(plan.method.uploads(op, model.layout) for op in plan.method.ops):
            senders.setdefault(plan.experiment.method.label, (plan, model))
    inverted = []
    for name, (plan, model) in senders.items():
        under, private = f" under {name}" * (len(senders) > 1), plan.experiment.uplink.privacy
        try:
            if private and privacy is None:
                raise NoUpdate("a run that chooses among models does not record each one's noise")
            draw = stream(plan.experiment.seed, "audit", "rows")
            found = reconstruct(plan, model, data.rows, privacy if private else None, draw)
            inverted.append(found | {"method": name})
        except NoUpdate as reason:
            gaps.append(f"No input was reconstructed{under}: {reason}.")
        except (RuntimeError, ValueError) as error:
            # Some layers have no second derivative, and some cannot train on a single row.
            gaps.append(f"No input was reconstructed{under}: the attack raised {said(error)}.")
    gaps += ["No input was reconstructed: clients send nothing."] * (not senders)
    worst = min(inverted, key=_exposure, default=None)
    return {"reconstruction": worst, "inverted": list(senders)}


def _exposure(inverted: Mapping[str, Any]) -> tuple[bool, float]:
    """Lowest for the method whose updates give most away, to one who can read them."""
    return inverted["hidden_by_secure_sum"], inverted["views"]["sent"]["error"]


def _adapts(plan: Plan, layout: Layout) -> bool:
    """Whether a client uses its rows to make its predictor, which it does without noise."""
    client = Client("audit", plan.task, layout, sealed(), sealed(), {}, (0,), sealed())
    try:
        plan.method.predictor(client, record_privacy.first_questions(plan, layout)[0][1])
    except (Unaccounted, KeyError):
        return True
    return False


def _allowed(
    target: AttackTarget, plan: Plan, model: FunctionalModel, privacy: Guarantee
) -> tuple[float | None, float]:
    """The epsilon and delta that hold for one row in this model, if the guarantee covers it."""
    if privacy is None:
        return None, 0.0
    epsilon, delta = privacy["epsilon"], privacy["delta"]
    if privacy["level"] == "record":
        covered = target.name == "shared" or not _adapts(plan, model.layout)
        return (epsilon, delta) if covered else (None, 0.0)
    if target.name != "shared":
        return None, 0.0
    # To change one row is to remove a client and to add another.
    return 2 * epsilon, min((1 + math.exp(min(epsilon, 50))) * delta, 1.0)
