"""Bytes from another machine, held to what was declared before anything is done with them."""

import math

from unalike.core.channels import Channels, UndeclaredUpload, check_reply
from unalike.core.errors import printable
from unalike.core.messages import Message, decode_checked, finite
from unalike.core.tensor_files import header_of
from unalike.deploy.https.payloads import Body

_FOR_NAMES, _UNDECLARED = 1 << 16, 1 << 26


class InvalidReply(Exception):
    """A reply that must change nothing. The text goes back to its site."""


def loaded(body: Body) -> Message:
    """By the safetensors package, which checks every offset. A file is mapped, and not read."""
    source = body.path or body.read()
    try:
        message = decode_checked(source, "torch")
    except ValueError as error:
        raise InvalidReply(f"The body is not safetensors: {printable(str(error))}.") from None
    if b'"__metadata__"' in header_of(source):
        raise InvalidReply("The body is not safetensors without metadata.")
    return message


def check(reply: Message, channels: Channels) -> None:
    try:
        check_reply(reply, channels)
    except UndeclaredUpload as error:
        raise InvalidReply(
            f"The reply is not as declared: {printable(str(error)[:300])}."
        ) from None
    for name, tensors in reply.items():
        shares = reply.get(channels[name].weights or "", {})
        if channels[name].weights and not all(float(shares.get(n, -1)) >= 0 for n in tensors):
            raise InvalidReply(f"The reply lacks a weight for an entry of {name}.")
    if not finite(reply):
        raise InvalidReply("The reply holds NaN or infinity.")


def check_whole(reply: Message, channels: Channels) -> None:
    """For questions whose every declared entry must be answered."""
    check(reply, channels)
    for name, channel in channels.items():
        if name not in reply or (channel.like and channel.like.keys() != reply[name].keys()):
            raise InvalidReply(f"The reply lacks some of {name}.")


def most_bytes(channels: Channels) -> int:
    """A packed reply may be a little longer than a plain one, where little is left out."""
    total = _FOR_NAMES
    for channel in channels.values():
        sizes = (
            1.1 * own.nbytes + 200 + 2 * len(name) for name, own in (channel.like or {}).items()
        )
        total += _UNDECLARED if channel.like is None else math.ceil(sum(sizes))
    return total
