"""Clients that all live on this machine, and are still reached by messages alone.

The secure sum that recovers from dropouts, for one question, with its bytes counted.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from unalike.aggregation.secure import STAGES, Converse, Declined, Sums, secure_sum
from unalike.config.experiment import Experiment
from unalike.core.federation import Member
from unalike.core.messages import Message, decode, pieces
from unalike.data.encoding.encoding import Encoding
from unalike.data.rows import SPLITS, Rows
from unalike.disclosure.minimums import disclosed_rows
from unalike.engine.batches import ClientOutcome, Executor, is_the_methods
from unalike.engine.client.replies import declined, masker
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.combinations import allows_masks
from unalike.engine.requests import (
    Census,
    ClientResult,
    Count,
    Cutoff,
    FinalPredictions,
    Request,
    Transport,
)
from unalike.engine.simulation.clock import DROPPED, Clock
from unalike.engine.simulation.dispatch import Dispatcher
from unalike.engine.storage.files import damaged
from unalike.engine.storage.state_store import (
    PendingStates,
    StateStore,
    read_encoded,
    write_encoded,
)


def staged_sum(
    converse: Converse, question: Request, trips: Sequence[ClientResult], fewest: int, count: Count
) -> Sums:
    """Raises TooFew."""

    def counted(stage: str, messages: Mapping[str, Message]) -> Iterator[tuple[str, Message]]:
        for name, message in messages.items():
            count(name, 0, _size(message))
        for name, reply in converse(stage, messages):
            count(name, _size(reply), 0)
            yield name, reply

    declared = {own.member.name: question.uplinks[own.member.layout].summed for own in trips}
    return secure_sum(counted, declared, fewest)


def _size(message: Message) -> int:
    return sum(memoryview(piece).nbytes for piece in pieces(message))


def census_of(rows: Rows) -> Census:
    return Census(rows.names, *map(rows.counts, SPLITS))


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
    validation = disclosed(census.validation, "validation")
    return replace(census, train=disclosed(whole, "train"), validation=validation)


def would_mask(experiment: Experiment, host: ClientRuntime) -> bool:
    """Whether real sites would, under `uplink.secure = "auto"`."""
    if not experiment.data.controlled:
        return False
    plan, rows = host.plan(json.dumps(experiment.plain())), host.rows
    trainees = {name for name, count in zip(rows.names, rows.counts("train")) if count}
    layouts = [own.layout for own in plan.functional_models(rows.names).values()]
    return allows_masks(plan, layouts, len(trainees.difference(experiment.schedule.absent)))


@dataclass(frozen=True)
class SimulationBackend:
    """The `Venue` of a simulation."""

    host: ClientRuntime
    executor: Executor
    real = False

    @cached_property
    def census(self) -> Census:
        return disclosed_census(self.host.rows, self.host.rows.counts("train"))

    @property
    def encoding(self) -> Encoding:
        return self.host.encoding

    def transport(
        self, experiment: Experiment, store: StateStore, folder: Path, notes: dict[str, Any]
    ) -> Transport:
        return SimulatedTransport(experiment, self, store, folder, notes)


class SimulatedTransport:
    """Its `Transport`. A client runs as soon as it is asked, and the clock says when that ended."""

    def __init__(
        self,
        experiment: Experiment,
        backend: SimulationBackend,
        store: StateStore,
        folder: Path,
        notes: dict[str, Any],
    ) -> None:
        host, self._store = backend.host, store
        if experiment.uplink.secure == "auto" and not would_mask(experiment, host):
            experiment = experiment.but(uplink={"secure": False})
        self._dispatcher = Dispatcher(experiment, host, backend.executor, store.folder, folder)
        self.plan, functional_models = self._dispatcher.plan, self._dispatcher.functional_models
        self.layouts = {name: own.layout for name, own in functional_models.items()}
        self._census = disclosed_census(host.rows, host.shares(self.plan).counts)
        most = max(max(own.probe.cost for own in functional_models.values()), 1)
        self._costs = {
            own.layout: max(own.probe.cost, 1) / most for own in functional_models.values()
        }
        self._clock = Clock(experiment, host.rows, notes) if self.plan.timed else None
        self._parking = PendingStates(store, folder / "flights")
        self._flights: dict[str, dict[str, Any]] = notes.setdefault("flights", {})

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
        self, question: Request, members: Sequence[Member], cutoff: Cutoff | None
    ) -> Iterator[ClientResult]:
        trips, clock = self._trips(question, members), self._clock
        if clock is None or cutoff is None:
            end = 0.0
            for trip in trips:
                end = max(end, trip.ended or 0)
                yield trip
        else:
            every = list(trips)
            end = _closing(every, cutoff, clock.now)
            for trip in every:
                if (trip.ended or 0) > end:
                    trip.late, trip.lost, trip.bytes_up, trip.retries = True, None, 0, 0
            yield from every
        if clock is not None:
            clock.advance(end)

    def launch(self, question: Request, members: Sequence[Member]) -> None:
        for trip in self._trips(question, members):
            number = trip.member.number
            self._parking.park(number)
            write_encoded(self._parking.file(number, trip.tick, "reply"), [trip.read()])
            plain = {key: own for key, own in vars(trip).items() if key not in ("member", "read")}
            plain |= {"outcome": vars(trip.outcome) | {"reply": ""}, "rows": trip.member.rows}
            self._flights[str(number)] = plain

    @property
    def in_flight(self) -> set[int]:
        return set(map(int, self._flights))

    def land(self) -> ClientResult | None:
        if not self._flights or self._clock is None:
            return None
        key = min(self._flights, key=lambda key: (self._flights[key]["ended"], int(key)))
        plain, number = self._flights.pop(key), int(key)
        name, file = self._census.names[number], self._parking.file(number, plain["tick"], "reply")
        layout = self.layouts[self.plan.model_of(number, name)]
        member = Member(number, name, plain.pop("rows"), layout)
        if not file.exists():
            raise damaged(file)
        self._parking.adopt(number, plain["tick"])
        self._clock.advance(plain["ended"])
        plain["outcome"] = ClientOutcome(**plain["outcome"])
        return ClientResult(member, **plain, read=partial(read_encoded, file))

    def secure_sum(self, question: Request, trips: Sequence[ClientResult], count: Count) -> Sums:
        assert question.weight_of is not None
        fewest, halves = self.plan.experiment.uplink.fewest, {}
        for trip in trips:
            name, uplink = trip.member.name, question.uplinks[trip.member.layout]
            weight = question.weight_of(trip.member)
            halves[name] = trip, masker(name, trip.read(), weight, trip.discount, uplink, fewest)

        def converse(stage: str, messages: Mapping[str, Message]) -> Iterator[tuple[str, Message]]:
            for name, message in messages.items():
                trip, half = halves[name]
                try:
                    if stage in STAGES[: trip.outcome.stages]:
                        yield name, half.answer(stage, message)
                except Declined as error:
                    trip.lost = declined(error)

        return staged_sum(converse, question, trips, fewest, count)

    def deliver(self, question: Request, members: Sequence[Member]) -> list[FinalPredictions]:
        found = {}
        for member, _, outcome in self._dispatcher.send(question, members):
            own = decode(outcome.reply)["predicted"]
            found[member.number] = FinalPredictions(
                own["validation"].numpy(),
                own["test"].numpy(),
                outcome.stored,
                own["alarms"].tolist(),
            )
        return [found[member.number] for member in members]

    def sweep(self) -> None:
        self._parking.sweep({(int(key), own["tick"]) for key, own in self._flights.items()})

    def _trips(self, question: Request, members: Sequence[Member]) -> Iterator[ClientResult]:
        clock = self._clock if is_the_methods(question.op) else None
        secure = question.weight_of is not None
        for member, sent, outcome in self._dispatcher.send(question, members):
            size = 0 if secure else len(outcome.reply) + outcome.added
            trip = ClientResult(member, question.tick, question.step, sent, size, outcome)
            trip.read = partial(getattr, outcome, "reply")
            if clock is not None and member.number >= 0:
                clock.time(trip, self._costs[member.layout])
                # A secure sum has several stages, and a client may drop out before any of them.
                if secure and trip.lost == DROPPED:
                    outcome.stages = int(clock.lot("stage", member, trip.tick) * len(STAGES))
                    trip.lost = None if outcome.stages else DROPPED
            yield trip


def _closing(trips: Sequence[ClientResult], cutoff: Cutoff, start: float) -> float:
    """When the cutoff is first met, or else when the last trip ends."""
    last = max((trip.ended or start for trip in trips), default=start)
    ends = [start, *sorted(trip.ended or start for trip in trips if trip.usable)]
    enough, quorum = (ends[n] if n < len(ends) else last for n in (cutoff.enough, cutoff.quorum))
    return min(enough, max(quorum, start + cutoff.seconds))
