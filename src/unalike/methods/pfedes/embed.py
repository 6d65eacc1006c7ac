"""pFedES where the extractor gives a vector that every private model can use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from unalike.core.client import Client
from unalike.core.errors import InputError
from unalike.core.forms.form import spec_of
from unalike.core.messages import Message
from unalike.core.method import Maker
from unalike.core.parts import HEAD, Part, under
from unalike.core.phase import Batch, Phase
from unalike.methods.base.averaging import Averaging


@dataclass(frozen=True, kw_only=True)
class Embed(Averaging):
    SHARED: ClassVar[Part] = under("extractor") | under("aligner")

    extractor: str | None
    width: int
    private: Literal["whole", "head"]
    align: float
    detach: bool

    # Unshared, it is the control, which must keep its round as the shared form does.
    independent = False

    def __post_init__(self) -> None:
        if self.detach and not self.align:
            raise InputError(
                "with align = 0 and detach = true, no loss trains the extractor. "
                "Raise method.align, or set method.detach = false."
            )

    def build(self, make: Maker) -> nn.Module:
        return Embedded(self, make)

    def features(self, net: Any, x: Tensor) -> Tensor:
        return net.vector(x)

    def phases_for(self, client: Client, message: Message) -> Sequence[Phase]:
        given = {"prior": client.log_counts} if client.task.classes else {}
        return [Phase(loss=self.loss, given=given)]

    def arrive(self, client: Client, welcome: Message) -> Sequence[Phase]:
        """A newcomer starts as the shared layer predicts, and learns how it differs."""
        ways = super().arrive(client, welcome)
        if self.private == "head":
            return ways
        own = under("join") | (under("private") & HEAD)
        client.load({name: torch.zeros_like(t) for name, t in client.take(own).items()})
        return [Phase(own), Phase()]

    def loss(self, net: "Embedded", batch: Batch) -> Tensor:
        vector = net.vector(batch.x)
        task = batch.loss(net.answer(batch.x, vector.detach() if self.detach else vector))
        offset = batch.given["prior"] if batch.task.classes else net.offset
        return task + self.align * batch.loss(net.aligner(vector) + offset)


class Embedded(nn.Module):
    def __init__(self, method: Embed, make: Maker) -> None:
        super().__init__()
        self.task, width = make.task, method.width
        self.aligner = nn.Linear(width, self.task.outputs)
        spec = spec_of(self.task.form)
        usual = make.embedder or (spec.model if spec.has_channels else None)
        if (name := method.extractor or usual) is None:
            extractor = _extractor(self.task.shape, width)
        else:
            extractor = make.module(name, (width,))
        self.extractor = nn.Sequential(extractor, nn.LayerNorm(width))
        # After LayerNorm the vector's squared length is `width`, which multiplies the steps of the
        # layers on it. That unsettles a squared error, and overfits a table's few rows.
        short = not self.task.classes or len(self.task.shape) == 1
        self.scale = math.sqrt(8 / width) if short else 1.0
        if not self.task.classes:
            self.offset = nn.Parameter(torch.zeros(1))
        whole = method.private == "whole"
        # An output layer over [features, vector] is the sum of one over each, so the private
        # model stays as its author wrote it.
        self.join = nn.Linear(width, self.task.outputs, bias=False) if whole else None
        self.private = make.model(None if whole else (width,))

    def vector(self, x: Tensor) -> Tensor:
        return self.extractor(x) * self.scale

    def answer(self, x: Tensor, vector: Tensor) -> Tensor:
        if self.join is None:
            return self.private(vector)
        # A copy, since the extractor's gradient needs `x` and a user's model may change it.
        own = self.task.scores(self.private(x.clone()).reshape(x.shape[0], -1))
        # The client's weights on the vector are a difference from the shared layer's, so it learns
        # only how it differs. The alignment loss alone trains the shared ones.
        shared = nn.functional.linear(
            vector, self.aligner.weight.detach(), self.aligner.bias.detach()
        )
        return own + self.join(vector) + shared

    def forward(self, x: Tensor) -> Tensor:
        return self.answer(x, self.vector(x))


def _extractor(shape: tuple[int, ...], width: int) -> nn.Module:
    if len(shape) != 3 or min(shape[1:]) < 4:
        return nn.Sequential(
            nn.Flatten(), nn.Linear(math.prod(shape), 64), nn.ReLU(), nn.Linear(64, width)
        )
    padding = 0 if min(shape[1:]) >= 20 else 2
    features = nn.Sequential(
        *(nn.Conv2d(shape[0], 16, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5, padding=padding), nn.MaxPool2d(2), nn.ReLU()),
    )
    if max(shape[1:]) > 36:
        features.append(nn.AdaptiveAvgPool2d(6))
    features.append(nn.Flatten())
    return features.append(nn.Linear(features(torch.zeros(1, *shape)).shape[1], width))
