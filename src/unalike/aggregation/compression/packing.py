"""Compressed replies, at both ends: which channels are packed, and what the client books."""

import math
from dataclasses import dataclass, replace

from unalike.aggregation.compression.codec import Codec
from unalike.config.uplink import UplinkCompression
from unalike.core.channels import Channel, Channels
from unalike.core.messages import Message, Tensors
from unalike.core.vectors import squared_norm

PACKED = "@packed"
RESIDUAL = "@residual."
"""Followed by a channel, it names the part of a client's state that holds what is still owed."""


def is_difference(channel: Channel) -> bool:
    return channel.kind != "value" and channel.like is not None


@dataclass(frozen=True)
class Packing:
    """For one question. An `additive` one leaves tensors that a secure sum can add."""

    settings: UplinkCompression
    channels: Channels
    key: tuple[int | str, ...]
    additive: bool = False

    def owed(self, reply: Message, state: Message) -> Message:
        """`reply` with what compression has left out of earlier ones."""
        found = dict(reply)
        for channel in self._among(reply):
            owed = state.get(RESIDUAL + channel, {})
            found[channel] = {
                name: own + owed[name] if name in owed and owed[name].shape == own.shape else own
                for name, own in reply[channel].items()
            }
        return found

    def pack(self, reply: Message, state: Message) -> tuple[Message, float]:
        """The reply as it travels, and its error over its length. `state` books the error.

        What a ledger lost is taken off the client's total, which then equals the server's.
        """
        packed, wrong, whole = dict(reply), 0.0, 0.0
        for channel in self._among(reply):
            tensors, codec = reply[channel], self._codec(channel)
            if self.additive:
                packed[channel] = codec.thinned(tensors)
            else:
                rest = {n: t for n, t in tensors.items() if not t.is_floating_point()}
                packed[channel] = rest | {PACKED: codec.pack(tensors)}
            arrives = self._unpacked(channel, packed[channel])
            floats = {n: t for n, t in tensors.items() if t.is_floating_point()}
            lost = {name: own - arrives[name] for name, own in floats.items()}
            wrong, whole = wrong + squared_norm(lost), whole + squared_norm(floats)
            if self.channels[channel].kind == "ledger":
                total = state[channel]
                state[channel] = total | {name: total[name] - own for name, own in lost.items()}
            elif self.settings.feedback:
                state[RESIDUAL + channel] = state.get(RESIDUAL + channel, {}) | lost
        return packed, math.sqrt(wrong / whole) if 0 < whole < math.inf else 0.0

    def unpack(self, reply: Message) -> Message:
        """Raises Garbled."""
        return reply | {name: self._unpacked(name, reply[name]) for name in self._among(reply)}

    def travelling(self) -> Channels:
        """The declarations, for replies as an additive packing leaves them."""
        return {
            name: replace(channel, like=self._codec(name).thinned(channel.like or {}))
            if is_difference(channel)
            else channel
            for name, channel in self.channels.items()
        }

    def _among(self, reply: Message) -> list[str]:
        declared = self.channels
        return [n for n in reply if reply[n] and n in declared and is_difference(declared[n])]

    def _codec(self, channel: str) -> Codec:
        declared = self.channels[channel]
        return Codec(self.settings, declared.like or {}, (*self.key, channel), declared.sliced)

    def _unpacked(self, channel: str, tensors: Tensors) -> Tensors:
        if self.additive:
            return self._codec(channel).restored(tensors)
        rest = {name: tensor for name, tensor in tensors.items() if name != PACKED}
        return rest | (self._codec(channel).unpack(tensors[PACKED]) if PACKED in tensors else {})
