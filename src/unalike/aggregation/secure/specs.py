"""Which tensors a sum has room for: all that any client declares or announces.

A channel that declares no `like` is open. Each client announces the tensors that it has there.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from pydantic import TypeAdapter

from unalike.aggregation.secure.vector import TensorSpec
from unalike.core.channels import Channels
from unalike.core.messages import AnyMessage
from unalike.core.tensor_files import TORCH_DTYPES

MOST_ANNOUNCED_BYTES = 1 << 16
MOST_ANNOUNCED_NUMBERS = 1 << 24
"""Over all clients: each of them must mask whatever any one announces."""

_MOST_AXES = 16
_LIST = TypeAdapter(list[TensorSpec])


def dump(specs: Iterable[TensorSpec]) -> bytes:
    return _LIST.dump_json(list(specs))


def parse(text: bytes) -> list[TensorSpec]:
    """Raises ValueError unless `text` is a list of specs."""
    specs = _LIST.validate_json(text)
    if any(e.dtype not in TORCH_DTYPES.values() or len(e.shape) > _MOST_AXES for e in specs):
        raise ValueError("a tensor has an unknown type, or too many axes")
    if any(size < 0 for spec in specs for size in spec.shape):
        raise ValueError("a tensor has an axis of negative length")
    return specs


def announce(reply: AnyMessage, channels: Channels) -> bytes:
    """The forms of those tensors in `reply` that the declarations leave open."""
    return dump(
        TensorSpec.of(channel, name, tensor, channels[channel])
        for channel, tensors in reply.items()
        if channels[channel].like is None
        for name, tensor in tensors.items()
    )


def check_announced(text: bytes, channels: Channels) -> list[TensorSpec]:
    """Raises ValueError unless a client with these declarations may announce `text`."""
    specs = parse(text)
    open_ = {(name, c.reduce, c.sliced) for name, c in channels.items() if c.like is None}
    if any((spec.channel, spec.reduce, spec.sliced) not in open_ for spec in specs):
        raise ValueError("a tensor is announced on a channel that is not open")
    if len({spec.key for spec in specs}) < len(specs):
        raise ValueError("a tensor is announced twice")
    return specs


def gather_declared(everyone: Iterable[Channels]) -> list[TensorSpec]:
    room: dict[tuple[str, str], TensorSpec] = {}
    for channels in everyone:
        for channel, declared in channels.items():
            for name, tensor in (declared.like or {}).items():
                spec = TensorSpec.of(channel, name, tensor, declared)
                joined = room.get(spec.key, spec).joined(spec)
                if joined is None:
                    raise ValueError(
                        f"{name!r} on channel {channel!r} is declared in forms that cannot be added"
                    )
                room[spec.key] = joined
    return list(room.values())


def agree(
    declared: list[TensorSpec], announcements: Mapping[int, list[TensorSpec]]
) -> tuple[list[TensorSpec], list[int]]:
    """The specs of the sum, and the clients whose announcements have room in it.

    Where announcements clash or are too large together, the commoner forms win.
    """
    room = {spec.key: spec for spec in declared}
    spare = MOST_ANNOUNCED_NUMBERS
    votes = Counter(spec for specs in announcements.values() for spec in specs)
    refused = set()
    for spec in sorted(votes, key=lambda spec: (-votes[spec], spec)):
        before = room.get(spec.key)
        joined = (before or spec).joined(spec)
        if joined and joined.dtype == spec.dtype and _size(joined) - _size(before) <= spare:
            room[spec.key] = joined
            spare -= _size(joined) - _size(before)
        else:
            refused.add(spec)
    fitting = [client for client, own in announcements.items() if refused.isdisjoint(own)]
    return list(room.values()), fitting


def _size(spec: TensorSpec | None) -> int:
    # An empty tensor's other axes count too, or they could be of any length.
    return math.prod(max(size, 1) for size in spec.shape) if spec else 0
