from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from unalike.core.client import Client
from unalike.core.messages import Message
from unalike.core.method import HIDDEN_LAYER, Need
from unalike.core.parts import EVERYTHING
from unalike.core.phase import Batch, Phase, features, split
from unalike.core.registry import NonNegative, Positive, method
from unalike.methods.base.averaging import Averaging


@method("moon")
@dataclass(frozen=True, kw_only=True)
class Moon(Averaging):
    """Features are drawn to the shared model's, and from the client's last ones (Li et al., 2021).

    Sends: the model's update. Keeps: the model that it last trained.

    The features are the model's own. The paper adds a projection head, which a model may include.
    """

    mu: NonNegative = 1.0
    temperature: Positive = 0.5

    needs: tuple[Need, ...] = (HIDDEN_LAYER,)

    def phases_for(self, client: Client, message: Message) -> Iterator[Phase]:
        if previous := client.state.get("previous"):
            poles = [client.compute(features), client.compute(features, previous)]
            yield Phase(loss=self.loss, extra=torch.stack(poles, 1))
        else:
            yield Phase()
        client.state["previous"] = client.take(EVERYTHING)

    def loss(self, net: nn.Module, batch: Batch) -> Tensor:
        found, output = split(net, batch.x)
        # A row whose features are all zero has no direction, and must get no gradient from it.
        likeness = torch.cosine_similarity(found.unsqueeze(1), batch.extra, dim=2, eps=1e-3)
        return batch.loss(output) - self.mu * (likeness / self.temperature).log_softmax(1)[:, 0]
