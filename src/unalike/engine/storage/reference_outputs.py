"""A run stores weights and not code. A witness shows whether the code still computes the same."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unalike.core.errors import InputError, quoted
from unalike.engine.storage import models
from unalike.models import rng
from unalike.models.functional import FunctionalModel
from unalike.models.probe import made_up
from unalike.training import inference


def take(
    functional_model: FunctionalModel, folder: Path, entry: Mapping[str, str]
) -> dict[str, Any] | None:
    """One stored model's scores on made-up rows, if it is the user's code and they are steady."""
    if not functional_model.own_code:
        return None
    scores, again = (_scores(functional_model, folder, entry, seed) for seed in (0, 1))
    if not (torch.equal(scores, again) and scores.isfinite().all()):
        return None
    return {"entry": dict(entry), "scores": scores.tolist()}


def check(
    functional_model: FunctionalModel, folder: Path, witness: Mapping[str, Any] | None
) -> None:
    if witness is None:
        return
    before = torch.tensor(witness["scores"], dtype=torch.float64)
    now = _scores(functional_model, folder, witness["entry"], 0)
    if now.shape != before.shape or not (now - before).abs().max() <= 1e-3 * before.abs().max():
        raise InputError(
            f"The model {quoted(functional_model.layout.model)} gives other scores than when "
            "it was "
            "trained, with the same weights. Give its code as it was then."
        )


def _scores(
    functional_model: FunctionalModel, folder: Path, entry: Mapping[str, str], seed: int
) -> Tensor:
    weights = functional_model.layout.initial | models.read(folder, entry)
    rng.seed(seed, own_code=True)
    rows = made_up(functional_model.task.shape, functional_model.dtype)
    return inference.outputs(functional_model, weights, rows, torch.device("cpu")).double()
