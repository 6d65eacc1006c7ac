"""How well one row's update gives its input away, beside the mean row as a guess."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unalike.aggregation.privacy.noise import gaussian
from unalike.auditing.inversion import first_linear, matched, solved
from unalike.auditing.single_update import lone_update
from unalike.auditing.targets import ModelPart
from unalike.data.rows import Rows
from unalike.engine.client.row_selection import RowSelector

_SOLVED, _MATCHED, _CANDIDATES = 16, 4, 100


class NoUpdate(Exception):
    """The method gives this attack nothing to work on. The text says why."""


def reconstruction(
    part: ModelPart, rows: Rows, privacy: Mapping[str, Any] | None, draw: np.random.Generator
) -> dict[str, Any]:
    """`privacy` is the run's entry in its results. Raises NoUpdate."""
    if part.functional_model.model:
        raise NoUpdate("the attack is for networks. The threat model says what histograms show")
    places = torch.from_numpy(draw.permutation(int(rows.bounds[0, -1]))[:_CANDIDATES])
    x, y, functional_model = rows.x[places], rows.y[places], part.functional_model
    mean = rows.x[: rows.bounds[0, -1]].mean(0, keepdim=True)
    clip, step_noise, sum_noise = _terms(privacy)
    public, limits = RowSelector(rows, part.plan).public, (float(x.min()), float(x.max()))
    guesses: dict[str, list[Tensor]] = {}
    for i in range(min(_SOLVED, len(x))):
        row = x[i : i + 1], y[i : i + 1]
        update, phases = lone_update(part, row, public, clip, step_noise)
        if (prefix := first_linear(functional_model, update)) is None and i == _MATCHED:
            break
        views = {"sent": update}
        if sum_noise:
            views["released"] = {
                n: t + gaussian(t.shape, sum_noise).to(t) for n, t in update.items()
            }
        for view, seen in views.items():
            guess = (
                matched(functional_model, seen, phases, mean, row[1], limits)
                if prefix is None
                else solved(seen, prefix)
            )
            if guess is None:
                raise NoUpdate("what the method sends is not an update that this attack can read")
            guesses.setdefault(view, []).append(guess.double().nan_to_num().clamp(*limits))
    truth, centre = x.flatten(1).double(), mean.flatten().double()
    count = len(guesses["sent"])
    return {
        "attack": "gradient matching" if prefix is None else "closed form",
        "rows": count,
        "candidates": len(x),
        "baseline_error": _error(centre, truth[:count]),
        "hidden_by_secure_sum": part.plan.experiment.uplink.secure is True,
        "views": {view: _judged(torch.stack(own), truth, centre) for view, own in guesses.items()},
    }


def _terms(privacy: Mapping[str, Any] | None) -> tuple[float | None, float, float]:
    """The clip, the least multiplier of any client's steps, and the deviation of a sum's noise."""
    if privacy is None:
        return None, 0.0, 0.0
    if privacy["level"] == "client":
        return privacy["clip"], 0.0, privacy["sum_multiplier"] * privacy["clip"]
    # A client's first release is its counts.
    steps = [step["noise"] for own in privacy["clients"].values() for step in own["releases"][1:]]
    if not steps:
        raise NoUpdate("no client took a noised step")
    return privacy["clip"], min(steps), 0.0


def _judged(guesses: Tensor, truth: Tensor, centre: Tensor) -> dict[str, float]:
    """A guess that is far off may still be enough to pick its row out of the candidates."""
    units = [torch.nn.functional.normalize(own - centre, dim=1) for own in (guesses, truth)]
    own = truth[: len(guesses)]
    picked = (truth[(units[0] @ units[1].T).argmax(1)] == own).all(1)
    return {"error": _error(guesses, own), "picked": float(picked.double().mean())}


def _error(guesses: Tensor, truth: Tensor) -> float:
    return float((guesses - truth).square().mean(1).sqrt().median())
