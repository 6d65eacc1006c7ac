"""Both halves of a survey in one process, with every byte counted as sites would send it."""

from collections.abc import Callable, Mapping
from typing import Protocol

from unalike.core.channels import Channels, Inbox, check_reply
from unalike.core.messages import Message, encode
from unalike.data.agreement.questions import channels
from unalike.data.table.names import natural


class Answering(Protocol):
    def answer(self, op: str, message: Message) -> Message: ...


class LocalSurvey:
    """Carries the server's questions to simulated clients. `declare` says what a reply may hold."""

    def __init__(
        self,
        clients: Mapping[str, Answering],
        declare: Callable[[str, Message], Channels] = channels,
    ) -> None:
        self._declare = declare
        self._clients = {name: clients[name] for name in sorted(clients, key=natural)}
        self.bytes_up = 0
        self.bytes_down = 0

    def ask(self, op: str, message: Message, each: Mapping[str, Message] | None = None) -> Inbox:
        """With `each`, only the clients in that, each with its own message over `message`."""
        inbox, asked = Inbox(), message
        declared, size = (self._declare(op, asked), len(encode(asked))) if each is None else ({}, 0)
        for name, client in self._clients.items():
            if each is not None:
                if name not in each:
                    continue
                asked = message | each[name]
                declared, size = self._declare(op, asked), len(encode(asked))
            reply = client.answer(op, asked)
            check_reply(reply, declared)
            self.bytes_down += size
            self.bytes_up += len(encode(reply))
            inbox.put(name, 1.0, reply, declared)
        return inbox
