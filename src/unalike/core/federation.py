"""All that server code can reach."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from unalike.core.channels import Inbox
from unalike.core.messages import Message
from unalike.core.parts import Layout


class Member(NamedTuple):
    """What the server knows of a client. `rows` are its training rows."""

    number: int
    name: str
    rows: int
    layout: Layout


class Federation(Protocol):
    """Behind it stand the schedule and the executor, so that a method meets neither."""

    @property
    def layouts(self) -> Sequence[Layout]:
        """The architectures in use."""

    @property
    def members(self) -> Sequence[Member]:
        """All clients, by their numbers."""

    @property
    def round(self) -> int:
        """The present round, from 1. It is 0 in `Method.init`."""

    @property
    def rng(self) -> np.random.Generator:
        """The server's own stream for this round."""

    @property
    def weight(self) -> float:
        """The total weight of all clients, whether or not they take part in this round."""

    @property
    def min_count(self) -> int:
        """The fewest people that a figure which the server works out should rest on."""

    @property
    def cohort(self) -> Sequence[Member]:
        """The clients sampled for this round."""

    @property
    def pools(self) -> Sequence[Member]:
        """For each architecture, a stand-in that holds all training rows. Simulation only."""

    def effort(self, member: Member) -> float:
        """The share of a whole model that `member` can train in time, as its history shows."""

    def ask(
        self,
        op: str,
        message_for: Callable[[Member], Message],
        to: Sequence[Member] | None = None,
        additive: bool = False,
    ) -> Inbox:
        """Run the client half of `op` at `to` (default: the cohort), any number of times a round.

        A client whose reply is not accepted keeps the state that it had.

        An `additive` question has one message for all, and its replies are exact sums over rows
        that depend on nothing but those rows and the messages. A simulation may then answer it for
        all clients in one pass.
        """

    def at_server(self, op: str, message_for: Callable[[Member], Message]) -> Inbox:
        """Run the client half of `op` at the server, on the public rows, once an architecture.

        The server keeps no client state: what it must remember belongs in its own.
        """
