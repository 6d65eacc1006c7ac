"""Every attack on one finished run, beside what its guarantee allows."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from unalike.auditing.attributes import attributes
from unalike.auditing.matched_rows import FEWEST, paired
from unalike.auditing.membership import membership
from unalike.auditing.reconstruction import NoUpdate, reconstruction
from unalike.auditing.targets import AttackTarget, ModelPart, subjects
from unalike.core.client import Client
from unalike.core.errors import said
from unalike.core.seeds import stream
from unalike.data.prepared import PreparedData
from unalike.engine.client import record_privacy
from unalike.training.private.sealed_client import Unaccounted, sealed


def leakage(
    parts: Sequence[Sequence[ModelPart]],
    data: PreparedData,
    privacy: Mapping[str, Any] | None,
    blended: bool,
    miss: float,
    tried: Sequence[ModelPart] = (),
) -> tuple[dict[str, Any], list[str]]:
    """What was measured, and sentences on what could not be. `parts` are by client number.

    `tried` are the other methods that updates were sent under, though no model of theirs is kept.
    """
    seed, models, gaps = parts[0][0].plan.experiment.seed, {}, []
    attacked = subjects(parts, data.rows, blended)
    if all(subject.name != "shared" for subject in attacked):
        gaps.append(
            "No shared model was attacked by itself: the run stores none apart from clients' own, "
            "or has too few validation rows to complete one with."
        )
    for subject in attacked:
        draw = stream(seed, "audit", subject.name)
        if len(pairs := paired(data.rows, subject.held_out, draw)) < FEWEST:
            gaps.append(
                f"The {subject.name} model was not attacked: {len(pairs)} training rows have a "
                f"held-out row of their client and class, and it takes {FEWEST}. Hold out more."
            )
            continue
        allowed, delta = _allowed(subject, parts[0][0], None if blended else privacy)
        fits = pairs.fits(subject, pairs.x.unsqueeze(2))[:, :, 0]
        models[subject.name] = {
            "model": subject.description,
            "epsilon_allowed": allowed,
            "membership": membership(fits, pairs.classes, delta, miss),
            "attributes": attributes(subject, pairs, data.encoding, draw, miss),
        }
    senders: dict[str, ModelPart] = {}
    for part in (*(part for own in parts for part in own), *tried):
        if _sends(part):
            senders.setdefault(part.plan.experiment.method.label, part)
    inverted = []
    for name, sender in senders.items():
        under = f" under {name}" * (len(senders) > 1)
        try:
            own = privacy if sender.plan.experiment.uplink.privacy else None
            if sender.plan.experiment.uplink.privacy and (blended or own is None):
                raise NoUpdate("a run that chooses among models does not record each one's noise")
            found = reconstruction(sender, data.rows, own, stream(seed, "audit", "rows"))
            inverted.append(found | {"method": name})
        except NoUpdate as reason:
            gaps.append(f"No input was reconstructed{under}: {reason}.")
        except (RuntimeError, ValueError) as error:
            # Some layers have no second derivative, and some cannot train on a single row.
            gaps.append(f"No input was reconstructed{under}: the attack raised {said(error)}.")
    gaps += ["No input was reconstructed: clients send nothing."] * (not senders)
    worst = min(inverted, key=_exposure, default=None)
    return {"models": models, "reconstruction": worst, "inverted": list(senders)}, gaps


def _exposure(inverted: Mapping[str, Any]) -> tuple[bool, float]:
    """Lowest for the method whose updates give most away, to one who can read them."""
    return inverted["hidden_by_secure_sum"], inverted["views"]["sent"]["error"]


def _sends(part: ModelPart) -> bool:
    method = part.plan.method
    return any(method.uploads(op, part.functional_model.layout) for op in method.ops)


def _adapts(part: ModelPart) -> bool:
    """Whether a client uses its rows to make its predictor, which it does without noise."""
    plan, layout = part.plan, part.functional_model.layout
    client = Client("audit", plan.task, layout, sealed(), sealed(), {}, (0,), sealed())
    try:
        plan.method.predictor(client, record_privacy.first_questions(plan, layout)[0][1])
    except (Unaccounted, KeyError):
        return True
    return False


def _allowed(
    subject: AttackTarget, part: ModelPart, privacy: Mapping[str, Any] | None
) -> tuple[float | None, float]:
    """The epsilon and delta that hold for one row in this model, if the guarantee covers it."""
    if privacy is None:
        return None, 0.0
    epsilon, delta = privacy["epsilon"], privacy["delta"]
    if privacy["level"] == "record":
        covered = subject.name == "shared" or not _adapts(part)
        return (epsilon, delta) if covered else (None, 0.0)
    if subject.name != "shared":
        return None, 0.0
    # To change one row is to remove a client and to add another.
    return 2 * epsilon, min((1 + math.exp(min(epsilon, 50))) * delta, 1.0)
