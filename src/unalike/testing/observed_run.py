"""One small run, which can be watched, disturbed, stopped and compared with another."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from unalike.config.experiment import Experiment
from unalike.core.errors import quoted
from unalike.core.messages import Message, Tensors, decode
from unalike.core.method import Member
from unalike.core.metrics import Array
from unalike.core.parts import Layout
from unalike.data.prepared import PreparedData
from unalike.engine.client.runtime import ClientRuntime, is_stacked
from unalike.engine.executors.selection import executor_for
from unalike.engine.requests import Batch, ClientReply, ClientRequest, Executor, is_the_methods
from unalike.engine.server.rounds import Training
from unalike.engine.server.stopping import StoppingRule
from unalike.engine.simulation.backend import SimulationBackend
from unalike.engine.storage import models, state_store

_REJECTED = "the contract rejects it"


class Violation(Exception):
    """The method breaks the clause. The message says what was found, and what to do."""


class NotApplicable(Exception):
    """The clause does not bear on this method."""


class RecordedCall(NamedTuple):
    """One question to one client, with the client's state before and after it."""

    op: str
    layout: Layout
    down: Message
    up: Message
    before: Message
    after: Message


class FinalModel(NamedTuple):
    """A client's stored tensors, and the predictions for its test rows that a run would score."""

    member: Member
    stored: Tensors
    predicted: Array


@dataclass(frozen=True)
class InjectedFault:
    """In `round`, the reply of `client`, or of all, is rejected. An `absent` one is never asked."""

    round: int
    client: str | None = None
    absent: bool = False

    def hits(self, round: int, name: str) -> bool:
        return round == self.round and self.client in (None, name)


class ObservedRun:
    """It stands between the engine and the executor. Making one refuses what a run would."""

    def __init__(
        self, experiment: Experiment, data: PreparedData, objects: Mapping[str, Any], folder: Path
    ) -> None:
        self._experiment, self._data, self._objects = experiment, data, objects
        self._folder = folder
        self._fault: InjectedFault | None = None
        self._final: list[FinalModel] | None = None
        self.calls: list[RecordedCall] = []
        self.stacked = False
        self.restart()

    def restart(self) -> Self:
        """Forget all that is not on disk, the method object included."""
        self.runtime = ClientRuntime(self._data.rows, self._data.encoding, self._objects)
        self._executor: Executor = self.runtime
        log = self._folder / "rounds.jsonl"
        self.training = Training.open(
            self._experiment, SimulationBackend(self.runtime, self), self._folder, log
        )
        self.coordinator = coordinator = self.training.coordinator
        begin = coordinator.begin

        def begin_without_the_absent(round: int) -> None:
            begin(round)
            coordinator.cohort = [
                m for m in coordinator.cohort if not self._is_absent(round, m.name)
            ]

        coordinator.begin = begin_without_the_absent  # type: ignore[method-assign]
        return self

    def run(
        self,
        until: int,
        workers: int = 1,
        fault: InjectedFault | None = None,
        diagnosed: bool = False,
    ) -> Self:
        self._fault, self._final = fault, None
        pool = executor_for(self.runtime, self._experiment.engine, workers)
        with pool if workers > 1 else nullcontext(self.runtime) as self._executor:
            self.training.run(StoppingRule(until, diagnosed=diagnosed))
        self._executor = self.runtime
        return self

    def map(
        self, batches: Iterable[Batch], count: int
    ) -> Iterator[tuple[Batch, list[ClientReply]]]:
        if self._fault is None:
            answers = self._executor.map(batches, count)
        else:
            answers = ((batch, self._disturb(batch)) for batch in batches)
        for batch, replies in answers:
            self.stacked |= is_the_methods(batch[0].op) and is_stacked(batch)
            for request, reply in zip(batch, replies):
                self._record(request, reply)
            yield batch, replies

    @property
    def server(self) -> Message:
        return self.training.state(self.training.checkpoint.round)

    def states(self) -> dict[str, Message]:
        """The server's state and each client's, by words that name them."""
        kept, states = self.coordinator.store, {"the server's state": self.server}
        for member in self.coordinator.members:
            state = state_store.read(kept.folder, member.number, kept.version(member.number))
            states[f"the state of client {quoted(member.name)}"] = state
        return states

    def final_models(self) -> list[FinalModel]:
        """From the latest round, but with the random streams of the first."""
        if self._final is None:
            coordinator, folder = self.coordinator, self._folder / "models"
            folder.mkdir(exist_ok=True)
            latest = {m.number: coordinator.store.version(m.number) for m in coordinator.members}
            found = coordinator.deliver(1, self.server, latest, folder)
            self._final = [
                FinalModel(member, models.read(folder, own.stored), own.predicted)
                for member, own in zip(coordinator.members, found, strict=True)
            ]
        return self._final

    def models(self) -> dict[str, Message]:
        """What each client would predict with."""
        found = self.final_models()
        return {f"the model of client {quoted(d.member.name)}": {"": d.stored} for d in found}

    def _is_absent(self, round: int, name: str) -> bool:
        return bool(self._fault and self._fault.absent and self._fault.hits(round, name))

    def _disturb(self, batch: Batch) -> list[ClientReply]:
        assert self._fault is not None
        if not is_the_methods(batch[0].op):
            return self.runtime.handle_batch(batch)
        (request,) = batch
        absent = self._is_absent(request.round, request.name)
        reply = ClientReply() if absent else self.runtime.handle(request)
        # The server sends itself nothing that could be rejected.
        hit = request.role != "server" and self._fault.hits(request.round, request.name)
        return [replace(reply, fault=_REJECTED) if hit else reply]

    def _record(self, request: ClientRequest, reply: ClientReply) -> None:
        if reply.fault not in (None, _REJECTED):
            raise self._violation(request, reply)
        if reply.fault is None and request.role == "client" and is_the_methods(request.op):
            versions = request.version, request.tick if reply.wrote_state else request.version
            messages = map(decode, (request.message, reply.content))
            states = (state_store.read(request.folder, request.number, own) for own in versions)
            layout = self.coordinator.members[request.number].layout
            self.calls.append(RecordedCall(request.op, layout, *messages, *states))

    def _violation(self, request: ClientRequest, reply: ClientReply) -> Violation:
        rows = [member.rows for member in self.coordinator.members if member.name == request.name]
        who = quoted(request.name) + (f" (training rows: {rows[0]})" if rows else "")
        doing = f"answering {quoted(request.op)}" if is_the_methods(request.op) else "being scored"
        return Violation(
            f"In round {request.round}, {who} was left out while {doing}, because {reply.fault}. "
            "Look for a division by zero, a mean of no rows, or a step that is too long."
        )
