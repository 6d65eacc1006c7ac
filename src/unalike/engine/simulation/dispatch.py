"""Divide a question among batches for an executor, and give the results in one fixed order."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from unalike.config.experiment import Experiment
from unalike.core.messages import Bytes, Message, encode
from unalike.core.method import Member
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.requests import ClientReply, ClientRequest, Executor, Role
from unalike.engine.transport import ClientResult, PoolMember, Question, ServerMember
from unalike.training import stack

_MOST_IN_A_STACK = 64
_FEWEST_TO_HALVE = 16
_ROLES: dict[type[Member], Role] = {Member: "client", PoolMember: "pool", ServerMember: "server"}

_Encoded = TypeVar("_Encoded")


class BatchDispatcher:
    """For the clients `names`. Batches follow from the clients, and never from the workers."""

    def __init__(
        self,
        experiment: Experiment,
        names: Sequence[str],
        runtime: ClientRuntime,
        executor: Executor,
        states: str,
        folder: Path,
    ) -> None:
        self._settings = json.dumps(experiment.plain())
        self._runtime, self._executor = runtime, executor
        self._states, self._budgets = states, str(folder / "spend")
        self.plan = runtime.plan(self._settings)
        models = self.plan.functional_models(names)
        self.layouts = {name: model.layout for name, model in models.items()}
        self.costs = {model.layout: model.probe.cost for model in models.values()}
        self._models = {layout: name for name, layout in self.layouts.items()}
        stacks = experiment.engine.stack and experiment.uplink.level != "record"
        self._stackable = {own.layout for own in models.values() if stacks and stack.suits(own)}

    def send(self, question: Question, members: Sequence[Member]) -> Iterator[ClientResult]:
        """A result for each member, the largest first."""
        members = sorted(members, key=lambda member: (-self._size(member), member.number))
        if self._adds_in_one_pass(question, members):
            yield from self._add_in_one_pass(question, members)
            return
        groups = sorted(self._group(members), key=self._cost, reverse=True)
        encoder = MessageEncoder(question.message_for, encode)
        batches = ([self._request(question, m, encoder(m)) for m in group] for group in groups)
        arrived: dict[int, tuple[int, ClientReply]] = {}
        position = 0
        for batch, replies in self._executor.map(batches, len(groups)):
            for request, reply in zip(batch, replies, strict=True):
                arrived[request.number] = len(request.message), reply
            while position < len(members) and (member := members[position]).number in arrived:
                down, reply = arrived.pop(member.number)
                up = len(reply.content)
                yield ClientResult(member, question.tick, question.step, down, up, reply)
                position += 1

    def _request(self, question: Question, member: Member, message: Bytes) -> ClientRequest:
        fewer_steps = self.plan.experiment.schedule.adapt == "steps"
        return ClientRequest(
            self._settings,
            self._models[member.layout],
            question.op,
            question.round,
            question.tick,
            member.name,
            message,
            self._states,
            member.number,
            question.version_of(member.number),
            _ROLES[type(member)],
            question.efforts.get(member.number, 1.0) if fewer_steps else 1.0,
            question.clip,
            self._budgets,
            str(question.models_folder) if question.models_folder else None,
        )

    def _adds_in_one_pass(self, question: Question, members: Sequence[Member]) -> bool:
        """Only where nothing could tell the clients' replies apart, and all clients give one."""
        experiment = self.plan.experiment
        if not (question.additive and experiment.engine.stack):
            return False
        if self.plan.timed or self.plan.periods or question.weight_of or experiment.faults.corrupt:
            return False
        return {member.number for member in members} == self._senders and len(members) > 1

    def _add_in_one_pass(
        self, question: Question, members: Sequence[Member]
    ) -> Iterator[ClientResult]:
        """The first member replies from all clients' rows, and each counts as sending as much."""
        message = encode(question.message_for(members[0]))
        request = replace(self._request(question, members[0], message), role="pool")
        reply = self._runtime.handle(request)
        sizes = len(message), len(reply.content)
        for member in members:
            yield ClientResult(member, question.tick, question.step, *sizes, reply)
            reply = ClientReply(fault=reply.fault)

    @cached_property
    def _senders(self) -> set[int]:
        """All clients that have rows, unless one of them only receives."""
        selector = self._runtime.selector(self.plan)
        numbers = {number for number, rows in enumerate(self._rows) if rows}
        return set() if any(selector.only_receives(number, 0) for number in numbers) else numbers

    @cached_property
    def _rows(self) -> list[int]:
        return self._runtime.selector(self.plan).counts.tolist()

    def _size(self, member: Member) -> int:
        """A client's true rows, which privacy keeps from the server but not from this machine."""
        return self._rows[member.number] if type(member) is Member else member.rows

    def _group(self, members: Sequence[Member]) -> Iterator[Sequence[Member]]:
        small: dict[object, list[Member]] = {}
        for member in members:
            if member.layout in self._stackable and self._size(member) <= stack.MOST_ROWS:
                small.setdefault(member.layout, []).append(member)
            else:
                yield [member]
        for alike in small.values():
            # An even number of stacks, so that two workers end together.
            pairs = -(-len(alike) // (2 * _MOST_IN_A_STACK))
            count = 2 * pairs if len(alike) >= _FEWEST_TO_HALVE else 1
            for i in range(count):
                yield alike[i * len(alike) // count : (i + 1) * len(alike) // count]

    def _cost(self, group: Sequence[Member]) -> int:
        return self.costs[group[0].layout] * sum(map(self._size, group))


class MessageEncoder(Generic[_Encoded]):
    """Encodes a message once for as long as clients in a row are sent the same tensors."""

    def __init__(
        self, message_for: Callable[[Member], Message], encoding: Callable[[Message], _Encoded]
    ) -> None:
        self._message_for, self._encoding = message_for, encoding
        self._last: Message = {}
        self._content = encoding({})

    def __call__(self, member: Member) -> _Encoded:
        message = self._message_for(member)
        if not _is_same(message, self._last):
            self._last = {channel: dict(tensors) for channel, tensors in message.items()}
            self._content = self._encoding(message)
        return self._content


def _is_same(one: Message, other: Message) -> bool:
    return one.keys() == other.keys() and all(
        tensors.keys() == other[channel].keys()
        and all(tensor is other[channel][name] for name, tensor in tensors.items())
        for channel, tensors in one.items()
    )
