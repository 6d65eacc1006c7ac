from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from unalike.core.client import Client
from unalike.core.messages import Message
from unalike.core.method import HIDDEN_LAYER, Need
from unalike.core.parts import BODY, HEAD, Part
from unalike.core.phase import Batch, Phase, features, split
from unalike.core.registry import NonNegative, method
from unalike.methods.base.paired import PERSONAL, SHARED, Pair, Paired


@method("fedreco")
@dataclass(frozen=True, kw_only=True)
class FedReco(Paired):
    """Personal models whose features are held near a shared body's (Zhu et al., 2023).

    Sends: the shared body's update. Keeps: the personal model.

    `mu` is the paper's lambda, here on the mean and not the sum of the features' squared gaps. The
    shared body takes a local epoch toward the client's features, where the paper takes one step.
    The paper could not be opened to check this against.
    """

    mu: NonNegative = 1.0

    frozen: Part = SHARED & HEAD
    needs: tuple[Need, ...] = (HIDDEN_LAYER,)

    def phases_for(self, client: Client, message: Message) -> Iterator[Phase]:
        yield Phase(PERSONAL & HEAD)
        consensus = client.compute(lambda net, batch: features(net.shared, batch))
        yield Phase(PERSONAL & BODY, self.loss, extra=consensus)
        own = client.compute(lambda net, batch: features(net.personal, batch))
        yield Phase(SHARED & BODY, shared_gap, extra=own)

    def loss(self, net: Pair, batch: Batch) -> Tensor:
        found, output = split(net.personal, batch.x)
        return batch.loss(output) + self.mu * gap(found, batch)


def gap(found: Tensor, batch: Batch) -> Tensor:
    return 0.5 * (found - batch.extra).square().mean(1)


def shared_gap(net: Pair, batch: Batch) -> Tensor:
    return gap(features(net.shared, batch), batch)
