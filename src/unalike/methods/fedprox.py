from dataclasses import dataclass
from typing import Literal

from unalike.core.types import Channels, Client, Federation, Inbox, Message, Tensors
from unalike.core.vectors import scalar, squared_norm
from unalike.methods.base import Averaging, Channel, Method, NonNegative, Phase, method
from unalike.methods.base.corrections import Proximal


@method("fedprox")
def fedprox(mu: NonNegative | Literal["adaptive"] = 0.01) -> Method:
    """FedAvg with a pull toward the model as received (Li et al., 2020).

    Sends: the model's update. Keeps: nothing.

    `mu = "adaptive"` is 0.1 times the drift: the share of the updates' squared length that cancels
    in their mean, smoothed over rounds. Clients then send that length too. The paper's own rule
    follows the loss.
    """
    return Averaging(corrections=(FollowingDrift(0.1) if mu == "adaptive" else Proximal(mu),))


@dataclass(frozen=True)
class FollowingDrift(Proximal):
    sent = ("drift",)

    def uploads(self, shared: Tensors) -> Channels:
        return {"length": Channel({"squared": scalar(0)})}

    def init(self, shared: Tensors) -> Message:
        return {"drift": {"share": scalar(0)}}

    def steer(self, phase: Phase, client: Client, message: Message, shared: Tensors) -> Phase:
        mu = self.mu * float(message["drift"]["share"])
        return Proximal(mu).steer(phase, client, message, shared)

    def reply(self, client: Client, update: Tensors) -> Message:
        return {"length": {"squared": scalar(squared_norm(update))}}

    def update(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        common, whole = squared_norm(inbox.mean("update")), float(inbox.mean("length")["squared"])
        drift = max(1 - common / whole, 0) if whole > 0 else 0
        return {"drift": {"share": (state["drift"]["share"] + drift) / 2}}
