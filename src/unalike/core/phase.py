"""One stretch of local training, described as data so that many clients can run it as one batch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from unalike.core.messages import Tensors
from unalike.core.parts import EVERYTHING, Part
from unalike.core.task import Task


class Batch(NamedTuple):
    x: Tensor
    y: Tensor
    given: Tensors
    task: Task

    def loss(self, output: Tensor) -> Tensor:
        """The task's loss for each row."""
        return self.task.loss(output, self.y)


Loss = Callable[[Any, Batch], Tensor]
"""From the client's module and a batch, one loss for each row."""


def task_loss(net: Any, batch: Batch) -> Tensor:
    return batch.loss(net(batch.x))


@dataclass(frozen=True)
class Steer:
    """Adds `shift + pull * (parameter - anchor)` to the gradient of the parameters it names.

    It acts after clipping, so a parameter that it does not name gets the same gradient as ever.
    """

    shift: Tensors = field(default_factory=dict)
    anchor: Tensors = field(default_factory=dict)
    pull: float = 0.0


@dataclass(frozen=True)
class Phase:
    """Which tensors train, on which loss, for how long, with a fresh optimizer.

    `epochs` defaults to `train.epochs`. `given` holds this client's constants for the loss: clients
    stack only if their losses are equal, which closures over such constants are not. The gradients
    of the parameters in `raw` are summed before steering, and those in `steered` after it.
    """

    part: Part = EVERYTHING
    loss: Loss = task_loss
    epochs: int | None = None
    given: Tensors = field(default_factory=dict)
    steers: tuple[Steer, ...] = ()
    raw: frozenset[str] = frozenset()
    steered: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Fitted:
    """What a phase did: its steps, its learning rate, and the gradient sums that it asked for."""

    steps: int
    lr: float
    raw: Tensors
    steered: Tensors
