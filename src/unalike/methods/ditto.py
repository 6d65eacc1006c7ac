from unalike.core.types import Client, Message
from unalike.core.vectors import prefixed, within
from unalike.methods.base import PARAMETERS, Count, NonNegative, Phase, Steer, method
from unalike.methods.base.paired import PERSONAL, SHARED, Paired, shared_loss


@method("ditto")
class Ditto(Paired):
    """A personal model, pulled toward a FedAvg model that trains beside it (Li et al., 2021).

    Sends: the shared model's update. Keeps: the personal model.

    `mu` is the paper's lambda. `personal_epochs` defaults to `train.epochs`.
    """

    mu: NonNegative = 0.1
    personal_epochs: Count | None = None

    def phases_for(self, client: Client, message: Message) -> list[Phase]:
        received = within("shared", client.take(SHARED & PARAMETERS))
        pull = Steer(anchor=prefixed("personal", received), pull=self.mu)
        personal = Phase(PERSONAL, epochs=self.personal_epochs, steers=(pull,))
        return [Phase(SHARED, shared_loss), personal]
