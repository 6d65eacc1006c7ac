"""Compressed messages to clients.

A client and the server each hold a mirror of what that client last received, and only the
difference from it travels. What one message loses is therefore part of the next. Both mirrors
advance with the client's state, and so roll back with it.
"""

from dataclasses import dataclass

from torch import Tensor

from unalike.aggregation.compression.codec import PACKED, Codec
from unalike.config.uplink import Compression
from unalike.core.messages import Message, Tensors
from unalike.core.parts import Layout

MIRROR = "@mirror."
"""Followed by a channel, it names the mirror of that channel, at both ends."""


@dataclass(frozen=True)
class Downlink:
    settings: Compression
    layout: Layout
    key: tuple[int | str, ...]

    def pack(self, message: Message, mirror: Message) -> Message:
        """`mirror` moves on as the client's will. A tensor that is new to it goes whole."""
        packed = dict(message)
        for channel, tensors in message.items():
            known = mirror.get(MIRROR + channel, {})
            moved = {
                name: tensor - known[name]
                for name, tensor in tensors.items()
                if name in known and known[name].shape == tensor.shape
            }
            if moved:
                rest = {name: tensor for name, tensor in tensors.items() if name not in moved}
                packed[channel] = rest | {PACKED: self._codec(channel, known).pack(moved)}
        self.unpack(packed, mirror)
        return packed

    def unpack(self, packed: Message, mirror: Message) -> Message:
        message: Message = {}
        for channel, tensors in packed.items():
            known = mirror.get(MIRROR + channel, {})
            message[channel] = own = {n: t for n, t in tensors.items() if n != PACKED}
            if PACKED in tensors:
                moved = self._codec(channel, known).unpack(tensors[PACKED])
                own |= {name: known[name] + step for name, step in moved.items()}
            if mirrored := {n: t for n, t in own.items() if self._tolerates_error(n, t)}:
                mirror[MIRROR + channel] = known | mirrored
        return message

    def _tolerates_error(self, name: str, tensor: Tensor) -> bool:
        """Not a setting, nor a statistic such as a variance, which must stay above zero."""
        is_buffer = any(f".{name}".endswith(f".{buffer}") for buffer in self.layout.buffers)
        return tensor.is_floating_point() and tensor.dim() > 0 and not is_buffer

    def _codec(self, channel: str, known: Tensors) -> Codec:
        return Codec(self.settings, known, (*self.key, "down", channel))
