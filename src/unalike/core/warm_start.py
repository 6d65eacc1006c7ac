"""What a finished run leaves for newcomers, and how one takes it in."""

from collections.abc import Iterable

from unalike.core.client import Client
from unalike.core.errors import InputError, listed, quoted
from unalike.core.messages import Message
from unalike.core.parts import BUFFERS, EVERYTHING, HEAD, NOTHING, PARAMETERS, Part
from unalike.core.phase import Phase


def in_common(messages: Iterable[Message]) -> Message:
    """The tensors that are the same in all of them."""
    rest = iter(messages)
    found = {channel: dict(tensors) for channel, tensors in next(rest, {}).items()}
    for message in rest:
        for channel, tensors in found.items():
            other = message.get(channel, {})
            for name, own in list(tensors.items()):
                if name not in other or not (other[name] is own or other[name].equal(own)):
                    del tensors[name]
    return {channel: tensors for channel, tensors in found.items() if tensors}


def take_in(client: Client, welcome: Message, part: Part) -> None:
    """Load `part` from the channel "model". Raises InputError unless all of it is there."""
    given, own = welcome.get("model", {}), client.layout.take(part)
    if unfit := [n for n, t in own.items() if n not in given or given[n].shape != t.shape]:
        raise InputError(
            f"the run left nothing that fits {listed(unfit, 3)} of the model "
            f"{quoted(client.layout.model)}. Use a model that its clients had."
        )
    client.load({name: given[name] for name in own})


def fine_tunings(client: Client, personal: Part = NOTHING) -> list[Phase]:
    """The usual ways to adapt: what is personal, or else the head; and everything."""

    def is_proper(part: Part) -> bool:
        return 0 < len(client.layout.names(part & PARAMETERS)) < len(client.layout.parameters)

    lesser = next(filter(is_proper, (personal, HEAD | (personal & BUFFERS))), None)
    return [Phase(part) for part in (lesser, EVERYTHING) if part is not None]
