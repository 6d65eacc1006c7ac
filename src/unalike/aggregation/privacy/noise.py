"""The randomness that privacy rests on. It comes from the system's secure source, and no seed."""

import math
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import ndtri
from torch import Tensor

from unalike.aggregation.privacy.accounting import Release, noise_for
from unalike.aggregation.privacy.budget import PrivacyBudget
from unalike.aggregation.uplink import UNCLIPPED
from unalike.config.uplink import Privacy
from unalike.core.channels import Channels, Inbox, padded
from unalike.core.messages import Tensors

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


COHORT = "the cohort"
"""The one sender that a method sees. Who answered, and whether anyone did, is not released."""

_FIRST_CLIP, _CLIP_RATE = 0.5, 0.2


class NoisySum:
    """The server's half of privacy for clients: Poisson cohorts, and Gaussian noise on their sum.

    Adaptive clipping follows the median norm, as in Andrew et al. (2021). The count that it needs
    is noised too, and the two noises together make the one multiplier that is accounted for.

    `state` is checkpointed. The record of spend in `path` never rolls back with it.
    `failing` bounds the chance that some round's secure sum fails.
    """

    def __init__(
        self,
        settings: Privacy,
        rate: float,
        rounds: int,
        path: Path,
        state: dict[str, Any],
        failing: float = 0.0,
    ) -> None:
        self.rate = rate
        counted, delta = _rate_and_delta(settings, rate, failing)
        self.release = Release(noise_for(settings.epsilon, delta, counted, rounds), counted)
        self._budget = path, settings.epsilon, delta, "last_clip" in state
        self._adapts, self._state = settings.clip in (None, "adaptive"), state
        state.setdefault("clip", _FIRST_CLIP if self._adapts else settings.clip)

    @cached_property
    def budget(self) -> PrivacyBudget:
        return PrivacyBudget.open(*self._budget)

    @property
    def clip(self) -> float:
        return self._state["clip"]

    @property
    def last_clip(self) -> float:
        """The clip of the latest release. `clip` is that of the next."""
        return self._state.get("last_clip", self.clip)

    def claim(self, clients: int) -> dict[str, Any]:
        """The noise on a mean has the deviation `sum_multiplier * clip / denominator`."""
        of_sum, of_count = self.multipliers(clients)
        return {
            "clip": self.last_clip,
            "sum_multiplier": of_sum,
            "count_noise": of_count or None,
            "denominator": self.rate * clients,
        }

    def cohort(self, count: int) -> list[int]:
        return poisson_sample(count, self.rate).tolist()

    def multipliers(self, clients: int) -> tuple[float, float]:
        """The sum's noise in units of the clip, and the count's standard deviation."""
        whole = self.release.noise
        if not self._adapts:
            return whole, 0.0
        of_count = max(self.rate * clients / 20, 2 * whole)
        return (whole**-2 - (2 * of_count) ** -2) ** -0.5, of_count

    def noised(self, sums: Inbox, declared: Iterable[Channels], clients: int) -> Inbox:
        """Every declared entry gets noise, whoever sent what. The spend is written down first."""
        self.budget.spend(self.release)
        self._state["last_clip"] = self.clip
        (of_sum, of_count), expected = self.multipliers(clients), self.rate * clients
        inbox = Inbox({COHORT: expected}, expected)
        for channel, like in _widest_forms(declared).items():
            total, mean = sums.sum(channel), {}
            for name, own in like.items():
                value = gaussian(own.shape, of_sum * self.clip)
                value += padded(total[name], own.shape) if name in total else 0
                mean[name] = (value / expected).to(own.dtype)
            inbox.settle(channel, mean)
        if self._adapts:
            votes = float(sums.sum(UNCLIPPED).get("vote", 0) + gaussian((1,), of_count))
            self._state["clip"] *= math.exp(-_CLIP_RATE * min(max(votes / expected, -0.5), 0.5))
        return inbox


def _rate_and_delta(settings: Privacy, rate: float, failing: float) -> tuple[float, float]:
    """The sampling rate and the delta for the accountant.

    Whether a sum fails says who was in the cohort, and amplification needs that to be secret. So
    either failure is rare enough to go into delta, or each round is paid for as if all were in it.
    """
    if rate == 1 or not failing:
        return rate, settings.delta
    # A mechanism within `failing` of a private one has (1 + e^epsilon) * failing more delta.
    extra = (1 + math.exp(min(settings.epsilon, 709))) * failing
    return (rate, settings.delta - extra) if extra <= settings.delta / 2 else (1.0, settings.delta)


def _widest_forms(declared: Iterable[Channels]) -> dict[str, Tensors]:
    found: dict[str, Tensors] = {}
    for channels in declared:
        for channel in channels.keys() - {UNCLIPPED}:
            widest = found.setdefault(channel, {})
            for name, own in (channels[channel].like or {}).items():
                shape = list(map(max, own.shape, widest.get(name, own).shape))
                widest[name] = torch.empty(shape, dtype=own.dtype, device="meta")
    return found
