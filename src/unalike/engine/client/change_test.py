"""Whether two samples of labelled rows come from one source: a permutation test on kernels.

The statistics are maximum mean discrepancies (Gretton et al., 2012). They use no model, so
training, here or at other clients, cannot set off an alarm.
"""

import math
from typing import Any, Literal

import numpy as np
import torch
from scipy.spatial.distance import pdist, squareform
from scipy.stats import permutation_test, rankdata
from torch import Tensor

from unalike.core.metrics import Array

Change = Literal["inputs", "labels"]
"""`labels`: like inputs now have other labels. `inputs`: they have changed, whatever else has."""

_MOST_ROWS = 200
# A short test first spares nearly every steady stream the long one. It can only lose alarms.
_SCREEN, _SUSPECT = 199, 0.03
_OTHER_INPUTS = 0.01
_BATCH = 1000


def change(
    old: tuple[Tensor, Tensor],
    new: tuple[Tensor, Tensor],
    false_alarms: float,
    rng: np.random.Generator,
) -> Change | None:
    """If all rows are exchangeable, it is None with a chance of at least 1 - `false_alarms`."""
    picks = [rng.permutation(len(y))[:_MOST_ROWS] for _, y in (old, new)]
    sizes = [len(pick) for pick in picks]
    if min(sizes) < 2 or math.comb(sum(sizes), sizes[0]) * false_alarms < 1:
        return None
    x, y = (
        np.concatenate([t[pick].numpy() for t, pick in zip(own, picks)]) for own in zip(old, new)
    )
    inputs = _centred(_nearness(x.reshape(len(x), -1)))
    labels = _centred(_nearness(y[:, None]) if y.dtype.kind == "f" else y[:, None] == y)
    kernels = np.stack([_scaled(own) for own in (inputs, labels, _centred(inputs * labels))])

    def chance(kernels: Array, resamples: int) -> float:
        return _chance(kernels, sizes[0], resamples, rng)

    if false_alarms < _SUSPECT < chance(kernels, _SCREEN):
        return None
    if chance(kernels, math.ceil(2 / false_alarms)) > false_alarms:
        return None
    return "inputs" if chance(kernels[:1], 1999) <= _OTHER_INPUTS else "labels"


def _nearness(values: Array) -> Array:
    """A Gaussian kernel on each column's ranks, so that no unit or outlier prevails."""
    ranks = rankdata(values, axis=0)
    squares = pdist(ranks / np.maximum(ranks.std(0), 1e-9), "sqeuclidean")
    width = np.median(squares[squares > 0]) if squares.any() else 1.0
    return np.exp(-squareform(squares) / width)


def _centred(kernel: Array) -> Array:
    return kernel - kernel.mean(0) - kernel.mean(1)[:, None] + kernel.mean()


def _scaled(kernel: Array) -> Array:
    """So that each kernel's statistic has about the same spread where nothing has changed."""
    kernel = kernel - np.diag(kernel.diagonal())
    return kernel / max(float(np.linalg.norm(kernel)), 1e-9)


def _chance(kernels: Array, first: int, resamples: int, rng: np.random.Generator) -> float:
    """The p-value of the largest discrepancy between the `first` rows and the others."""
    count = kernels.shape[1]
    contrast = np.where(np.arange(count) < first, 1 / first, -1 / (count - first))

    def largest(contrasts: Array, axis: int) -> Any:
        # In torch, which keeps to one thread. numpy's threads stall on a busy machine.
        own = torch.tensor(contrasts)
        sums = [((own @ kernel) * own).sum(axis) for kernel in torch.from_numpy(kernels)]
        return torch.stack(sums).amax(0).numpy()

    test = permutation_test(
        (contrast,),
        largest,
        permutation_type="pairings",
        vectorized=True,
        n_resamples=resamples,
        batch=_BATCH,
        alternative="greater",
        random_state=rng,
    )
    return float(test.pvalue)
