"""The recipe for a server that keeps a model for each client, and sees each update apart."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from unalike.core.messages import digest
from unalike.core.parts import BUFFERS, Part
from unalike.core.phase import Phase
from unalike.core.types import Client, Federation, Inbox, Member, Message, Tensors
from unalike.core.vectors import flat, unflat
from unalike.methods.base.averaging import Averaging, Combines

_FEWEST_TO_HIDE = 3


class Replies(NamedTuple):
    """The `updates` of those who answered, as vectors, and every client's model once `trained`."""

    updates: dict[Member, Tensor]
    trained: Tensor
    inbox: Inbox

    def overlay(self, earlier: Tensor) -> Tensor:
        """Each client's latest update, from a matrix of the `earlier` ones."""
        latest = earlier.clone()
        for member, update in self.updates.items():
            latest[member.number] = update
        return latest


@dataclass(frozen=True, kw_only=True)
class Tailoring(Averaging):
    """`state["each"]` holds tensors with a row for each client, by its number.

    A client predicts with its row of "models". Buffers are personal, as the models differ.
    """

    personal: Part = BUFFERS

    combines: ClassVar[Combines] = "tailored"
    apart: ClassVar[bool] = True

    def start(self, state: Message, member: Member) -> Tensor:
        """The parameters that `member` trains from, as one vector."""
        return state["each"]["models"][member.number]

    @abstractmethod
    def tailor(self, state: Message, replies: Replies, federation: Federation) -> Tensors:
        """The entries of `state["each"]` that these replies change."""

    def init(self, federation: Federation) -> Message:
        model = flat(federation.layouts[0].take(self.shared))
        return {"each": {"models": model.repeat(len(federation.members), 1)}}

    def message(self, state: Message, member: Member) -> Message:
        return {"model": unflat(self.start(state, member), member.layout.take(self.shared))}

    def apply(self, state: Message, inbox: Inbox, federation: Federation) -> Message:
        replies = inbox.each("update")
        updates = {m: flat(replies[m.name]) for m in federation.members if m.name in replies}
        trained = state["each"]["models"].clone()
        for member, update in updates.items():
            trained[member.number] = self.start(state, member) + update
        changed = self.tailor(state, Replies(updates, trained, inbox), federation)
        return {"each": state["each"] | changed}

    def publish(self, state: Message, member: Member) -> Message:
        model = state["each"]["models"][member.number]
        return {"model": unflat(model, member.layout.take(self.shared))}

    def welcome(self, state: Message, members: Sequence[Member]) -> Message:
        """The mean of the members' models, and each model that a group of them has in common."""
        like = members[0].layout.take(self.shared)
        initial = flat(like)
        # A model that never moved is known to all, and would hide no other in the mean.
        models = [state["each"]["models"][member.number] for member in members]
        models = [model for model in models if not torch.equal(model, initial)]
        groups: dict[str, list[Tensor]] = {}
        for model in models:
            groups.setdefault(digest({"model": model}), []).append(model)
        common = [own[0] for own in groups.values() if len(own) >= _FEWEST_TO_HIDE]
        # With the groups' models known, the mean must still hide those who are in none.
        apart = sum(len(own) for own in groups.values() if len(own) < _FEWEST_TO_HIDE)
        mean = [] if apart < _FEWEST_TO_HIDE else [torch.stack(models).mean(0)]
        names = ("model", *(f"model-{i}" for i in range(len(common))))
        return {name: unflat(own, like) for name, own in zip(names, [*mean, *common])}

    def arrive(self, client: Client, welcome: Message) -> Sequence[Phase]:
        """It starts from whichever of those fits its rows best."""
        ways = super().arrive(client, welcome)
        best = min(welcome.values(), key=lambda own: float(client.compute(weights=own).mean()))
        client.load(best)
        return ways


def group_means(models: Tensor, groups: Tensor, weights: Tensor) -> Tensor:
    """Each row replaced by the weighted mean of its group's. A weightless group stays as it is."""
    means = models.clone()
    for group in groups[weights > 0].unique():
        inside = groups == group
        means[inside] = (weights[inside] / weights[inside].sum()).to(models) @ models[inside]
    return means


def weights_of(inbox: Inbox, federation: Federation) -> Tensor:
    """Each client's weight in this round, by its number: 0 unless it answered."""
    weights = [inbox.weights.get(member.name, 0.0) for member in federation.members]
    return torch.tensor(weights, dtype=torch.float64)
