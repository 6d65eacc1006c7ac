"""Between a reply's tensors and the arrays that a masked sum adds."""

from collections.abc import Mapping

import torch

from unalike.core.channels import Channels
from unalike.core.messages import Message
from unalike.masking.fixed_point import Floats
from unalike.masking.vector import Entry, Term
from unalike.uplink.secure.entries import DTYPES, entry_of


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


def message_of(reduced: Mapping[Entry, Floats]) -> Message:
    message: Message = {}
    for entry, array in reduced.items():
        values, dtype = torch.from_numpy(array), DTYPES[entry.dtype]
        values = values if dtype.is_floating_point else values.round()
        tensor = values.to(dtype, copy=True, memory_format=torch.contiguous_format)
        message.setdefault(entry.channel, {})[entry.name] = tensor
    return message
