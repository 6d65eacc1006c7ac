from functools import cached_property

import torch
from torch import Tensor, nn

from unalike.core.types import Channels, Client, Federation, Inbox, Layout, Member, Message
from unalike.core.vectors import flat, minimise_on_simplex, scalar, unflat
from unalike.methods import base
from unalike.methods.base import prototypes


@base.method("fedpac")
class FedPac(base.Averaging):
    """Features aligned to shared class means, under heads that are combined (Xu et al., 2023).

    Sends: the body's update; its head; and its features' class means, class shares and variance.
    Keeps: nothing, as the server holds each client's head.

    `mu` is the paper's lambda. The head trains at `train.lr`, where the paper fixes 0.1.
    """

    mu: base.NonNegative = 1.0

    needs: tuple[base.Need, ...] = (base.CLASSES, base.HIDDEN_LAYER)
    reads_outcomes = False

    @cached_property
    def shared(self) -> base.Part:
        """The head is not averaged, and not personal either: it travels apart."""
        return base.BODY

    def uploads(self, op: str, layout: Layout) -> Channels:
        like = {"means": prototypes.tabulate({}, layout)["prototypes"], "variance": scalar(0)}
        head, moments = base.Channel(layout.take(base.HEAD), "each"), base.Channel(like, "each")
        channels = {**super().uploads(op, layout), **prototypes.declare_channels(layout)}
        return channels | {"head": head, "moments": moments}

    def publish(self, state: Message, member: Member) -> Message:
        return {"model": state["model"] | state.get(f"head-{member.number}", {})}

    def message(self, state: Message, member: Member) -> Message:
        known = {"prototypes": state.get("prototypes", {})}
        return super().message(state, member) | self.publish(state, member) | known

    def phases_for(self, client: Client, message: Message) -> list[base.Phase]:
        table = prototypes.tabulate(message.get("prototypes", {}), client.layout)
        return [base.Phase(base.HEAD, epochs=1), base.Phase(base.BODY, self.loss, given=table)]

    def loss(self, net: nn.Module, batch: base.Batch) -> Tensor:
        found, output = base.split(net, batch.x)
        return batch.loss(output) + self.mu * prototypes.measure_gap(found, batch)

    def client(self, op: str, client: Client, message: Message) -> Message:
        # Under the body as received, so that all clients' moments are in one space.
        found = client.compute(base.features, message["model"])
        means = found.new_zeros(client.task.outputs, found.shape[1]).index_add(0, client.y, found)
        means = means / len(found)
        variance = (found.square().sum(1).mean() - means.square().sum()).double() / len(found)
        means[list(client.small_classes())] = 0
        reply = super().client(op, client, message)
        reply |= {"head": client.take(base.HEAD), "moments": {"means": means, "variance": variance}}
        return reply | prototypes.average(client.compute(base.features), client)

    def apply(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        changed = super().apply(state, inbox, federation)
        changed["prototypes"] = state.get("prototypes", {}) | inbox.mean("prototypes")
        heads, moments = inbox.each("head"), inbox.each("moments")
        members = [member for member in federation.members if member.name in heads]
        stacked = torch.stack([flat(heads[member.name]) for member in members]).double()
        means = torch.stack([moments[m.name]["means"].flatten() for m in members]).double()
        variances = torch.stack([moments[member.name]["variance"] for member in members]).diag()
        for member, own in zip(members, means):
            shares = minimise_on_simplex(variances + (own - means) @ (own - means).T)
            changed[f"head-{member.number}"] = unflat(shares @ stacked, heads[member.name])
        return changed
