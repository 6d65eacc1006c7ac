"""pFedES as published: the extractor keeps its input's shape, and the private model predicts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from unalike.core.client import Client
from unalike.core.errors import InputError
from unalike.core.forms.form import spec_of
from unalike.core.messages import Message
from unalike.core.method import Maker
from unalike.core.parts import PARAMETERS, Layout, Part, under
from unalike.core.phase import Batch, Phase
from unalike.core.task import Task
from unalike.methods.base.averaging import Averaging


@dataclass(frozen=True, kw_only=True)
class Enhance(Averaging):
    SHARED: ClassVar[Part] = under("extractor")

    extractor: str | None
    mu: float
    extractor_epochs: int

    # Unshared, it is the control, which must keep its round as the shared form does.
    independent = False

    def build(self, make: Maker) -> nn.Module:
        if make.embedder:
            raise InputError(
                'form = "enhance" computes new rows for the private model, and these rows are '
                'codes, such as tokens. Use method.form = "embed".'
            )
        return Enhanced(self.extractor, make)

    def predicts_with(self, layout: Layout) -> Sequence[str]:
        return [name for name in layout.initial if name.startswith("private.")]

    def features(self, net: Any, x: Tensor) -> Tensor:
        return net.extractor(x).flatten(1)

    def phases_for(self, client: Client, message: Message) -> Sequence[Phase]:
        watched = frozenset(client.layout.names(self.SHARED & PARAMETERS))
        return [
            Phase(under("private"), self.private_loss),
            Phase(self.SHARED, extractor_loss, self.extractor_epochs, raw=watched),
        ]

    def arrive(self, client: Client, welcome: Message) -> Sequence[Phase]:
        super().arrive(client, welcome)
        return [Phase(under("private"), self.private_loss)]

    def private_loss(self, net: "Enhanced", batch: Batch) -> Tensor:
        return self.mu * extractor_loss(net, batch) + (1 - self.mu) * batch.loss(net(batch.x))

    def client(self, op: str, client: Client, message: Message) -> Message:
        reply = super().client(op, client, message)
        # Behind a ReLU that is off for every row, no gradient arrives.
        if not any(gradient.any() for gradient in client.fits[-1].raw.values()):
            client.notice(
                "the extractor got no gradient: it has died, and shares nothing. "
                'Lower train.lr, or use method.form = "embed".'
            )
        return reply


def extractor_loss(net: "Enhanced", batch: Batch) -> Tensor:
    return batch.loss(net(net.extractor(batch.x)))


class Enhanced(nn.Module):
    def __init__(self, extractor: str | None, make: Maker) -> None:
        super().__init__()
        task = make.task
        self.extractor = _usual(task) if extractor is None else make.module(extractor, task.shape)
        self.private = make.model()

    def forward(self, x: Tensor) -> Tensor:
        return self.private(x)


def _usual(task: Task) -> nn.Module:
    shape = task.shape
    if len(shape) == 3:
        return nn.Sequential(
            *(nn.Conv2d(shape[0], 8, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(8, shape[0], 3, padding=1), nn.ReLU()),
        )
    # The paper has no form for tables. Standardised columns are signed, so no ReLU comes last.
    if spec_of(task.form).has_channels and len(shape) == 2:
        return nn.Sequential(
            nn.Conv1d(shape[0], 16, 3, padding=1), nn.ReLU(), nn.Conv1d(16, shape[0], 3, padding=1)
        )
    size = math.prod(shape)
    return nn.Sequential(
        nn.Flatten(), nn.Linear(size, 32), nn.ReLU(), nn.Linear(32, size), nn.Unflatten(1, shape)
    )
