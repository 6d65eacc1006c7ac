from unalike.core.phase import FitResult
from unalike.core.types import Channels, Client, Federation, Inbox, Layout, Message
from unalike.core.vectors import scalar, scaled
from unalike.methods.base import Averaging, Channel, method
from unalike.methods.base.corrections import Proximal


@method("fednova")
class FedNova(Averaging):
    """Averages the progress of one step, so that more steps give no more say (Wang et al., 2020).

    Sends: the model's update over its effective steps, and their number. Keeps: nothing.

    With `correction = "prox"`, a client divides by its steps as the pull discounts them, and the
    server multiplies by the steps without the pull, as in the authors' code. With momentum as well,
    that code counts each step twice; here each counts by its weight in the update.
    """

    combines = "rescaled"

    def uploads(self, op: str, layout: Layout) -> Channels:
        return {**super().uploads(op, layout), "steps": Channel({"effective": scalar(0)})}

    def client(self, op: str, client: Client, message: Message) -> Message:
        reply = super().client(op, client, message)
        fit, pull = client.fits[-1], sum(c.mu for c in self.corrections if isinstance(c, Proximal))
        update = scaled(reply["update"], 1 / effective_steps(fit, pull))
        return reply | {"update": update, "steps": {"effective": scalar(effective_steps(fit, 0))}}

    def apply(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        steps = float(inbox.mean("steps")["effective"])
        return self.step_along(state, scaled(inbox.mean("update"), steps), inbox)


def effective_steps(fit: FitResult, pull: float) -> float:
    """How far a constant gradient would have moved the weights, in plain steps."""
    distance = velocity = 0.0
    for _ in range(fit.steps):
        velocity = fit.momentum * velocity + 1 - fit.lr * pull * distance
        distance += velocity
    return max(distance, 1)
