import math
from collections.abc import Sequence

import torch
from torch import Tensor

from unalike.core.errors import InputError, quoted
from unalike.core.types import Channels, Client, Federation, Inbox, Layout, Member, Message
from unalike.core.vectors import scalar, scaled
from unalike.methods.base import Averaging, Channel, Positive, method
from unalike.methods.base.tailoring import weights_of


@method("afl")
class Afl(Averaging):
    """Minimises the loss of the worst client, or worst group of clients (Mohri et al., 2019).

    Sends: the model's update times its say, and its loss. Keeps: nothing.

    `groups` lists clients by group; any other client is a group of its own. With `limit`, it
    minimises the mean loss while no group's is above that. It keeps the last model, where the
    paper averages over rounds.
    """

    weight_lr: Positive = 0.05
    groups: dict[str, list[str]] | None = None
    limit: Positive | None = None

    combines = "reweighted"

    @property
    def mentions(self) -> Sequence[str]:
        return [name for names in (self.groups or {}).values() for name in names]

    def check(self, layouts: Sequence[Layout]) -> None:
        super().check(layouts)
        for name in self.mentions:
            if self.mentions.count(name) > 1:
                raise InputError(f"method.groups lists {quoted(name)} twice. Put it in one group.")

    def uploads(self, op: str, layout: Layout) -> Channels:
        return {**super().uploads(op, layout), "loss": Channel({"mean": scalar(0)}, "each")}

    def init(self, federation: Federation) -> Message:
        first = {name: names[0] for names in (self.groups or {}).values() for name in names}
        numbers = {member.name: member.number for member in federation.members}
        leaders = torch.tensor([numbers[first.get(name, name)] for name in numbers])
        group = leaders.unique(return_inverse=True)[1]
        rows = torch.tensor([member.rows for member in federation.members], dtype=torch.float64)
        usual = group.bincount(rows / rows.sum())
        fair = {"group": group, "usual": usual, "weights": usual, "losses": usual * math.nan}
        return super().init(federation) | {"fair": fair}

    def message(self, state: Message, member: Member) -> Message:
        return super().message(state, member) | {"say": {"factor": self._say(state, member)}}

    def client(self, op: str, client: Client, message: Message) -> Message:
        loss = client.compute(weights=message["model"]).mean().double()
        reply = super().client(op, client, message)
        update = scaled(reply["update"], float(message["say"]["factor"]))
        return reply | {"update": update, "loss": {"mean": loss}}

    def apply(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        fair, members = state["fair"], federation.members
        shares = weights_of(inbox, federation) / inbox.weight
        say = float(shares @ torch.stack([self._say(state, member) for member in members]))
        # A cohort with little say takes a short step, and one with much no more than a whole one.
        changed = self.step_along(state, scaled(inbox.mean("update"), 1 / max(say, 1)), inbox)
        replies = inbox.each("loss")
        own = torch.stack([replies.get(m.name, {"mean": scalar(0)})["mean"] for m in members])
        fresh = fair["group"].bincount(shares * own) / fair["group"].bincount(shares)
        # A group that was not sampled counts with its last loss.
        losses = fresh.where(fresh.isfinite(), fair["losses"])
        if self.limit is None:
            excess = (losses - losses.nanmean()).nan_to_num()
            weights = _onto_simplex(fair["weights"] + self.weight_lr * excess / len(excess))
        else:
            excess = (losses - self.limit).nan_to_num()
            weights = (fair["weights"] + self.weight_lr * excess).maximum(fair["usual"])
        return changed | {"fair": fair | {"weights": weights, "losses": losses}}

    def _say(self, state: Message, member: Member) -> Tensor:
        fair = state["fair"]
        group = fair["group"][member.number]
        return (fair["weights"][group] / fair["usual"][group]).nan_to_num(0, 0)


def _onto_simplex(point: Tensor) -> Tensor:
    ranked = point.sort(descending=True).values
    shift = ((ranked.cumsum(0) - 1) / torch.arange(1, len(point) + 1)).max()
    return (point - shift).clamp(min=0)
