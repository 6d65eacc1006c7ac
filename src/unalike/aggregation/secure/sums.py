"""What a secure sum gives the coordinator, and its half of the sum of one round trip."""

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from unalike.aggregation.secure.graph import graph_for
from unalike.aggregation.secure.vector import Ring, TensorSpec, Vector
from unalike.core.channels import Channel, Channels
from unalike.core.messages import Message
from unalike.disclosure.declarations import SECURE_CHANNEL


@dataclass(frozen=True)
class Sums:
    """Each channel's mean or sum, the total weight, and the clients whose input is in them."""

    reduced: Message
    weight: float
    clients: list[str]


class TooFew(Exception):
    """Too many clients dropped out. No client's input was revealed."""


class OneTripSum:
    """A sum that needs every vector, of the clients that `channels` names with public `keys`."""

    def __init__(
        self,
        keys: Mapping[str, str],
        channels: Mapping[str, Channels],
        room: list[TensorSpec],
        min_clients: int,
    ) -> None:
        self.channels, self._keys, self._vector = channels, keys, Vector(room)
        self._label = secrets.token_hex(16)
        # Keys are random, so their order is one that nobody chose, and that lasts the run.
        self._ordered = sorted(keys[name] for name in channels)
        self._nodes = {key: node for node, key in enumerate(self._ordered)}
        self._graph = graph_for(len(channels)).with_at_least(min_clients - 1)
        # Only its form is used, so it takes no memory.
        like = torch.zeros((), dtype=torch.int64).expand(self._vector.length + 1)
        self.reply: Channels = {SECURE_CHANNEL: Channel({"vector": like}, "sum")}

    def group(self, name: str) -> dict[str, Any]:
        """What `SiteKey.masked` takes at this client."""
        own = self._keys[name]
        near = (self._ordered[node] for node in self._graph.neighbourhood(self._nodes[own]))
        neighbours, room = [key for key in near if key != own], self._vector.specs
        return {"sum": self._label, "key": own, "neighbours": neighbours, "entries": room}

    def add(self, replies: Iterable[Message]) -> Sums:
        """Raises TooFew unless they are everyone's."""
        total = np.zeros(self._vector.length + 1, np.int64)
        for reply in replies:
            total += reply[SECURE_CHANNEL]["vector"].numpy()
        if total[-1]:
            raise TooFew("the masks of a secure sum did not cancel, as a site's vector is lacking")
        return decode_sums(self._vector, total[:-1], self.channels, list(self.channels))


def decode_sums(
    vector: Vector, total: Ring, channels: Mapping[str, Channels], clients: list[str]
) -> Sums:
    """From a `total` whose masks are gone."""
    arrays, weight = vector.decode(total)
    reduced: Message = {channel: {} for own in channels.values() for channel in own}
    for spec, array in arrays.items():
        values, dtype = torch.from_numpy(array), getattr(torch, spec.dtype)
        values = values if dtype.is_floating_point else values.round()
        tensor = values.to(dtype, copy=True, memory_format=torch.contiguous_format)
        reduced[spec.channel][spec.name] = tensor
    return Sums(reduced, weight, clients)


def require_clients(left: int, needed: int, who: str = "clients") -> None:
    if left < needed:
        raise TooFew(f"too few {who} for a secure sum: {left} left, and {needed} needed")
