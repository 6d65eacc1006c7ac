from collections.abc import Iterable
from dataclasses import dataclass

from unalike.core.client import Client
from unalike.core.messages import Message
from unalike.core.parts import PARAMETERS
from unalike.core.phase import Phase, Steer
from unalike.core.registry import Count, NonNegative, method
from unalike.core.vectors import prefixed, within
from unalike.methods.base.paired import PERSONAL, SHARED, Paired, shared_loss


@method("ditto")
@dataclass(frozen=True, kw_only=True)
class Ditto(Paired):
    """A personal model, pulled toward a FedAvg model that trains beside it (Li et al., 2021).

    Sends: the shared model's update. Keeps: the personal model.

    `mu` is the paper's lambda. `personal_epochs` defaults to `train.epochs`.
    """

    mu: NonNegative = 0.1
    personal_epochs: Count | None = None

    def phases_for(self, client: Client, message: Message) -> Iterable[Phase]:
        received = within("shared", client.take(SHARED & PARAMETERS))
        pull = Steer(anchor=prefixed("personal", received), pull=self.mu)
        return [
            Phase(SHARED, shared_loss),
            Phase(PERSONAL, epochs=self.personal_epochs, steers=(pull,)),
        ]
