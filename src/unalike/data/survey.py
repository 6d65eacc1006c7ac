"""The one way to ask clients outside a training: to agree on an encoding, inspect, or blend.

`Survey.ask` has the form of `Federation.ask`, by which a method asks during a training, without
its schedule and its state. `LocalSurvey` asks simulated clients, and `SiteSurvey` real sites.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence

from unalike.core.channels import Channels, Inbox, check_reply
from unalike.core.messages import Message, encode
from unalike.data.table.names import natural

Declare = Callable[[str, Message], Channels]
"""From an op and its message, all that a reply may hold."""


class Survey(ABC):
    """Among `clients`, in the order of their names. Bytes are counted as sites would send them."""

    def __init__(self, clients: Iterable[str], declare: Declare) -> None:
        self.clients, self._declare = sorted(clients, key=natural), declare
        self.bytes_up = self.bytes_down = 0

    def ask(
        self, op: str, message_for: Callable[[str], Message], to: Sequence[str] | None = None
    ) -> Inbox:
        """The replies of all clients, or of those in `to`, added in that order."""
        messages = {name: message_for(name) for name in (self.clients if to is None else to)}
        distinct = {id(message): message for message in messages.values()}
        sizes = {key: len(encode(message)) for key, message in distinct.items()}
        declared = {key: self._declare(op, message) for key, message in distinct.items()}
        self.bytes_down += sum(sizes[id(message)] for message in messages.values())
        return self._gather(op, messages, {n: declared[id(own)] for n, own in messages.items()})

    def broadcast(self, op: str, message: Message, to: Sequence[str] | None = None) -> Inbox:
        """`ask`, with one message for all."""
        return self.ask(op, lambda _: message, to)

    @abstractmethod
    def _gather(
        self, op: str, messages: Mapping[str, Message], channels: Mapping[str, Channels]
    ) -> Inbox: ...


class LocalSurvey(Survey):
    """Each client is a function from an op and a message to its reply."""

    def __init__(
        self, answers: Mapping[str, Callable[[str, Message], Message]], declare: Declare
    ) -> None:
        super().__init__(answers, declare)
        self._answers = answers

    def _gather(
        self, op: str, messages: Mapping[str, Message], channels: Mapping[str, Channels]
    ) -> Inbox:
        inbox = Inbox()
        for name, message in messages.items():
            reply = self._answers[name](op, message)
            check_reply(reply, channels[name])
            self.bytes_up += len(encode(reply))
            inbox.put(name, 1.0, reply, channels[name])
        return inbox
