"""The channels of a reply that carry what a client has learned."""

from unalike.core.channels import Channels
from unalike.core.messages import Message
from unalike.core.vectors import scaled


def substance(channels: Channels) -> list[str]:
    """The differences; or where there are none, the values that are not only weights."""
    weights = {channel.weights for channel in channels.values()}
    differences = [name for name, channel in channels.items() if channel.kind != "value"]
    return differences or [name for name in channels if name not in weights and name != "buffers"]


def updates_times(reply: Message, channels: Channels, factor: float) -> Message:
    """A ledger stays as it is, since both sides have booked it."""
    if factor == 1:
        return reply
    updates = [name for name in reply if name in channels and channels[name].kind == "update"]
    return reply | {name: scaled(reply[name], factor) for name in updates}
