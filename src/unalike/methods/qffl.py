from unalike.core.types import Channels, Client, Federation, Inbox, Layout, Message
from unalike.core.vectors import scalar, scaled, squared_norm
from unalike.methods.base import Averaging, Channel, NonNegative, method


@method("qffl")
class Qffl(Averaging):
    """Gives clients with a higher loss more say: it minimises loss^(q + 1) (Li et al., 2020).

    Sends: the model's update times its loss to the q, and a bound on the curvature. Keeps: nothing.

    This is q-FedAvg. Its Lipschitz constant is 1 / (lr * steps), and not 1 / lr, which would
    shrink the server's step as local work grows.
    """

    q: NonNegative = 1.0

    combines = "reweighted"

    def uploads(self, op: str, layout: Layout) -> Channels:
        return {**super().uploads(op, layout), "curvature": Channel({"bound": scalar(0)})}

    def client(self, op: str, client: Client, message: Message) -> Message:
        loss = client.compute(weights=message["model"]).mean().double() + 1e-10
        reply, say = super().client(op, client, message), loss**self.q
        lipschitz = 1 / (client.fits[-1].lr * client.fits[-1].steps)
        bound = say * (1 + self.q * lipschitz * squared_norm(reply["update"]) / loss)
        update = scaled(reply["update"], float(say))
        return reply | {"update": update, "curvature": {"bound": bound}}

    def apply(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        bound = max(float(inbox.mean("curvature")["bound"]), 1e-30)
        return self.step_along(state, scaled(inbox.mean("update"), 1 / bound), inbox)
