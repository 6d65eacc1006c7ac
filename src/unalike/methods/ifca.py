from dataclasses import replace

import torch

from unalike.core.method import list_fine_tunings
from unalike.core.types import Channels, Client, Federation, Inbox, Layout, Message, Tensors
from unalike.core.vectors import perturb, prefixed, within
from unalike.methods.base import PARAMETERS, Averaging, Channel, Phase, TwoOrMore, method


@method("ifca")
class Ifca(Averaging):
    """Each client trains whichever of several shared models fits it best (Ghosh et al., 2020).

    Sends: that model's update, which shows its choice. Keeps: nothing.

    In place of the paper's random restarts, a model that nobody has chosen starts again as a
    jostled copy of the most chosen one. Under sampling it first waits until as many replies as
    there are clients have passed it over.
    """

    clusters: TwoOrMore = 2

    combines = "reweighted"

    def uploads(self, op: str, layout: Layout) -> Channels:
        channels = {
            name: replace(channel, like=self._copies(dict(channel.like or {})), selective=True)
            for name, channel in super().uploads(op, layout).items()
        }
        return channels | {"choice": Channel({"votes": torch.zeros(self.clusters)})}

    def init(self, federation: Federation) -> Message:
        model = self._copies(super().init(federation)["model"])
        for cluster in range(1, self.clusters):
            model |= prefixed(cluster, _jostle(within(0, model), federation))
        return {"model": model, "idle": {"replies": torch.zeros(self.clusters).double()}}

    def client(self, op: str, client: Client, message: Message) -> Message:
        chosen = self._choose(client, message)
        reply = super().client(op, client, {"model": within(chosen, message["model"])})
        reply = {channel: prefixed(chosen, tensors) for channel, tensors in reply.items()}
        return reply | {"choice": {"votes": torch.eye(self.clusters)[chosen]}}

    def apply(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        changed, votes = super().apply(state, inbox, federation), inbox.mean("choice")["votes"]
        # Not by the votes, whose median under a robust rule is 0 for any minority.
        update = inbox.mean("update")
        unchosen = torch.tensor([not within(cluster, update) for cluster in range(self.clusters)])
        idle = (state["idle"]["replies"] + len(inbox.clients)) * unchosen
        for cluster in (idle >= sum(m.rows > 0 for m in federation.members)).nonzero().flatten():
            source, idle[cluster] = int(votes.masked_fill(unchosen, -1).argmax()), 0
            restarted = _jostle(within(source, changed["model"]), federation)
            changed["model"] |= prefixed(int(cluster), restarted)
        return changed | {"idle": {"replies": idle}}

    def predictor(self, client: Client, message: Message) -> None:
        client.load(within(self._choose(client, message), message["model"]))

    def arrive(self, client: Client, welcome: Message) -> list[Phase]:
        client.load_warm_start(within(0, welcome.get("model", {})), self.shared)
        self.predictor(client, welcome)
        return list_fine_tunings(client)

    def _choose(self, client: Client, message: Message) -> int:
        if not len(client.y):
            return 0
        models = (within(cluster, message["model"]) for cluster in range(self.clusters))
        return int(torch.stack([client.compute(weights=model).mean() for model in models]).argmin())

    def _copies(self, tensors: Tensors) -> Tensors:
        return {f"{i}.{name}": t for i in range(self.clusters) for name, t in tensors.items()}


def _jostle(model: Tensors, federation: Federation) -> Tensors:
    trained = federation.layouts[0].names(PARAMETERS)
    return model | {name: perturb(model[name], federation.rng, 0.05) for name in trained}
