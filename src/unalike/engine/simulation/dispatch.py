"""Divide a question among orders, and hand back the outcomes in one fixed sequence."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

from unalike.config.experiment import Experiment
from unalike.core.federation import Member
from unalike.core.messages import Bytes, Message, encode
from unalike.engine.batches import ClientBatch, ClientOutcome, ClientRef, Executor
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.requests import Request
from unalike.training import stack

_MOST_IN_A_STACK = 64
_FEWEST_TO_HALVE = 16

_Encoded = TypeVar("_Encoded")


class Dispatcher:
    """Groups and their sequence follow from the clients alone, and never from the workers."""

    def __init__(
        self,
        experiment: Experiment,
        host: ClientRuntime,
        executor: Executor,
        states: str,
        folder: Path,
    ) -> None:
        self._settings, self._executor = json.dumps(experiment.plain()), executor
        self._host = host
        self._states, self._budgets = states, str(folder / "spend")
        self.plan = host.plan(self._settings)
        self.functional_models = self.plan.functional_models(host.rows.names)
        self._models = {
            functional_model.layout: name
            for name, functional_model in self.functional_models.items()
        }
        self._rows = host.shares(self.plan).counts.tolist()
        stacking = experiment.engine.stack and experiment.uplink.level != "record"
        self._stacks = {
            functional_model.layout: stacking and stack.suits(functional_model)
            for functional_model in self.functional_models.values()
        }

    def send(
        self, question: Request, members: Sequence[Member]
    ) -> Iterator[tuple[Member, int, ClientOutcome]]:
        """Each member, the bytes sent to it, and its outcome: the largest client first."""
        sequence = sorted(members, key=lambda member: (-self._size(member), member.number))
        if self._adds_in_one_pass(question, sequence):
            yield from self._in_one_pass(question, sequence)
            return
        groups = sorted(self._groups(sequence), key=self._cost, reverse=True)
        encoder = Encoder(question.message_for, encode)
        blank = blank_order(self._settings, question)
        blank = replace(blank, folder=self._states, budgets=self._budgets)
        efforts = question.efforts if self.plan.experiment.schedule.adapt == "steps" else {}

        def orders() -> Iterator[ClientBatch]:
            for group in groups:
                messages: dict[int, tuple[int, Bytes]] = {}
                seats = []
                for member in group:
                    content = encoder(member)
                    index, _ = messages.setdefault(id(content), (len(messages), content))
                    version = question.version_of(member.number)
                    seats.append(ClientRef(member.number, member.name, version, index))
                yield replace(
                    blank,
                    model=self._models[group[0].layout],
                    stacked=len(group) >= stack.FEWEST_CLIENTS,
                    seats=seats,
                    efforts=[efforts.get(m.number, 1.0) for m in group] if efforts else [],
                    messages=[content for _, content in messages.values()],
                )

        arrived: dict[int, tuple[int, ClientOutcome]] = {}
        position = 0
        for order, outcomes in self._executor.map(orders(), len(groups)):
            for seat, outcome in zip(order.seats, outcomes, strict=True):
                arrived[seat.number] = len(order.messages[seat.message]), outcome
            while position < len(sequence) and sequence[position].number in arrived:
                yield sequence[position], *arrived.pop(sequence[position].number)
                position += 1

    def _adds_in_one_pass(self, question: Request, members: Sequence[Member]) -> bool:
        """Only where nothing could tell the clients' replies apart, and all clients give one."""
        plan, asked = self.plan, {member.number for member in members}
        if not (question.additive and plan.experiment.engine.stack):
            return False
        if plan.timed or question.weight_of or plan.experiment.faults.corrupt:
            return False
        return asked == self._senders and len(asked) > 1

    @cached_property
    def _senders(self) -> set[int]:
        """All clients that have rows, unless one of them only receives."""
        numbers = {number for number, rows in enumerate(self._rows) if rows}
        return set() if any(self._host.only_receives(self.plan, 0, n) for n in numbers) else numbers

    def _in_one_pass(
        self, question: Request, members: Sequence[Member]
    ) -> Iterator[tuple[Member, int, ClientOutcome]]:
        """The first member replies for all, and each is counted as sending as much."""
        first, message = members[0], encode(question.message_for(members[0]))
        order = replace(
            blank_order(self._settings, question),
            model=self._models[first.layout],
            folder=self._states,
            seats=[ClientRef(first.number, first.name, question.version_of(first.number), 0)],
            messages=[message],
            pooled=True,
        )
        (outcome,) = self._host.run(order)
        yield first, len(message), outcome
        for member in members[1:]:
            yield member, len(message), ClientOutcome(fault=outcome.fault, added=len(outcome.reply))

    def _groups(self, sequence: Sequence[Member]) -> Iterator[Sequence[Member]]:
        small: dict[object, list[Member]] = {}
        for member in sequence:
            if self._stacks[member.layout] and self._size(member) <= stack.MOST_ROWS:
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
        functional_model = self.functional_models[self._models[group[0].layout]]
        return functional_model.probe.cost * sum(map(self._size, group))

    def _size(self, member: Member) -> int:
        """Its true rows, which privacy keeps from the server but not from this machine."""
        return self._rows[member.number] if 0 <= member.number < len(self._rows) else member.rows


def blank_order(settings: str, question: Request) -> ClientBatch:
    """The part of an order that all clients share."""
    models = str(question.models_folder) if question.models_folder else None
    order = ClientBatch(settings, "", question.op, question.round, question.tick, "", False, [], [])
    return replace(order, models_folder=models, terms=question.terms)


class Encoder(Generic[_Encoded]):
    """Encodes a message once for as long as clients in a row are sent the same tensors."""

    def __init__(
        self, message_for: Callable[[Member], Message], encoding: Callable[[Message], _Encoded]
    ) -> None:
        self._message_for, self._encoding = message_for, encoding
        self._last: Message = {}
        self._content = encoding({})

    def __call__(self, member: Member) -> _Encoded:
        message = self._message_for(member)
        if not _same(message, self._last):
            self._last = {channel: dict(tensors) for channel, tensors in message.items()}
            self._content = self._encoding(message)
        return self._content


def _same(one: Message, other: Message) -> bool:
    return one.keys() == other.keys() and all(
        tensors.keys() == other[channel].keys()
        and all(tensor is other[channel][name] for name, tensor in tensors.items())
        for channel, tensors in one.items()
    )
