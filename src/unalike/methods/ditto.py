from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from unalike.core.averaging import Averaging
from unalike.core.client import Client
from unalike.core.method import Maker, Method
from unalike.core.parts import PARAMETERS, Layout, under
from unalike.core.phase import Batch, Phase, Steer
from unalike.core.registry import Count, NonNegative, method

SHARED, PERSONAL = under("shared"), under("personal")


@method("ditto")
def ditto(mu: NonNegative = 0.1, personal_epochs: Count | None = None) -> Method:
    """A personal model, pulled toward a FedAvg model that trains beside it (Li et al., 2021).

    Sends: the shared model's update. Keeps: the personal model.

    `mu` is the paper's lambda. `personal_epochs` defaults to `train.epochs`.
    """
    return Ditto(personal=PERSONAL, mu=mu, personal_epochs=personal_epochs)


class Pair(nn.Module):
    def __init__(self, make: Maker) -> None:
        super().__init__()
        self.shared, self.personal = make.model(), make.model()

    def forward(self, x: Tensor) -> Tensor:
        return self.personal(x)


def shared_loss(net: Pair, batch: Batch) -> Tensor:
    return batch.loss(net.shared(batch.x))


@dataclass(frozen=True, kw_only=True)
class Ditto(Averaging):
    mu: float
    personal_epochs: int | None

    def build(self, make: Maker) -> nn.Module:
        return Pair(make)

    def phases_for(self, client: Client) -> Sequence[Phase]:
        received = client.take(SHARED & PARAMETERS)
        anchor = {name.replace("shared", "personal", 1): value for name, value in received.items()}
        pull = Steer(anchor=anchor, pull=self.mu)
        return [
            Phase(SHARED, shared_loss),
            Phase(PERSONAL, epochs=self.personal_epochs, steers=(pull,)),
        ]

    def predicts_with(self, layout: Layout) -> Sequence[str]:
        return [name for name in layout.initial if name.startswith("personal.")]
