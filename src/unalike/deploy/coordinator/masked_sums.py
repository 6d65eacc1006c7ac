"""The coordinator's ways to a masked sum of one training's replies.

Where it waits for every site, the question itself says with whom to mask, and so the sum costs no
further exchange. Otherwise sites hold their replies until it is known who has one.
"""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from unalike.aggregation.secure.double_masking import Converse, most_reply_bytes
from unalike.aggregation.secure.sums import OneTripSum, Sums, TooFew, require_clients
from unalike.aggregation.secure.vector import agree_on_specs, check_announced, gather_declared
from unalike.core.channels import Channels
from unalike.core.errors import printable
from unalike.core.messages import Message, decode
from unalike.core.method import Member
from unalike.deploy.coordinator.dispatcher import expect
from unalike.deploy.coordinator.enrolment import Enrolment
from unalike.deploy.coordinator.replies import bound_size, check_whole
from unalike.deploy.protocol.tasks import Done, name_reply, parse_head
from unalike.disclosure.declarations import VECTOR_OP
from unalike.engine.transport import ClientResult, CountBytes, Question, staged_sum


class MaskedSums:
    def __init__(self, enrolment: Enrolment, training: str, fewest: int) -> None:
        self._enrolment, self._dispatcher = enrolment, enrolment.dispatcher
        self._training, self._fewest = training, fewest
        self._planned: OneTripSum | None = None
        self._said: dict[str, Done] = {}

    def plan(self, question: Question, members: Sequence[Member]) -> OneTripSum | None:
        """The sum that these sites can mask for at once, if there is one."""
        self._planned, self._said, active = None, {}, set(self._dispatcher.queue.active)
        if question.weight_of is None or not self._dispatcher.strict:
            return None
        channels = question.summed_channels([member for member in members if member.name in active])
        closed = all(c.like is not None for own in channels.values() for c in own.values())
        if closed and len(channels) >= self._fewest:
            self._planned = self._one_trip(channels, gather_declared(channels.values()))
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
        hellos = self._enrolment.fetch_hellos([result.member.name for result in results])
        if self._dispatcher.strict or not all(own.get("recovers") for own in hellos.values()):
            return self._of_held(question, results, count)
        channels = question.summed_channels([result.member for result in results])
        return staged_sum(self._converse(question, results), channels, self._fewest, count)

    def _one_trip(self, channels: Mapping[str, Channels], room: list[Any]) -> OneTripSum:
        return OneTripSum(self._enrolment.fetch_keys(list(channels)), channels, room, self._fewest)

    def _of_held(
        self, question: Question, results: Sequence[ClientResult], count: CountBytes
    ) -> Sums:
        channels, announced = question.summed_channels([result.member for result in results]), {}
        for place, (site, own) in enumerate(channels.items()):
            with suppress(ValueError):
                announced[place] = check_announced(self._said[site].entries.encode(), own)
        room, places = agree_on_specs(gather_declared(channels.values()), announced)
        require_clients(len(places), self._fewest)
        fitting = {results[place].member.name: results[place] for place in places}
        summing = self._one_trip({site: channels[site] for site in fitting}, room)

        def vet(head: Mapping[str, Any], reply: Message) -> None:
            if not parse_head(Done, head).fault:
                check_whole(reply, summing.reply)

        tasks, most = {}, bound_size(summing.reply)
        for site, result in fitting.items():
            head = self._head(question, result) | {"op": VECTOR_OP, "group": summing.group(site)}
            tasks[site] = self._dispatcher.send(site, head, vet, None, most)
        answers = self._dispatcher.wait(tasks)
        for site, answer in answers.items():
            count(site, answer.body.size, 0)
            if fault := answer.head.get("fault"):
                fitting[site].decline(printable(fault))
        return summing.add(decode(own.body.read()) for own in answers.values() if own.body.size)

    def _converse(self, question: Question, results: Sequence[ClientResult]) -> Converse:
        by_site, dispatcher = {result.member.name: result for result in results}, self._dispatcher
        identity = secrets.token_hex(16)

        def converse(stage: str, messages: Mapping[str, Message]) -> Iterator[tuple[str, Message]]:
            tasks = {}
            for site, message in messages.items():
                head = self._head(question, by_site[site]) | {"op": stage, "sum": identity}
                most = most_reply_bytes(stage, message)
                tasks[site] = dispatcher.send(
                    site, head, expect(Done), dispatcher.make_body(message), most
                )
            for site, answer in dispatcher.wait(tasks).items():
                if fault := answer.head.get("fault"):
                    by_site[site].decline(printable(fault))
                else:
                    yield site, decode(answer.body.read())

        return converse

    def _head(self, question: Question, result: ClientResult) -> dict[str, Any]:
        of = name_reply(self._training, question.op, result.tick)
        return {"kind": "mask", "of": of, "round": question.round, "discount": result.discount}
