"""What one site's reply to one of a training's questions may hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from unalike.aggregation.compression.bits import DecodeError
from unalike.core.channels import Channel, Channels
from unalike.core.federation import Member
from unalike.core.messages import Message
from unalike.core.vectors import scalar
from unalike.deploy.protocol import validation
from unalike.deploy.protocol.tasks import Done, parsed
from unalike.deploy.protocol.validation import InvalidReply
from unalike.engine.plan import Plan
from unalike.engine.requests import VALIDATE, WEIGHT, is_the_methods
from unalike.engine.transport import Question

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
        return 0 if self._held else validation.most_bytes(self.vector or self._channels)

    def vet(self, head: Mapping[str, Any], reply: Message) -> None:
        done, op = parsed(Done, head), self.question.op
        if done.wrote_state and not is_the_methods(op):
            raise InvalidReply("This question changes no state.")
        if done.withheld and (self.question.weight_of or not is_the_methods(op)):
            raise InvalidReply("Only an update that is not masked can be withheld.")
        if done.fault or self._held:
            return
        if is_the_methods(op) and self.plan.experiment.downlink.compress and not done.wrote_state:
            raise InvalidReply("Under a compressed downlink, every question changes the state.")
        if done.withheld or self.vector:
            validation.check_whole(reply, self.vector or {})
            return
        if WEIGHT in reply:
            self._check_weight({WEIGHT: reply.pop(WEIGHT)})
        try:
            reply = self.question.uplinks[self.member.layout].restore(reply)
        except DecodeError as error:
            raise InvalidReply(f"The reply cannot be unpacked: {error}.") from None
        if op == VALIDATE:
            validation.check_whole(reply, self._channels)
            rows, _, scored, _ = reply["validation"]["sums"].tolist()
            if not (0 <= rows <= self.validation_rows and 0 <= scored <= self.validation_rows):
                raise InvalidReply(
                    f"The sums are of more than the site's {self.validation_rows} rows."
                )
        else:
            validation.check(reply, self._channels)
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
            raise InvalidReply("A site has no say in its own weight in this run.")
        validation.check_whole(claim, _WEIGHT)
        most = 1 if by_score and plan.metric.higher_is_better else 1e9
        if not 0 < float(claim[WEIGHT]["score"]) <= most:
            raise InvalidReply(f"The weight is not above 0 and at most {most:g}.")

    def _check_complete(self, reply: Message) -> None:
        """What the server's half counts on, beyond the declarations."""
        for name, channel in self._channels.items():
            # Names may be left out, but a lone number, such as a count of steps, is always sent.
            lone = channel.like and len(channel.like) == 1 and channel.kind == "value"
            whole = channel.reduce == "each" and not channel.selective
            if (lone or whole) and channel.like and not reply.get(name):
                raise InvalidReply(f"The reply lacks {name}.")
            for key, tensor in reply.get(name, {}).items() if channel.like is None else ():
                form = tensor.dtype, tensor.shape
                first = self.forms.setdefault((self.question.op, name, key), form)
                if channel.reduce != "each" and form != first:
                    raise InvalidReply(
                        f"{name} has another shape or type than the other sites' has."
                    )
