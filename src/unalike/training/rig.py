"""What the loop and the stack both train with."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from unalike.experiment.schema import TrainSettings
from unalike.models.blueprint import Blueprint


@dataclass(frozen=True)
class Rig:
    blueprint: Blueprint
    train: TrainSettings
    device: torch.device
    mixed_precision: bool

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Surrounds one training step's loss. Weights and updates keep their own precision."""
        with self.blueprint.scope():
            if self.mixed_precision:
                # bfloat16 has float32's range, so the loss needs no scaling.
                with torch.autocast(self.device.type, torch.bfloat16):
                    yield
            else:
                yield
