"""Faults to rehearse with: what a corrupt client does to its labels or its reply."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from unalike.config.experiment import Corruption
from unalike.core.channels import Channels, learned_channels
from unalike.core.messages import Message
from unalike.core.seeds import derive
from unalike.core.task import Task
from unalike.core.vectors import squared_norm

_FACTORS = {"sign-flip": 1.0, "scale": 10.0, "noise": 10.0}


def corrupt_among(settings: Corruption | None, names: Sequence[str], seed: int) -> frozenset[str]:
    if settings is None or settings.fraction is None:
        return frozenset((settings and settings.clients) or ())
    drawn = sorted(names, key=lambda name: derive(seed, "corrupt", name.casefold()))
    return frozenset(drawn[: max(1, int(settings.fraction * len(names) + 0.5))])


def flipped(y: Tensor, task: Task) -> Tensor:
    """The classes in reverse order, or numbers mirrored about their mean."""
    return task.classes - 1 - y if task.classes else -y


def corrupted(
    reply: Message, channels: Channels, settings: Corruption, rng: np.random.Generator
) -> Message:
    if settings.kind == "label-flip":
        return reply
    found, factor = dict(reply), settings.factor or _FACTORS.get(settings.kind, math.nan)
    for channel in learned_channels(channels):
        own = {n: t for n, t in reply.get(channel, {}).items() if t.is_floating_point()}
        if settings.kind == "noise" and own:
            spread = factor * math.sqrt(squared_norm(own) / sum(t.numel() for t in own.values()))
            own = {
                n: t + torch.as_tensor(rng.normal(0, spread, t.shape), dtype=t.dtype)
                for n, t in own.items()
            }
        else:
            own = {
                n: t * (-factor if settings.kind == "sign-flip" else factor) for n, t in own.items()
            }
        if own:
            found[channel] = reply[channel] | own
    return found
