from collections.abc import Iterator

from torch import Tensor

from unalike.core.types import Client, Message
from unalike.methods import base
from unalike.methods.base.paired import PERSONAL, SHARED, Pair, Paired


@base.method("fedreco")
class FedReco(Paired):
    """Personal models whose features are held near a shared body's (Zhu et al., 2023).

    Sends: the shared body's update. Keeps: the personal model.

    `mu` is the paper's lambda, here on the mean and not the sum of the features' squared gaps. The
    shared body takes a local epoch toward the client's features, where the paper takes one step.
    The paper could not be opened to check this against.
    """

    mu: base.NonNegative = 1.0

    frozen: base.Part = SHARED & base.HEAD
    needs: tuple[base.Need, ...] = (base.HIDDEN_LAYER,)

    def phases_for(self, client: Client, message: Message) -> Iterator[base.Phase]:
        yield base.Phase(PERSONAL & base.HEAD)
        consensus = client.compute(lambda net, batch: base.features(net.shared, batch))
        yield base.Phase(PERSONAL & base.BODY, self.loss, extra=consensus)
        own = client.compute(lambda net, batch: base.features(net.personal, batch))
        yield base.Phase(SHARED & base.BODY, shared_gap, extra=own)

    def loss(self, net: Pair, batch: base.Batch) -> Tensor:
        found, output = base.split(net.personal, batch.x)
        return batch.loss(output) + self.mu * gap(found, batch)


def gap(found: Tensor, batch: base.Batch) -> Tensor:
    return 0.5 * (found - batch.extra).square().mean(1)


def shared_gap(net: Pair, batch: base.Batch) -> Tensor:
    return gap(base.features(net.shared, batch), batch)
