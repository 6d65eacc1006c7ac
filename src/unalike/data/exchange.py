"""Both halves of the agreement in one process, with every byte counted as sites would send it."""

from collections.abc import Mapping

from unalike.core.channels import Inbox, check_reply
from unalike.core.messages import Message, encode
from unalike.data.names import natural
from unalike.data.questions import channels
from unalike.data.respondent import Respondent


class Exchange:
    """Carries the server's questions to simulated clients."""

    def __init__(self, clients: Mapping[str, Respondent]) -> None:
        self._clients = {name: clients[name] for name in sorted(clients, key=natural)}
        self.bytes_up = 0
        self.bytes_down = 0

    def ask(self, op: str, message: Message) -> Inbox:
        declared, inbox = channels(op, message), Inbox()
        self.bytes_down += len(encode(message)) * len(self._clients)
        for name, client in self._clients.items():
            reply = client.answer(op, message)
            check_reply(reply, declared)
            self.bytes_up += len(encode(reply))
            inbox.put(name, 1.0, reply, declared)
        return inbox
