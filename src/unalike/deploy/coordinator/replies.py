"""Bytes from a site, held to what was declared before anything is done with them.

Each check raises Refused, whose text goes back to the site.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unalike.aggregation.compression import DecodeError
from unalike.core.channels import Channel, Channels, UndeclaredUpload, check_reply
from unalike.core.errors import printable
from unalike.core.messages import Message, decode_checked, finite
from unalike.core.method import Member
from unalike.core.tensor_files import header_of
from unalike.core.vectors import scalar
from unalike.deploy.https.mailbox import Refused
from unalike.deploy.https.payloads import Body
from unalike.deploy.protocol.tasks import Done, parse_head
from unalike.engine.plan import Plan
from unalike.engine.requests import VALIDATE, WEIGHT, is_the_methods
from unalike.engine.transport import Question

_FOR_NAMES, _UNDECLARED = 1 << 16, 1 << 26
_WEIGHT = {WEIGHT: Channel({"score": scalar(0)})}


@dataclass(frozen=True)
class ExpectedReply:
    """`validation_rows` are as the site claims. `forms` has the first of each undeclared tensor.

    `vector` is the form of a reply that comes masked.
    """

    plan: Plan
    question: Question
    member: Member
    validation_rows: int
    forms: dict[Any, Any]
    vector: Channels | None = None

    @property
    def most_bytes(self) -> int:
        return 0 if self._held else bound_size(self.vector or self._channels)

    def vet(self, head: Mapping[str, Any], reply: Message) -> None:
        done, op = parse_head(Done, head), self.question.op
        if done.wrote_state and not is_the_methods(op):
            raise Refused("This question changes no state.")
        if done.withheld and (self.question.weight_of or not is_the_methods(op)):
            raise Refused("Only an update that is not masked can be withheld.")
        if done.fault or self._held:
            return
        if is_the_methods(op) and self.plan.experiment.downlink.compress and not done.wrote_state:
            raise Refused("Under a compressed downlink, every question changes the state.")
        if done.withheld or self.vector:
            check_whole(reply, self.vector or {})
            return
        if WEIGHT in reply:
            self._check_weight({WEIGHT: reply.pop(WEIGHT)})
        try:
            reply = self.question.uplinks[self.member.layout].restore(reply)
        except DecodeError as error:
            raise Refused(f"The reply cannot be unpacked: {error}.") from None
        if op == VALIDATE:
            check_whole(reply, self._channels)
            rows, _, scored, _ = reply["validation"]["sums"].tolist()
            if not (0 <= rows <= self.validation_rows and 0 <= scored <= self.validation_rows):
                raise Refused(f"The sums are of more than the site's {self.validation_rows} rows.")
        else:
            check_declared(reply, self._channels)
            self._check_complete(reply)

    @property
    def _channels(self) -> Mapping[str, Channel]:
        return self.question.uplinks[self.member.layout].declared

    @property
    def _held(self) -> bool:
        """Whether the reply stays at the site, to travel masked."""
        return self.question.weight_of is not None and self.vector is None

    def _check_weight(self, claim: Message) -> None:
        by_score, plan = self.plan.weighting == "validation", self.plan
        if not (by_score or (plan.weighting, plan.experiment.uplink.level) == ("size", "record")):
            raise Refused("A site has no say in its own weight in this run.")
        check_whole(claim, _WEIGHT)
        most = 1 if by_score and plan.metric.higher_is_better else 1e9
        if not 0 < float(claim[WEIGHT]["score"]) <= most:
            raise Refused(f"The weight is not above 0 and at most {most:g}.")

    def _check_complete(self, reply: Message) -> None:
        """What the server's half counts on, beyond the declarations."""
        for name, channel in self._channels.items():
            # Names may be left out, but a lone number, such as a count of steps, is always sent.
            lone = channel.like and len(channel.like) == 1 and channel.kind == "value"
            whole = channel.reduce == "each" and not channel.selective
            if (lone or whole) and channel.like and not reply.get(name):
                raise Refused(f"The reply lacks {name}.")
            for key, tensor in reply.get(name, {}).items() if channel.like is None else ():
                form = tensor.dtype, tensor.shape
                first = self.forms.setdefault((self.question.op, name, key), form)
                if channel.reduce != "each" and form != first:
                    raise Refused(f"{name} has another shape or type than the other sites' has.")


def load_body(body: Body) -> Message:
    """By the safetensors package, which checks every offset. A file is mapped, and not read."""
    source = body.path or body.read()
    try:
        message = decode_checked(source, "torch")
    except ValueError as error:
        raise Refused(f"The body is not safetensors: {printable(str(error))}.") from None
    if b'"__metadata__"' in header_of(source):
        raise Refused("The body is not safetensors without metadata.")
    return message


def check_declared(reply: Message, channels: Channels) -> None:
    try:
        check_reply(reply, channels)
    except UndeclaredUpload as error:
        raise Refused(f"The reply is not as declared: {printable(str(error)[:300])}.") from None
    for name, tensors in reply.items():
        shares = reply.get(channels[name].weights or "", {})
        if channels[name].weights and not all(float(shares.get(n, -1)) >= 0 for n in tensors):
            raise Refused(f"The reply lacks a weight for an entry of {name}.")
    if not finite(reply):
        raise Refused("The reply holds NaN or infinity.")


def check_whole(reply: Message, channels: Channels) -> None:
    """For questions whose every declared entry must be answered."""
    check_declared(reply, channels)
    for name, channel in channels.items():
        if name not in reply or (channel.like and channel.like.keys() != reply[name].keys()):
            raise Refused(f"The reply lacks some of {name}.")


def bound_size(channels: Channels) -> int:
    """A packed reply may be a little longer than a plain one, where little is left out."""
    total = _FOR_NAMES
    for channel in channels.values():
        sizes = (
            1.1 * own.nbytes + 200 + 2 * len(name) for name, own in (channel.like or {}).items()
        )
        total += _UNDECLARED if channel.like is None else math.ceil(sum(sizes))
    return total
