"""Methods that fit a `Model` in one round, on rows that are in one place: the baselines' parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unalike.core.channels import Channel, Channels
from unalike.core.client import Client
from unalike.core.federation import Federation, Member
from unalike.core.messages import Message, Tensors
from unalike.core.method import COLUMNS, POOLED_ROWS, Maker, Method, Model, Need
from unalike.core.parts import Layout
from unalike.core.task import Task

# Each takes an input of its own, so only the largest clients are told apart.
_MOST_CLIENTS = 200


@dataclass(frozen=True)
class FitAlone(Method):
    """`fit` gives a model's tensors. In a pool it is given each row's client, or -1."""

    model: Callable[[Task], Model]
    fit: Callable[[Client, NDArray[Any] | None], Tensors]
    needs: tuple[Need, ...] = field(default=(COLUMNS,), kw_only=True)

    weighs = False

    def build(self, make: Maker) -> Model:
        return self.model(make.task)

    def uploads(self, op: str, layout: Layout) -> Channels:
        return {}

    def round(self, federation: Federation, state: Message) -> Message:
        federation.ask("train", lambda member: {})
        return state

    def client(self, op: str, client: Client, message: Message) -> Message:
        client.state["weights"] = self.fit(client, None)
        return {}

    def welcome(self, state: Message, members: Sequence[Member]) -> Message:
        return {}


@dataclass(frozen=True)
class FitPooled(FitAlone):
    """On all clients' rows, with the client as a column. `for_client` fills that column in."""

    for_client: Callable[[Tensors, int], Tensors]
    needs: tuple[Need, ...] = field(default=(COLUMNS, POOLED_ROWS), kw_only=True)

    def uploads(self, op: str, layout: Layout) -> Channels:
        return {"model": Channel(None, "each")}

    def round(self, federation: Federation, state: Message) -> Message:
        models = federation.ask("train", lambda pool: {}, federation.pools).each("model")
        return {"model": next(iter(models.values()))} if models else state

    def client(self, op: str, client: Client, message: Message) -> Message:
        owners = client.owners()
        assert owners is not None
        largest = np.argsort(-np.bincount(owners), kind="stable")[:_MOST_CLIENTS]
        return {"model": self.fit(client, np.where(np.isin(owners, largest), owners, -1))}

    def publish(self, state: Message, member: Member) -> Message:
        return {"model": self.for_client(state["model"], member.number)} if state else {}
