"""One reply's way, at both ends, with its slots in a fixed order.

A client adds what it owes, clips and encodes; a secure sum then masks. The server decodes and clips
again; the engine then screens, reduces or unmasks, and adds noise.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from unalike.aggregation.compression import sparse
from unalike.aggregation.compression.packing import Packing
from unalike.config.uplink import UplinkSettings
from unalike.core.channels import Channel, Channels
from unalike.core.messages import Message
from unalike.core.vectors import scalar, squared_norm

UNCLIPPED = "@unclipped"
"""Under adaptive clipping: a half from each client whose update fitted, else minus a half."""


@dataclass(frozen=True)
class Uplink:
    """For one question and architecture. `clip` bounds a client's part in a private sum."""

    settings: UplinkSettings
    channels: Channels
    seed: int = 0
    tick: int = 0
    clip: float | None = None

    def at(self, tick: int) -> "Uplink":
        """For a reply to the question of another tick."""
        return self if tick == self.tick else replace(self, tick=tick)

    @cached_property
    def declared(self) -> Channels:
        """What the server reduces. A private mean is a sum, since its denominator is fixed."""
        if self.clip is None:
            return self.channels
        sums = {name: replace(channel, reduce="sum") for name, channel in self.channels.items()}
        return sums | ({UNCLIPPED: Channel({"vote": scalar(0)}, "sum")} if self._adapts else {})

    @cached_property
    def summed(self) -> Channels:
        """What a secure sum adds: replies as `send` leaves them."""
        return self._packing.travelling() if self._packing else self.declared

    def send(self, reply: Message, state: Message) -> tuple[Message, float | None]:
        """The reply as it travels, and compression's error. `state` books what was lost."""
        if self._packing:
            reply = self._packing.owed(reply, state)
        if self.clip is not None:
            reply, fitted = self._clipped(reply, self.clip)
            reply |= {UNCLIPPED: {"vote": scalar(fitted - 0.5)}} if self._adapts else {}
        if self._packing:
            return self._packing.pack(reply, state)
        return reply | {name: sparse.thinned(reply[name]) for name in self._sparse(reply)}, None

    def restore(self, message: Message) -> Message:
        """One reply, or a secure sum of them, in its declared shapes. Raises Garbled."""
        if self._packing:
            return self._packing.unpack(message)
        return message | {
            name: sparse.restored(message[name], self.channels[name].like or {})
            for name in self._sparse(message)
        }

    def bounded(self, reply: Message) -> Message:
        """The guarantee must not rest on every client's honesty, nor on a codec's."""
        if self.clip is None:
            return reply
        votes = {n: t.nan_to_num().clamp(-0.5, 0.5) for n, t in reply.get(UNCLIPPED, {}).items()}
        return self._clipped(reply, self.clip)[0] | ({UNCLIPPED: votes} if votes else {})

    def _sparse(self, reply: Message) -> list[str]:
        """Masks must cover every row, and a reply's length is outside privacy's accounting."""
        if self.settings.secure is True or self.settings.privacy:
            return []
        declared = self.channels.items()
        return [n for n, c in declared if c.sparse and c.like and not c.sliced and n in reply]

    @property
    def _adapts(self) -> bool:
        privacy = self.settings.privacy
        return privacy is not None and privacy.clip in (None, "adaptive")

    @cached_property
    def _packing(self) -> Packing | None:
        if (compress := self.settings.compress) is None:
            return None
        additive = bool(self.settings.secure) and compress.adds
        return Packing(compress, self.declared, (self.seed, self.tick), additive)

    def _clipped(self, reply: Message, limit: float) -> tuple[Message, bool]:
        # In float64: the factor for a huge update is too small for float32 to hold exactly.
        sent = [channel for channel in self.channels if channel in reply]
        doubles = {channel: {n: t.double() for n, t in reply[channel].items()} for channel in sent}
        norm = math.sqrt(sum(map(squared_norm, doubles.values())))
        if norm <= limit:
            return dict(reply), True
        if not math.isfinite(norm):
            return reply | {channel: {} for channel in sent}, False
        # A little short of the limit, which rounding to float32 must not pass.
        factor = limit / norm * (1 - 1e-6)
        return reply | {
            channel: {n: (t * factor).to(reply[channel][n].dtype) for n, t in own.items()}
            for channel, own in doubles.items()
        }, False
