"""One call of `fit`, with its batches drawn, so that the loop and the stack see the same ones."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from unalike.core.client import Client
from unalike.core.phase import Phase
from unalike.experiment.schema import TrainSettings


@dataclass(frozen=True)
class Lesson:
    """`order` has a shuffle of the training rows for each epoch."""

    client: Client
    phase: Phase
    order: NDArray[np.int64]

    @classmethod
    def draw(cls, client: Client, phase: Phase, train: TrainSettings) -> "Lesson":
        epochs = train.epochs if phase.epochs is None else phase.epochs
        order = np.empty((epochs, len(client.y)), np.int64)
        for epoch in order:
            epoch[:] = client.rng.permutation(len(epoch))
        return cls(client, phase, order)

    @property
    def moving(self) -> tuple[str, ...]:
        """The parameters and buffers that this phase may change."""
        return self.client.layout.names(self.phase.part)

    @property
    def trained(self) -> list[str]:
        return [name for name in self.moving if name in self.client.layout.parameters]
