from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from unalike.core.channels import Channels
from unalike.core.client import Client
from unalike.core.errors import InputError, quoted
from unalike.core.messages import Message
from unalike.core.method import CLASSES, HIDDEN_LAYER, Federation, Maker, Member, Method
from unalike.core.parts import Layout, under
from unalike.core.phase import Batch, Phase, features, head_of, split
from unalike.core.registry import NonNegative, method
from unalike.methods.base.prototypes import (
    check_one_width,
    off_prototype,
    prototype_channels,
    prototype_table,
    prototypes,
)


@method("fedproto")
@dataclass(frozen=True, kw_only=True)
class FedProto(Method):
    """Clients share only each class's mean features, and train toward them (Tan et al., 2022).

    Sends: its class means and class shares. Keeps: the whole model.

    `mu` is the paper's lambda. As there, the nearest prototype predicts. `predict = "head"` uses
    the model's own output layer, which knows the client's class shares and gives real chances.
    """

    mu: NonNegative = 1.0
    predict: Literal["prototype", "head"] = "prototype"

    models_may_differ = True
    needs = (CLASSES, HIDDEN_LAYER)

    def build(self, make: Maker) -> nn.Module:
        return Prototyped(make, self.predict == "prototype")

    def features(self, net: Any, x: Tensor) -> Tensor:
        return super().features(net.model, x)

    def check(self, layouts: Sequence[Layout]) -> None:
        check_one_width(layouts)

    def uploads(self, op: str, layout: Layout) -> Channels:
        return prototype_channels(layout)

    def round(self, federation: Federation, state: Message) -> Message:
        inbox = federation.ask("train", lambda member: state)
        return {"prototypes": state.get("prototypes", {}) | inbox.mean("prototypes")}

    def client(self, op: str, client: Client, message: Message) -> Message:
        table = prototype_table(message.get("prototypes", {}), client.layout)
        client.fit(Phase(under("model"), self.loss, given=table))
        client.keep(under("model"))
        reply = prototypes(client.compute(lambda net, batch: features(net.model, batch)), client)
        # `weighting = "validation"` scores the module as it is left, by the nearest of these.
        client.load(prototype_table(reply["prototypes"], client.layout))
        return reply

    def loss(self, net: "Prototyped", batch: Batch) -> Tensor:
        found, output = split(net.model, batch.x)
        return batch.loss(output) + self.mu * off_prototype(found, batch)

    def publish(self, state: Message, member: Member) -> Message:
        return state if self.predict == "prototype" else {}

    def predictor(self, client: Client, message: Message) -> None:
        client.load(prototype_table(message.get("prototypes", {}), client.layout))

    def welcome(self, state: Message, members: Sequence[Member]) -> Message:
        return state

    def arrive(self, client: Client, welcome: Message) -> Sequence[Phase]:
        means, layout = welcome.get("prototypes", {}), client.layout
        if {len(mean) for mean in means.values()} != {layout.width}:
            raise InputError(
                f"the run left no class means of {layout.width} features, which is what the model "
                f"{quoted(layout.model)} has. Use a model that its clients had."
            )
        client.load(table := prototype_table(means, layout))
        return [Phase(under("model"), self.loss, given=table)]


class Prototyped(nn.Module):
    def __init__(self, make: Maker, nearest: bool) -> None:
        super().__init__()
        self.model, self.nearest = make.model(), nearest
        classes, width = make.task.outputs, head_of(self.model).in_features
        self.prototypes = nn.Buffer(torch.zeros(classes, width))
        self.known = nn.Buffer(torch.zeros(classes))

    def forward(self, x: Tensor) -> Tensor:
        if not self.nearest:
            return self.model(x)
        found = split(self.model, x)[0]
        # Minus the squared distance, but for a term that is the same for every class.
        closeness = 2 * found @ self.prototypes.T - self.prototypes.square().sum(1)
        return closeness - 1e4 * (1 - self.known)
