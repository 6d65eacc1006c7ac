from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from unalike.core.errors import InputError, quoted
from unalike.core.types import Channels, Client, Federation, Layout, Member, Message
from unalike.methods import base
from unalike.methods.base import prototypes


@base.method("fedproto")
class FedProto(base.Method):
    """Clients share only each class's mean features, and train toward them (Tan et al., 2022).

    Sends: its class means and class shares. Keeps: the whole model.

    `mu` is the paper's lambda. As there, the nearest prototype predicts. `predict = "head"` uses
    the model's own output layer, which knows the client's class shares and gives real chances.
    """

    mu: base.NonNegative = 1.0
    predict: Literal["prototype", "head"] = "prototype"

    models_may_differ = True
    needs = (base.CLASSES, base.HIDDEN_LAYER)
    featured = "model"

    def build(self, make: base.Maker) -> nn.Module:
        return Prototyped(make, self.predict == "prototype")

    def check(self, layouts: Sequence[Layout]) -> None:
        prototypes.check_one_width(layouts)

    def uploads(self, op: str, layout: Layout) -> Channels:
        return prototypes.declare_channels(layout)

    def round(self, federation: Federation, state: Message) -> Message:
        inbox = federation.ask("train", lambda member: state)
        return {"prototypes": state.get("prototypes", {}) | inbox.mean("prototypes")}

    def client(self, op: str, client: Client, message: Message) -> Message:
        table = prototypes.tabulate(message.get("prototypes", {}), client.layout)
        client.fit(base.Phase(base.under("model"), self.loss, given=table))
        client.keep(base.under("model"))
        found = client.compute(lambda net, batch: base.features(net.model, batch))
        reply = prototypes.average(found, client)
        # `weighting = "validation"` scores the module as it is left, by the nearest of these.
        client.load(prototypes.tabulate(reply["prototypes"], client.layout))
        return reply

    def loss(self, net: "Prototyped", batch: base.Batch) -> Tensor:
        found, output = base.split(net.model, batch.x)
        return batch.loss(output) + self.mu * prototypes.measure_gap(found, batch)

    def publish(self, state: Message, member: Member) -> Message:
        return state if self.predict == "prototype" else {}

    def predictor(self, client: Client, message: Message) -> None:
        client.load(prototypes.tabulate(message.get("prototypes", {}), client.layout))

    def welcome(self, state: Message, members: Sequence[Member]) -> Message:
        return state

    def arrive(self, client: Client, welcome: Message) -> list[base.Phase]:
        means, layout = welcome.get("prototypes", {}), client.layout
        if {len(mean) for mean in means.values()} != {layout.width}:
            raise InputError(
                f"the run left no class means of {layout.width} features, which is what the model "
                f"{quoted(layout.model)} has. Use a model that its clients had."
            )
        client.load(table := prototypes.tabulate(means, layout))
        return [base.Phase(base.under("model"), self.loss, given=table)]


class Prototyped(nn.Module):
    def __init__(self, make: base.Maker, nearest: bool) -> None:
        super().__init__()
        self.model, self.nearest = make.model(), nearest
        classes, width = make.task.outputs, base.head_of(self.model).in_features
        self.prototypes = nn.Buffer(torch.zeros(classes, width))
        self.known = nn.Buffer(torch.zeros(classes))

    def forward(self, x: Tensor) -> Tensor:
        if not self.nearest:
            return self.model(x)
        found = base.split(self.model, x)[0]
        # Minus the squared distance, but for a term that is the same for every class.
        closeness = 2 * found @ self.prototypes.T - self.prototypes.square().sum(1)
        return closeness - 1e4 * (1 - self.known)
