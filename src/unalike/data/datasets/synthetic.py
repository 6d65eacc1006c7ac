"""Generated clients: a Gaussian cloud for each class, which each client sees a little moved."""

import math

import numpy as np
import torch
from torch import Tensor

from unalike.core.seeds import stream
from unalike.data.config.settings import Synthetic
from unalike.data.table.table import Ints

_BLOCK = 1 << 20
_RADIUS = 1.8
"""Of the class centres, in units of noise: two classes are then told apart 9 times in 10."""


def synthetic_labels(size: Synthetic, seed: int) -> Ints:
    """Every row's class, client after client. Heterogeneity tilts each client's class shares."""
    draw = stream(seed, "synthetic", "labels")
    tilt = size.heterogeneity * draw.standard_normal((size.clients, size.classes))
    weights = np.exp(tilt - tilt.max(1, keepdims=True))
    counts = draw.multinomial(size.rows, weights / weights.sum(1, keepdims=True))
    labels = np.repeat(np.tile(np.arange(size.classes), size.clients), counts.ravel())
    return draw.permuted(labels.reshape(size.clients, size.rows), axis=1).ravel()


def synthetic_inputs(
    size: Synthetic, seed: int, labels: Ints, order: Ints, dtype: torch.dtype
) -> Tensor:
    """The inputs of the rows in `order`, a permutation, made in blocks and put straight there."""
    draw = stream(seed, "synthetic", "inputs")
    centres = draw.standard_normal((size.classes, size.features))
    centres -= centres.mean(0)
    # Centred, so two centres are opposite; they are then as far apart as orthogonal ones.
    reach = _RADIUS * math.sqrt(1 - 1 / size.classes)
    centres *= reach / math.sqrt((centres**2).sum(1).mean())
    sway = size.heterogeneity * _RADIUS / math.sqrt(size.features)

    position = np.empty_like(order)
    position[order] = np.arange(len(order))
    x = torch.empty(len(order), size.features, dtype=dtype)
    step = max(1, _BLOCK // (max(size.rows, size.classes) * size.features))
    for first in range(0, size.clients, step):
        clients = min(step, size.clients - first)
        rows = slice(first * size.rows, (first + clients) * size.rows)
        own = (centres + sway * draw.standard_normal((clients, *centres.shape))).astype(np.float32)
        block = draw.standard_normal((clients * size.rows, size.features), dtype=np.float32)
        block += own[np.repeat(np.arange(clients), size.rows), labels[rows]]
        x.index_copy_(0, torch.from_numpy(position[rows]), torch.from_numpy(block).to(dtype))
    return x
