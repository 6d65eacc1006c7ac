"""Randomness that privacy rests on. It comes from the system's secure source, and from no seed."""

import math
import os
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor

_TERMS = 4
_BLOCK = 1 << 14


def gaussian(shape: Sequence[int], std: float) -> Tensor:
    """Normal noise around 0, in float64.

    One draw can take only some floating-point values, so a noised number may show which true ones
    are possible. As in Opacus's secure mode, each value is therefore the sum of four draws.
    """
    if not 0 <= std < math.inf:
        raise ValueError(f"{std} is not a standard deviation")
    values = np.empty(math.prod(shape))
    for start in range(0, len(values), _BLOCK):
        block = values[start : start + _BLOCK]
        ndtri(_uniform(_TERMS * len(block))).reshape(_TERMS, -1).sum(0, out=block)
    values *= std / math.sqrt(_TERMS)
    return torch.from_numpy(values).reshape(tuple(shape))


def poisson_sample(count: int, rate: float) -> NDArray[np.int64]:
    """Sorted indices below `count`. Each is there with chance `rate`, whatever the others do."""
    if not 0 <= rate <= 1:
        raise ValueError(f"{rate} is not a chance")
    if rate in (0, 1):
        return np.arange(count if rate else 0, dtype=np.int64)
    # The gaps between picks are geometric. Drawing those takes time by the sample, not the count.
    places = np.array([-1.0])
    while places[-1] < count:
        draws = _uniform(int((count - places[-1]) * rate) + 8)
        gaps = np.floor(np.log(draws) / math.log1p(-rate)) + 1
        places = np.concatenate([places, places[-1] + gaps.cumsum()])
    return places[places < count][1:].astype(np.int64)


def _uniform(count: int) -> NDArray[np.float64]:
    """The middles of 2^52 equal parts of (0, 1). They are exact, symmetric, and never 0 or 1."""
    bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
    return (bits.view(np.int64) + 0.5) * 2.0**-52
