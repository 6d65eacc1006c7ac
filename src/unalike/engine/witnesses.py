"""A run stores weights and not code. A witness shows whether the code still computes the same."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unalike.core.errors import InputError, quoted
from unalike.engine import kept_models
from unalike.models import generators
from unalike.models.blueprint import Blueprint
from unalike.models.probe import made_up
from unalike.training import inference


def take(blueprint: Blueprint, folder: Path, entry: Mapping[str, str]) -> dict[str, Any] | None:
    """One stored model's scores on made-up rows, if it is the user's code and they are steady."""
    if not blueprint.own_code:
        return None
    scores, again = (_scores(blueprint, folder, entry, seed) for seed in (0, 1))
    if not (torch.equal(scores, again) and scores.isfinite().all()):
        return None
    return {"entry": dict(entry), "scores": scores.tolist()}


def check(blueprint: Blueprint, folder: Path, witness: Mapping[str, Any] | None) -> None:
    if witness is None:
        return
    before = torch.tensor(witness["scores"], dtype=torch.float64)
    now = _scores(blueprint, folder, witness["entry"], 0)
    if now.shape != before.shape or not (now - before).abs().max() <= 1e-3 * before.abs().max():
        raise InputError(
            f"The model {quoted(blueprint.layout.model)} gives other scores than when it was "
            "trained, with the same weights. Give its code as it was then."
        )


def _scores(blueprint: Blueprint, folder: Path, entry: Mapping[str, str], seed: int) -> Tensor:
    weights = blueprint.layout.initial | kept_models.read(folder, entry)
    generators.seed(seed, own_code=True)
    rows = made_up(blueprint.task.shape, blueprint.dtype)
    return inference.outputs(blueprint, weights, rows, torch.device("cpu")).double()
