"""The coordinator's ways to a masked sum of one training's replies.

Where it waits for every site, the question itself says with whom to mask, and so the sum costs no
further exchange. Otherwise sites hold their replies until it is known who has one.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from unalike.aggregation.secure import specs
from unalike.aggregation.secure.server import Converse, OneTripSum, Sums, TooFew, require_clients
from unalike.aggregation.secure.stages import most_reply_bytes
from unalike.core.channels import Channels
from unalike.core.errors import printable
from unalike.core.federation import Member
from unalike.core.messages import Message, decode
from unalike.deploy.coordinator.dispatcher import TaskDispatcher
from unalike.deploy.coordinator.enrolment import Enrolment
from unalike.deploy.protocol import validation
from unalike.deploy.protocol.tasks import Done, parsed
from unalike.deploy.site.held_replies import name_of
from unalike.disclosure.declarations import VECTOR
from unalike.engine.transport import ClientResult, CountBytes, Question, staged_sum


class MaskedSums:
    def __init__(self, post: TaskDispatcher, enrolment: Enrolment, role: str, fewest: int) -> None:
        self._post, self._enrolment, self._role, self._fewest = post, enrolment, role, fewest
        self._planned: OneTripSum | None = None
        self._said: dict[str, Done] = {}

    def plan(self, question: Question, members: Sequence[Member]) -> OneTripSum | None:
        """The sum that these sites can mask for at once, if there is one."""
        self._planned, self._said, active = None, {}, set(self._post.board.active)
        if question.weight_of is None or not self._post.strict:
            return None
        channels = question.summed_channels([member for member in members if member.name in active])
        closed = all(c.like is not None for own in channels.values() for c in own.values())
        if closed and len(channels) >= self._fewest:
            self._planned = self._one_trip(channels, specs.gather_declared(channels.values()))
        return self._planned

    def note(self, site: str, done: Done) -> None:
        self._said[site] = done

    def add(self, question: Question, results: Sequence[ClientResult], count: CountBytes) -> Sums:
        """Raises TooFew."""
        planned, self._planned = self._planned, None
        if planned and planned.channels.keys() - self._said.keys():
            # Its vector may yet arrive, and a sum without it would then show it.
            raise TooFew("a site left while its masks were in a secure sum")
        if planned and len(results) == len(planned.channels):
            return planned.add(decode(result.read()) for result in results)
        require_clients(len(results), self._fewest)
        greetings = self._enrolment.greetings([result.member.name for result in results])
        if self._post.strict or not all(own.get("recovers") for own in greetings.values()):
            return self._of_held(question, results, count)
        channels = question.summed_channels([result.member for result in results])
        return staged_sum(self._converse(question, results), channels, self._fewest, count)

    def _one_trip(self, channels: Mapping[str, Channels], room: list[Any]) -> OneTripSum:
        return OneTripSum(self._enrolment.keys(list(channels)), channels, room, self._fewest)

    def _of_held(
        self, question: Question, results: Sequence[ClientResult], count: CountBytes
    ) -> Sums:
        channels, announced = question.summed_channels([result.member for result in results]), {}
        for seat, (site, own) in enumerate(channels.items()):
            with suppress(ValueError):
                announced[seat] = specs.check_announced(self._said[site].entries.encode(), own)
        room, seats = specs.agree(specs.gather_declared(channels.values()), announced)
        require_clients(len(seats), self._fewest)
        fitting = {results[seat].member.name: results[seat] for seat in seats}
        summing = self._one_trip({site: channels[site] for site in fitting}, room)

        def vet(head: Mapping[str, Any], reply: Message) -> None:
            if not parsed(Done, head).fault:
                validation.check_whole(reply, summing.reply)

        tasks, most = {}, validation.most_bytes(summing.reply)
        for site, result in fitting.items():
            head = self._head(question, result) | {"op": VECTOR, "group": summing.group(site)}
            tasks[site] = self._post.send(site, head, None, most, vet)
        answers = self._post.wait(tasks)
        for site, answer in answers.items():
            count(site, answer.body.size, 0)
            if fault := answer.head.get("fault"):
                fitting[site].decline(printable(fault))
        return summing.add(decode(own.body.read()) for own in answers.values() if own.body.size)

    def _converse(self, question: Question, results: Sequence[ClientResult]) -> Converse:
        by_site, post = {result.member.name: result for result in results}, self._post
        identity = secrets.token_hex(16)

        def vet(head: Mapping[str, Any], _: Message) -> None:
            parsed(Done, head)

        def converse(stage: str, messages: Mapping[str, Message]) -> Iterator[tuple[str, Message]]:
            tasks = {}
            for site, message in messages.items():
                head = self._head(question, by_site[site]) | {"op": stage, "sum": identity}
                most = most_reply_bytes(stage, message)
                tasks[site] = post.send(site, head, post.body(message), most, vet)
            for site, answer in post.wait(tasks).items():
                if fault := answer.head.get("fault"):
                    by_site[site].decline(printable(fault))
                else:
                    yield site, decode(answer.body.read())

        return converse

    def _head(self, question: Question, result: ClientResult) -> dict[str, Any]:
        of = name_of({"training": self._role, "op": question.op, "tick": result.tick})
        return {"kind": "mask", "of": of, "round": question.round, "discount": result.discount}
