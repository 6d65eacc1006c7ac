from dataclasses import dataclass

from unalike.core.method import DefaultSchedule
from unalike.core.types import Channels, Client, Federation, Inbox, Layout, Message
from unalike.methods import base
from unalike.methods.base.corrections import Proximal


@base.method("fedasync")
def fedasync(alpha: base.PositiveShare = 0.6, mu: base.NonNegative = 0.005) -> base.Method:
    """Each client's model is mixed into the server's as it comes (Xie et al., 2019).

    Sends: its model. Keeps: nothing.

    The mix takes `alpha` of the client's model, times the discount for its staleness. `mu` is the
    paper's rho: a pull toward the model as received.
    """
    return FedAsync(alpha=alpha, corrections=(Proximal(mu),))


@dataclass(frozen=True, kw_only=True)
class FedAsync(base.Averaging):
    alpha: float

    combines = "rescaled"
    default_schedule = DefaultSchedule("async", buffer=1)

    def uploads(self, op: str, layout: Layout) -> Channels:
        channels = dict(super().uploads(op, layout))
        return {"model": base.Channel(channels.pop("update").like), **channels}

    def client(self, op: str, client: Client, message: Message) -> Message:
        reply = super().client(op, client, message)
        del reply["update"]
        return reply | {"model": client.take(base.PARAMETERS)}

    def apply(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        share, model = self.alpha * inbox.freshness, state["model"]
        mix = {name: share * (theirs - model[name]) for name, theirs in inbox.mean("model").items()}
        changed = self.step_along(state, mix, inbox)
        # Statistics are mixed too, or the latest client's would stand for everyone's.
        for name, theirs in inbox.mean("buffers").items():
            if theirs.is_floating_point():
                changed["model"][name] = model[name].lerp(theirs, share)
        return changed
