"""Clients that all live on this machine, and are still reached by messages alone."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unalike.aggregation.secure.double_masking import Declined, Masker
from unalike.aggregation.secure.sums import Sums
from unalike.config.experiment import Experiment
from unalike.core.files import damaged
from unalike.core.messages import Message, decode
from unalike.core.method import Member
from unalike.data.encoding.encoding import Encoding
from unalike.data.rows import SPLITS, Rows
from unalike.disclosure.declarations import STAGES
from unalike.disclosure.minimums import disclosed_rows
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.combinations import allows_masks
from unalike.engine.requests import ClientReply, Executor, is_the_methods, to_summand
from unalike.engine.simulation.clock import DROPPED, Clock
from unalike.engine.simulation.dispatch import BatchDispatcher
from unalike.engine.simulation.traces import read_trace
from unalike.engine.storage.state_store import (
    PendingStates,
    StateStore,
    read_encoded,
    write_encoded,
)
from unalike.engine.transport import (
    Census,
    ClientResult,
    CountBytes,
    Cutoff,
    FinalPredictions,
    Question,
    ServerMember,
    Transport,
    staged_sum,
)

_SAVED_OF_A_REPLY = [own.name for own in fields(ClientReply) if own.name != "content"]


def census_of(rows: Rows) -> Census:
    return Census(rows.names, *map(rows.counts, SPLITS), validates_jointly=rows.validates_jointly)


def disclosed_census(rows: Rows, train: NDArray[np.int64]) -> Census:
    """What real sites with these rows would tell. `train` counts those that they train on.

    Rows that were left out for their label still count, or the difference would show them.
    """
    census = replace(census_of(rows), train=train)
    if rows.min_count == 1:
        return census

    def disclosed(counts: NDArray[np.int64], split: str) -> NDArray[np.int64]:
        people = (rows.count_people(rows.span(number, split)) for number in range(len(counts)))
        each = zip(counts.tolist(), people)
        return np.array([disclosed_rows(*own, rows.min_count, split == "train") for own in each])

    whole = train if rows.left_out is None else (train + rows.left_out) * (train > 0)
    jointly = rows.validates_jointly
    validation = census.validation if jointly else disclosed(census.validation, "validation")
    return replace(census, train=disclosed(whole, "train"), validation=validation)


@dataclass(frozen=True)
class SimulationBackend:
    """The `Backend` of a simulation."""

    runtime: ClientRuntime
    executor: Executor
    real = False

    @cached_property
    def census(self) -> Census:
        return disclosed_census(self.runtime.rows, self.runtime.rows.counts("train"))

    @property
    def encoding(self) -> Encoding:
        return self.runtime.encoding

    def open_transport(
        self, experiment: Experiment, store: StateStore, folder: Path, saved: dict[str, Any]
    ) -> Transport:
        runtime, rows = self.runtime, self.runtime.rows
        if experiment.uplink.secure == "auto" and not self._would_mask(experiment):
            experiment = experiment.but(uplink={"secure": False})
        dispatcher = BatchDispatcher(
            experiment, rows.names, runtime, self.executor, store.folder, folder
        )
        census, clock = disclosed_census(rows, runtime.selector(dispatcher.plan).counts), None
        if dispatcher.plan.timed:
            path = experiment.clock and experiment.clock.trace
            clock = Clock(experiment, rows, read_trace(path, rows.names) if path else {}, saved)
        pending = PendingStates(store, folder / "flights")
        return SimulatedTransport(dispatcher, census, clock, pending, saved)

    def _would_mask(self, experiment: Experiment) -> bool:
        """Whether real sites would, under `uplink.secure = "auto"`."""
        if not experiment.data.controlled:
            return False
        plan, rows = self.runtime.plan(json.dumps(experiment.plain())), self.runtime.rows
        trainees = {name for name, count in zip(rows.names, rows.counts("train")) if count}
        layouts = [own.layout for own in plan.functional_models(rows.names).values()]
        return allows_masks(plan, layouts, len(trainees.difference(experiment.schedule.absent)))


class SimulatedTransport:
    """A client runs as soon as it is asked, and the virtual clock says when that ended."""

    def __init__(
        self,
        dispatcher: BatchDispatcher,
        census: Census,
        clock: Clock | None,
        pending: PendingStates,
        saved: dict[str, Any],
    ) -> None:
        self.plan, self.layouts = dispatcher.plan, dispatcher.layouts
        self._dispatcher, self._census = dispatcher, census
        self._clock, self._pending = clock, pending
        self._flights: dict[str, dict[str, Any]] = saved.setdefault("flights", {})

    @property
    def now(self) -> float | None:
        return self._clock.now if self._clock else None

    def census(self) -> Census:
        return self._census

    def online(self, members: Sequence[Member], tick: int) -> Sequence[Member]:
        if self._clock is None:
            return members
        found = [member for member in members if self._clock.is_online(member, tick)]
        if not found and not self._flights:
            self._clock.idle(members)
        return found

    def gather(
        self, question: Question, members: Sequence[Member], cutoff: Cutoff | None
    ) -> Iterator[ClientResult]:
        results, clock = self._run(question, members), self._clock
        if clock is None or cutoff is None:
            end = 0.0
            for result in results:
                end = max(end, result.ended or 0)
                yield result
        else:
            every = list(results)
            end = _closing_time(every, cutoff, clock.now)
            for result in every:
                if (result.ended or 0) > end:
                    result.late, result.lost, result.bytes_up, result.retries = True, None, 0, 0
            yield from every
        if clock is not None:
            clock.advance(end)

    def launch(self, question: Question, members: Sequence[Member]) -> None:
        for result in self._run(question, members):
            plain = dict(vars(result))
            member, reply, _ = map(plain.pop, ("member", "reply", "load"))
            self._pending.park(member.number)
            write_encoded(self._pending.file(member.number, result.tick, "reply"), [reply.content])
            plain["outcome"] = {key: getattr(reply, key) for key in _SAVED_OF_A_REPLY}
            self._flights[str(member.number)] = plain | {"rows": member.rows}

    @property
    def in_flight(self) -> set[int]:
        return set(map(int, self._flights))

    def land(self) -> ClientResult | None:
        if not self._flights or self._clock is None:
            return None
        key = min(self._flights, key=lambda key: (self._flights[key]["ended"], int(key)))
        plain, number = self._flights.pop(key), int(key)
        name, file = self._census.names[number], self._pending.file(number, plain["tick"], "reply")
        layout = self.layouts[self.plan.model_of(number, name)]
        member, outcome = Member(number, name, plain.pop("rows"), layout), plain.pop("outcome")
        if not file.exists():
            raise damaged(file)
        self._pending.adopt(number, plain["tick"])
        self._clock.advance(plain["ended"])
        reply = ClientReply(**{key: outcome[key] for key in _SAVED_OF_A_REPLY if key in outcome})
        return ClientResult(member, **plain, reply=reply, load=partial(read_encoded, file))

    def secure_sum(
        self, question: Question, results: Sequence[ClientResult], count: CountBytes
    ) -> Sums:
        assert question.weight_of is not None
        fewest, halves = self.plan.experiment.uplink.fewest, {}
        channels = question.summed_channels([own.member for own in results])
        for own in results:
            name, weight = own.member.name, question.weight_of(own.member)
            summand = to_summand(decode(own.read()), weight, own.discount, channels[name])
            halves[name] = own, Masker(name, *summand, channels[name], fewest)

        def converse(stage: str, messages: Mapping[str, Message]) -> Iterator[tuple[str, Message]]:
            for name, message in messages.items():
                result, masker = halves[name]
                try:
                    if stage in STAGES[: result.reply.stages]:
                        yield name, masker.answer(stage, message)
                except Declined as error:
                    result.decline(error)

        return staged_sum(converse, channels, fewest, count)

    def deliver(self, question: Question, members: Sequence[Member]) -> list[FinalPredictions]:
        found = {}
        for result in self._dispatcher.send(question, members):
            own = decode(result.read())["predicted"]
            splits = own["validation"].numpy(), own["test"].numpy()
            final = FinalPredictions(*splits, result.reply.stored, own["alarms"].tolist())
            found[result.member.number] = final
        return [found[member.number] for member in members]

    def sweep(self) -> None:
        self._pending.sweep({(int(key), own["tick"]) for key, own in self._flights.items()})

    def _run(self, question: Question, members: Sequence[Member]) -> Iterator[ClientResult]:
        clock, costs = self._clock if is_the_methods(question.op) else None, self._dispatcher.costs
        masked, most = question.weight_of is not None, max(*costs.values(), 1)
        for result in self._dispatcher.send(question, members):
            member = result.member
            if masked:
                result.bytes_up = 0
            if clock is not None and not isinstance(member, ServerMember):
                clock.time(result, max(costs[member.layout], 1) / most)
                # A secure sum has several stages, and a client may drop out before any of them.
                if masked and result.lost == DROPPED:
                    stages = int(clock.draw("stage", member, result.tick) * len(STAGES))
                    result.reply.stages, result.lost = stages, None if stages else DROPPED
            yield result


def _closing_time(results: Sequence[ClientResult], cutoff: Cutoff, start: float) -> float:
    """When the cutoff is first met, or else when the last client ends."""
    last = max((own.ended or start for own in results), default=start)
    ends = [start, *sorted(own.ended or start for own in results if own.usable)]
    enough, quorum = (ends[n] if n < len(ends) else last for n in (cutoff.enough, cutoff.quorum))
    return min(enough, max(quorum, start + cutoff.seconds))
