import torch

from unalike.core.parts import layers
from unalike.core.types import Channels, Client, Federation, Inbox, Layout, Member, Message, Tensors
from unalike.core.vectors import scalar
from unalike.methods.base import PARAMETERS, Averaging, Channel, TwoOrMore, method


@method("fedlama")
class FedLama(Averaging):
    """Layers on which clients differ little are averaged less often (Lee et al., 2023).

    Sends: the update of the layers that are due, and its squared length. Keeps: its progress in
    the other layers.

    Every `interval` rounds all layers are averaged, and those that may wait are chosen again.
    Only uploads shrink: the whole model still comes down, since a client may have missed a round.
    Only the paper's abstract could be opened, so the rule for who may wait may differ from its own.
    """

    interval: TwoOrMore = 2

    combines = "rescaled"
    lockstep = True

    def uploads(self, op: str, layout: Layout) -> Channels:
        lengths = dict.fromkeys(layout.names(PARAMETERS), scalar(0))
        return {**super().uploads(op, layout), "lengths": Channel(lengths)}

    def init(self, federation: Federation) -> Message:
        return super().init(federation) | {"clock": {"done": torch.tensor(0)}}

    def message(self, state: Message, member: Member) -> Message:
        waiting = state.get("waiting", {})
        return super().message(state, member) | {"clock": state["clock"], "waiting": waiting}

    def publish(self, state: Message, member: Member) -> Message:
        return {"model": state["model"], "clock": state["clock"]}

    def predictor(self, client: Client, message: Message) -> None:
        client.load(self._resumed(client, message))

    def client(self, op: str, client: Client, message: Message) -> Message:
        reply = super().client(op, client, message | {"model": self._resumed(client, message)})
        ahead = {name: client.weights[name] - message["model"][name] for name in reply["update"]}
        period, place = divmod(int(message["clock"]["done"]), self.interval)
        waiting = message.get("waiting", {}) if place + 1 < self.interval else {}
        client.state["ahead"] = {name: ahead.pop(name) for name in waiting}
        client.state["period"] = {"number": torch.tensor(period)}
        lengths = {name: step.double().square().sum() for name, step in ahead.items()}
        return reply | {"update": ahead, "lengths": lengths}

    def apply(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        update, done = inbox.mean("update"), state["clock"]["done"] + 1
        changed = self.step_along(state, update, inbox) | {"clock": {"done": done}}
        if done % self.interval == 0:
            changed["waiting"] = self._may_wait(update, inbox.mean("lengths"), state)
        return changed

    def _resumed(self, client: Client, message: Message) -> Tensors:
        """The shared model, and the client's own progress since all layers were last averaged."""
        model, period = message["model"], message["clock"]["done"] // self.interval
        if client.state.get("period", {}).get("number") != period:
            return model
        return model | {name: model[name] + d for name, d in client.state.get("ahead", {}).items()}

    def _may_wait(self, update: Tensors, lengths: Tensors, state: Message) -> Tensors:
        """The calmest layers, until their share of the spread passes the rest's of the size."""
        found = []
        for names in layers(update).values():
            spread = sum(float(lengths[name] - update[name].square().sum()) for name in names)
            spread = max(spread, 0) / (self.interval if names[0] in state.get("waiting", {}) else 1)
            size = sum(update[name].numel() for name in names)
            found.append((spread / size, size, names))
        all_spread, all_size = sum(d * size for d, size, _ in found), sum(s for _, s, _ in found)
        waiting: Tensors = {}
        spread, left = 0.0, all_size
        for discrepancy, size, names in sorted(found):
            spread += discrepancy * size
            if spread * all_size < all_spread * left:
                waiting |= dict.fromkeys(names, torch.tensor(True))
            left -= size
        return waiting
