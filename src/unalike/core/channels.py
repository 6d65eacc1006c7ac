"""What a client may upload, and how the replies to one question are reduced."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from unalike.core.messages import Message, Tensors


class UndeclaredUpload(Exception):
    """Client code tried to send something that its method did not declare."""


@dataclass(frozen=True)
class Channel:
    """One upload.

    `like` has a tensor of the right shape and type for each name that may travel; a reply may
    leave names out. None admits any tensors, for replies whose size only the client knows.
    `reduce` is a weighted mean, a plain sum, or each reply apart. `kind` is an update (a
    difference), a value, or a ledger (an increment to a total that both sides track).
    """

    like: Mapping[str, Tensor] | None
    reduce: Literal["mean", "sum", "each"] = "mean"
    kind: Literal["update", "value", "ledger"] = "value"


Channels = Mapping[str, Channel]


def check_reply(reply: Message, channels: Channels) -> None:
    """Raise unless everything in `reply` was declared."""
    for channel, tensors in reply.items():
        if channel not in channels:
            raise UndeclaredUpload(f"channel {channel!r} is not among {sorted(channels)}")
        like = channels[channel].like
        if like is None:
            continue
        for name, tensor in tensors.items():
            declared = like.get(name)
            if declared is None:
                raise UndeclaredUpload(f"{name!r} is not declared on channel {channel!r}")
            if tensor.shape != declared.shape or tensor.dtype != declared.dtype:
                raise UndeclaredUpload(
                    f"{name!r} on channel {channel!r} is {tensor.dtype} {tuple(tensor.shape)}, "
                    f"and was declared {declared.dtype} {tuple(declared.shape)}"
                )


@dataclass
class _Total:
    dtype: torch.dtype
    value: Tensor
    weight: float = 0.0


@dataclass
class Inbox:
    """The accepted replies to one question.

    Means and sums are added up as replies are put in, so memory does not grow with their number.
    """

    clients: list[str] = field(default_factory=list)
    weight: float = 0.0
    _totals: dict[str, dict[str, _Total]] = field(default_factory=dict)
    _apart: dict[str, dict[str, Tensors]] = field(default_factory=dict)

    def put(self, client: str, weight: float, reply: Message, channels: Channels) -> None:
        self.clients.append(client)
        self.weight += weight
        for channel, tensors in reply.items():
            reduce = channels[channel].reduce
            if reduce == "each":
                self._apart.setdefault(channel, {})[client] = tensors
                continue
            factor = weight if reduce == "mean" else 1.0
            totals = self._totals.setdefault(channel, {})
            for name, tensor in tensors.items():
                if name not in totals:
                    zero = torch.zeros(tensor.shape, dtype=torch.float64)
                    totals[name] = _Total(tensor.dtype, zero)
                total = totals[name]
                total.value.add_(tensor, alpha=factor)
                total.weight += factor

    def mean(self, channel: str) -> Tensors:
        """The weighted mean of each name, over the clients that sent it."""
        totals = self._totals.get(channel, {})
        return {n: _as(t.value / t.weight, t.dtype) for n, t in totals.items() if t.weight > 0}

    def sum(self, channel: str) -> Tensors:
        return {n: _as(t.value, t.dtype) for n, t in self._totals.get(channel, {}).items()}

    def each(self, channel: str) -> dict[str, Tensors]:
        """The replies by client."""
        return self._apart.get(channel, {})


def _as(value: Tensor, dtype: torch.dtype) -> Tensor:
    return (value if dtype.is_floating_point else value.round()).to(dtype)
