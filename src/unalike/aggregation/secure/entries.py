"""Between a reply's tensors and the arrays that a masked sum adds.

Which tensors a sum has room for: all that any client declares or announces.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from pydantic import TypeAdapter
from torch import Tensor

from unalike.aggregation.masking.fixed_point import Floats
from unalike.aggregation.masking.vector import TensorSpec, Term
from unalike.core.channels import Channel, Channels
from unalike.core.messages import Message

MOST_ANNOUNCED_BYTES = 1 << 16
MOST_ANNOUNCED_NUMBERS = 1 << 24
"""Over all clients: each of them must mask whatever any one announces."""

_MOST_AXES = 16
_FLOATS = ("float64", "float32", "float16", "bfloat16")
_INTEGERS = ("int64", "int32", "int16", "int8", "uint8", "bool")
DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in _FLOATS + _INTEGERS}


_LIST = TypeAdapter(list[TensorSpec])


def written(entries: Iterable[TensorSpec]) -> bytes:
    return _LIST.dump_json(list(entries))


def read(text: bytes) -> list[TensorSpec]:
    """Raises ValueError unless `text` is a list of entries."""
    entries = _LIST.validate_json(text)
    if any(entry.dtype not in DTYPES or len(entry.shape) > _MOST_AXES for entry in entries):
        raise ValueError("a tensor has an unknown type, or too many axes")
    if any(size < 0 for entry in entries for size in entry.shape):
        raise ValueError("a tensor has an axis of negative length")
    return entries


def entry_of(channel: str, name: str, tensor: Tensor, declared: Channel) -> TensorSpec:
    if declared.reduce == "each":
        raise ValueError(f"channel {channel!r} keeps each reply apart, so it has no secure sum")
    dtype = str(tensor.dtype).removeprefix("torch.")
    return TensorSpec(channel, name, dtype, tuple(tensor.shape), declared.reduce, declared.sliced)


def announcement(reply: Message, channels: Channels) -> bytes:
    """The forms of those tensors in `reply` that the declarations leave open."""
    return written(
        entry_of(channel, name, tensor, channels[channel])
        for channel, tensors in reply.items()
        if channels[channel].like is None
        for name, tensor in tensors.items()
    )


def announced(text: bytes, channels: Channels) -> list[TensorSpec]:
    """Raises ValueError unless a client with these declarations may announce `text`."""
    entries = read(text)
    open_ = {(name, c.reduce, c.sliced) for name, c in channels.items() if c.like is None}
    if any((entry.channel, entry.reduce, entry.sliced) not in open_ for entry in entries):
        raise ValueError("a tensor is announced on a channel that is not open")
    if len({entry.key for entry in entries}) < len(entries):
        raise ValueError("a tensor is announced twice")
    return entries


def declared_by(everyone: Iterable[Channels]) -> list[TensorSpec]:
    room: dict[tuple[str, str], TensorSpec] = {}
    for channels in everyone:
        for channel, declared in channels.items():
            for name, tensor in (declared.like or {}).items():
                entry = entry_of(channel, name, tensor, declared)
                joined = room.get(entry.key, entry).joined(entry)
                if joined is None:
                    raise ValueError(
                        f"{name!r} on channel {channel!r} is declared in forms that cannot be added"
                    )
                room[entry.key] = joined
    return list(room.values())


def agreed(
    declared: list[TensorSpec], announcements: Mapping[int, list[TensorSpec]]
) -> tuple[list[TensorSpec], list[int]]:
    """The entries of the sum, and the seats whose announcements have room in it.

    Where announcements clash or are too large together, the commoner forms win.
    """
    room = {entry.key: entry for entry in declared}
    spare = MOST_ANNOUNCED_NUMBERS
    votes = Counter(entry for entries in announcements.values() for entry in entries)
    refused = set()
    for entry in sorted(votes, key=lambda entry: (-votes[entry], entry)):
        before = room.get(entry.key)
        joined = (before or entry).joined(entry)
        if joined and joined.dtype == entry.dtype and _bulk(joined) - _bulk(before) <= spare:
            room[entry.key] = joined
            spare -= _bulk(joined) - _bulk(before)
        else:
            refused.add(entry)
    seats = [seat for seat, entries in announcements.items() if refused.isdisjoint(entries)]
    return list(room.values()), seats


def _bulk(entry: TensorSpec | None) -> int:
    # An empty tensor's other axes count too, or they could be of any length.
    return math.prod(max(size, 1) for size in entry.shape) if entry else 0


def terms_of(reply: Message, weight: float, channels: Channels) -> list[Term]:
    """They hold copies: two vectors under one mask would give away their difference."""
    terms = []
    for channel, tensors in reply.items():
        declared = channels[channel]
        for name, tensor in tensors.items():
            factor = weight if declared.reduce == "mean" else 1.0
            if declared.weights is not None:
                factor *= float(reply[declared.weights][name])
            known = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
            array = tensor.detach().to("cpu", known, copy=True).numpy()
            terms.append(Term(entry_of(channel, name, tensor, declared), array, factor))
    return terms


def message_of(reduced: Mapping[TensorSpec, Floats]) -> Message:
    message: Message = {}
    for entry, array in reduced.items():
        values, dtype = torch.from_numpy(array), DTYPES[entry.dtype]
        values = values if dtype.is_floating_point else values.round()
        tensor = values.to(dtype, copy=True, memory_format=torch.contiguous_format)
        message.setdefault(entry.channel, {})[entry.name] = tensor
    return message
