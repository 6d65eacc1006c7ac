from collections.abc import Sequence
from dataclasses import replace

from unalike.core.phase import Distilling, task_scores
from unalike.core.types import Channels, Client, Federation, Inbox, Layout, Member, Message, Tensors
from unalike.core.vectors import prefixed, within
from unalike.methods import base


@base.method("feddf")
class FedDf(base.Averaging):
    """Averages each architecture, then distils all clients' models into it (Lin et al., 2020).

    Sends: its model's update, and its scores on the public rows. Keeps: nothing.

    Clients score the public rows themselves. That gives the paper's ensemble, but weighed as
    `weighting` says, and the server needs no single client's model. It distils for fixed epochs
    with the clients' optimizer, where the paper runs Adam until validation stalls.
    """

    distill_epochs: base.Count = 1
    temperature: base.Positive = 1.0

    needs: tuple[base.Need, ...] = (base.PUBLIC_ROWS,)
    models_may_differ: bool = True
    combines = "reweighted"

    def check(self, layouts: Sequence[Layout]) -> None:
        """Any architectures will do."""

    def uploads(self, op: str, layout: Layout) -> Channels:
        if op == "distil":
            return {"model": base.Channel(prefixed(layout.key, layout.take(base.PARAMETERS)))}
        channels = {
            name: replace(channel, like=prefixed(layout.key, dict(channel.like or {})))
            for name, channel in super().uploads(op, layout).items()
        }
        return channels | {"scores": base.Channel(None)}

    def init(self, federation: Federation) -> Message:
        """The model holds each architecture's tensors, under that architecture's key."""
        model: Tensors = {}
        for layout in federation.layouts:
            model |= prefixed(layout.key, layout.take(base.EVERYTHING))
        return {"model": model}

    def publish(self, state: Message, member: Member) -> Message:
        return {"model": within(member.layout.key, state["model"])}

    message = publish

    def client(self, op: str, client: Client, message: Message) -> Message:
        key, rows = client.layout.key, client.public_rows
        if op == "distil":
            client.load(message["model"])
            phase = base.Phase(base.PARAMETERS, Distilling(self.temperature), self.distill_epochs)
            client.fit(replace(phase, rows=rows, extra=message["scores"]["public"]))
            return {"model": prefixed(key, client.take(base.PARAMETERS))}
        reply = {name: prefixed(key, t) for name, t in super().client(op, client, message).items()}
        return reply | {"scores": {"public": client.compute(task_scores, rows=rows)}}

    def apply(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        averaged = super().apply(state, inbox, federation)
        ensemble = {"scores": inbox.mean("scores")}
        taught = federation.at_server("distil", lambda own: self.publish(averaged, own) | ensemble)
        return averaged | {"model": averaged["model"] | taught.mean("model")}
