from collections.abc import Iterator

import torch
from torch import Tensor, nn

from unalike.core.types import Client, Message
from unalike.methods import base


@base.method("moon")
class Moon(base.Averaging):
    """Features are drawn to the shared model's, and from the client's last ones (Li et al., 2021).

    Sends: the model's update. Keeps: the model that it last trained.

    The features are the model's own. The paper adds a projection head, which a model may include.
    """

    mu: base.NonNegative = 1.0
    temperature: base.Positive = 0.5

    needs: tuple[base.Need, ...] = (base.HIDDEN_LAYER,)

    def phases_for(self, client: Client, message: Message) -> Iterator[base.Phase]:
        if previous := client.state.get("previous"):
            poles = [client.compute(base.features), client.compute(base.features, previous)]
            yield base.Phase(loss=self.loss, extra=torch.stack(poles, 1))
        else:
            yield base.Phase()
        client.state["previous"] = client.take(base.EVERYTHING)

    def loss(self, net: nn.Module, batch: base.Batch) -> Tensor:
        found, output = base.split(net, batch.x)
        # A row whose features are all zero has no direction, and must get no gradient from it.
        likeness = torch.cosine_similarity(found.unsqueeze(1), batch.extra, dim=2, eps=1e-3)
        return batch.loss(output) - self.mu * (likeness / self.temperature).log_softmax(1)[:, 0]
