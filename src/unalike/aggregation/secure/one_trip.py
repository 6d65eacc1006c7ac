"""The server's half of a masked sum that takes one trip, and needs every client's vector."""

import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from unalike.aggregation.masking.vector import TensorSpec, Vector
from unalike.aggregation.secure.graph import graph_for
from unalike.aggregation.secure.server import Sums, TooFew, sums_of
from unalike.core.channels import Channel, Channels
from unalike.core.messages import Message
from unalike.disclosure.declarations import CHANNEL


class OneTripSum:
    """Over the clients that `channels` names. `keys` are their public ones."""

    def __init__(
        self,
        keys: Mapping[str, str],
        channels: Mapping[str, Channels],
        entries: list[TensorSpec],
        least: int,
    ) -> None:
        self.channels, self._keys, self._vector = channels, keys, Vector(entries)
        self._label = secrets.token_hex(16)
        # Keys are random, so their order is a seating that nobody chose, and that lasts the run.
        self._seated = sorted(keys[name] for name in channels)
        self._seats = {key: seat for seat, key in enumerate(self._seated)}
        self._graph = graph_for(len(channels)).with_at_least(least - 1)
        # Only its form is used, so it takes no memory.
        like = torch.zeros((), dtype=torch.int64).expand(self._vector.length + 1)
        self.reply: Channels = {CHANNEL: Channel({"vector": like}, "sum")}

    def group(self, name: str) -> dict[str, Any]:
        """What `SiteKey.masked` takes at this client."""
        own = self._keys[name]
        circle = (self._seated[seat] for seat in self._graph.circle(self._seats[own]))
        neighbours, entries = [key for key in circle if key != own], self._vector.entries
        return {"sum": self._label, "key": own, "neighbours": neighbours, "entries": entries}

    def add(self, replies: Iterable[Message]) -> Sums:
        """Raises TooFew unless they are everyone's."""
        total = np.zeros(self._vector.length + 1, np.int64)
        for reply in replies:
            total += reply[CHANNEL]["vector"].numpy()
        if total[-1]:
            raise TooFew("the masks of a secure sum did not cancel, as a site's vector is lacking")
        return sums_of(self._vector, total[:-1], self.channels, list(self.channels))
