"""The server's half of privacy for clients: Poisson cohorts, and Gaussian noise on their sum.

Adaptive clipping follows the median norm, as in Andrew et al. (2021). The count that it needs is
noised too, and the two noises together make the one multiplier that is accounted for.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from unalike.aggregation.privacy import noise
from unalike.aggregation.privacy.accounting import Release, noise_for
from unalike.aggregation.privacy.budget import PrivacyBudget
from unalike.aggregation.uplink import UNCLIPPED
from unalike.config.uplink import Privacy
from unalike.core.channels import Channels, Inbox, padded
from unalike.core.messages import Tensors

COHORT = "the cohort"
"""The one sender that a method sees. Who answered, and whether anyone did, is not released."""

_FIRST_CLIP, _CLIP_RATE = 0.5, 0.2


class NoisySum:
    """`notes` are checkpointed. The record of spend in `path` never rolls back with them.

    `failing` bounds the chance that some round's secure sum fails.
    """

    def __init__(
        self,
        settings: Privacy,
        rate: float,
        rounds: int,
        path: Path,
        notes: dict[str, Any],
        failing: float = 0.0,
    ) -> None:
        self.rate = rate
        counted, delta = _accounted(settings, rate, failing)
        self.release = Release(noise_for(settings.epsilon, delta, counted, rounds), counted)
        self.budget = PrivacyBudget(path, settings.epsilon, delta, "last_clip" in notes)
        self._adapts, self._notes = settings.clip in (None, "adaptive"), notes
        notes.setdefault("clip", _FIRST_CLIP if self._adapts else settings.clip)

    @property
    def clip(self) -> float:
        return self._notes["clip"]

    @property
    def last_clip(self) -> float:
        """The clip of the latest release. `clip` is that of the next."""
        return self._notes.get("last_clip", self.clip)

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
        return noise.poisson_sample(count, self.rate).tolist()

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
        self._notes["last_clip"] = self.clip
        (of_sum, of_count), expected = self.multipliers(clients), self.rate * clients
        inbox = Inbox({COHORT: expected}, expected)
        for channel, like in _widest(declared).items():
            total, mean = sums.sum(channel), {}
            for name, own in like.items():
                value = noise.gaussian(own.shape, of_sum * self.clip)
                value += padded(total[name], own.shape) if name in total else 0
                mean[name] = (value / expected).to(own.dtype)
            inbox.settle(channel, mean)
        if self._adapts:
            votes = float(sums.sum(UNCLIPPED).get("vote", 0) + noise.gaussian((1,), of_count))
            self._notes["clip"] *= math.exp(-_CLIP_RATE * min(max(votes / expected, -0.5), 0.5))
        return inbox


def _accounted(settings: Privacy, rate: float, failing: float) -> tuple[float, float]:
    """The sampling rate and the delta for the accountant.

    Whether a sum fails says who was in the cohort, and amplification needs that to be secret. So
    either failure is rare enough to go into delta, or each round is paid for as if all were in it.
    """
    if rate == 1 or not failing:
        return rate, settings.delta
    # A mechanism within `failing` of a private one has (1 + e^epsilon) * failing more delta.
    extra = (1 + math.exp(min(settings.epsilon, 709))) * failing
    return (rate, settings.delta - extra) if extra <= settings.delta / 2 else (1.0, settings.delta)


def _widest(declared: Iterable[Channels]) -> dict[str, Tensors]:
    found: dict[str, Tensors] = {}
    for channels in declared:
        for channel in channels.keys() - {UNCLIPPED}:
            widest = found.setdefault(channel, {})
            for name, own in (channels[channel].like or {}).items():
                shape = list(map(max, own.shape, widest.get(name, own).shape))
                widest[name] = torch.empty(shape, dtype=own.dtype, device="meta")
    return found
