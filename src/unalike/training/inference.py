"""From weights and rows to predictions. Scoring and `predict` both come through here."""

import math

import numpy as np
import torch
from torch import Tensor

from unalike.core.messages import Tensors
from unalike.core.metrics import Array
from unalike.data.encoding import Encoding
from unalike.models.blueprint import Blueprint

_VALUES_A_BATCH = 1 << 16
_CPU = torch.device("cpu")


def outputs(blueprint: Blueprint, weights: Tensors, x: Tensor, device: torch.device) -> Tensor:
    """The module's scores, as (rows, outputs)."""
    if not len(x):
        return torch.empty(0, blueprint.task.outputs)
    blueprint.lend(weights, device)
    blueprint.evaluate()
    size = max(_VALUES_A_BATCH // math.prod(x.shape[1:]), 16)
    with torch.no_grad(), blueprint.scope():
        # Each is copied, since a module may change its input, and the rows are shared.
        batches = x.split(size) if len(x) > size else [x]
        scores = [
            _rows(blueprint.module(batch.to(device, copy=True)), len(batch)) for batch in batches
        ]
    return blueprint.task.scores(torch.cat(scores)).cpu()


def exact_outputs(
    blueprint: Blueprint, weights: Tensors, x: Tensor, device: torch.device
) -> Tensor:
    """As `outputs`, but a table's row scores the same whichever rows it comes with.

    In float32 it need not, and equal rows would then rank apart by rounding, which moves AUC.
    """
    if x.dim() == 2 and x.dtype != torch.float64:
        wide = {n: w.double() if w.is_floating_point() else w for n, w in weights.items()}
        try:
            return outputs(blueprint, wide, x.double(), _CPU)
        except RuntimeError:
            pass  # The module fixes its own precision.
    return outputs(blueprint, weights, x, device)


def predictions(scores: Tensor, encoding: Encoding) -> Array:
    """Class probabilities, or numbers in the target's units."""
    if encoding.classes is None:
        return targets(scores[:, 0], encoding)
    return scores.softmax(1, dtype=torch.float64).numpy().astype(np.float32)


def targets(y: Tensor, encoding: Encoding) -> Array:
    """Class indices, or numbers in the target's units."""
    if encoding.classes is None:
        return y.double().numpy() * encoding.target_scale + encoding.target_mean
    return y.numpy()


def _rows(output: Tensor, count: int) -> Tensor:
    """A module that ends in `squeeze()` drops the axis of a single row."""
    return output.reshape(count, -1)
