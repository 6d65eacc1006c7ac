"""Orders on Ray: each goes to a worker near its clients' state, and again if that one is lost."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.executors.processes import WorkerLost
from unalike.engine.executors.ray.actor_pool import ActorPool, ActorSlot
from unalike.engine.executors.ray.cache import StateCache, StateTransfer
from unalike.engine.executors.ray.code import PackedCode
from unalike.engine.executors.ray.worker import CopyMissing, WorkerResult
from unalike.engine.requests import Batch, ClientReply, distinct_messages
from unalike.engine.storage.files import replace_file

_LOOK_AHEAD = 4
_MOST_TRIES = 4
_LARGE_MESSAGE = 100_000


@dataclass(eq=False)
class _Job:
    batch: Batch
    messages: list[Any]
    homes: Counter[str]
    passed_over: int = 0
    tries: int = 0

    def pull(self, node: str) -> float:
        """From 1, where `node` alone has the state, to -1, where another alone has it."""
        elsewhere = max((held for other, held in self.homes.items() if other != node), default=0)
        return (self.homes[node] - elsewhere) / len(self.batch)


class RayExecutor:
    """It needs a connection to Ray that outlasts it, and `start` before the first `map`."""

    def __init__(self, runtime: ClientRuntime, most: int, cuda: bool) -> None:
        self._crew, self._cache, self._code = (
            ActorPool(runtime, most, cuda),
            StateCache(),
            PackedCode(runtime.objects),
        )
        self._packed: tuple[str, Any] = ("", None)

    def start(self) -> None:
        self._crew.start()

    def close(self) -> None:
        self._crew.close()

    def map(
        self, batches: Iterable[Batch], count: int
    ) -> Iterator[tuple[Batch, list[ClientReply]]]:
        jobs = self._jobs(batches)
        waiting: list[_Job] = []
        running: dict[Any, tuple[_Job, ActorSlot, StateTransfer]] = {}
        delivered: set[str] = set()
        ended: list[tuple[Batch, list[ClientReply]]] = []
        try:
            while True:
                room = self._crew.size + _LOOK_AHEAD - len(running) - len(waiting)
                waiting += islice(jobs, max(room, 0))
                while waiting and self._crew.idle:
                    job, hand = self._match(waiting)
                    parcel = self._cache.parcel(job.batch, hand.node)
                    running[self._send(job, hand, parcel, delivered)] = job, hand, parcel
                # Only now, so that the workers are busy while the server reads the replies.
                while ended:
                    yield ended.pop()
                if not waiting and not running:
                    return
                if (call := self._crew.wait(list(running))) is None:
                    continue
                job, hand, parcel = running.pop(call)
                if (answer := self._receive(call, job, hand, parcel)) is None:
                    job.homes = self._cache.homes(job.batch)
                    waiting.insert(0, job)
                    continue
                self._cache.keep(job.batch, hand.node, parcel, answer.states)
                for name, content in answer.models.items():
                    replace_file(Path(job.batch[0].models_folder or "", Path(name).name), content)
                delivered.update(o.stored["common"] for o in answer.replies if "common" in o.stored)
                ended.append((job.batch, answer.replies))
        finally:
            # Where the caller stopped early. An actor takes its calls in turn, so it can be used.
            for _, hand, parcel in running.values():
                self._cache.doubt(hand.node, parcel)
                self._crew.idle.append(hand)

    def _jobs(self, batches: Iterable[Batch]) -> Iterator[_Job]:
        """A large message that batches in a row share is stored once, and reaches a node once."""
        shared: dict[int, tuple[object, Any]] = {}
        for batch in batches:
            distinct, _ = distinct_messages(batch)
            shared = {
                id(own): shared.get(id(own)) or (own, _stored(bytes(own))) for own in distinct
            }
            messages = [shared[id(own)][1] for own in distinct]
            yield _Job(batch, messages, self._cache.homes(batch))

    def _match(self, waiting: list[_Job]) -> tuple[_Job, ActorSlot]:
        """Take the closest pair of a job and an idle worker, and the older job where pairs tie."""
        # Replies are read in sequence, so all that overtake the oldest job stay in memory.
        overdue = waiting[0].passed_over >= self._crew.size + _LOOK_AHEAD
        hands = {hand.node: hand for hand in reversed(self._crew.idle)}
        nodes = dict.fromkeys(hand.node for hand in self._crew.idle)
        pairs = ((job, node) for job in (waiting[:1] if overdue else waiting) for node in nodes)
        job, node = max(pairs, key=lambda pair: pair[0].pull(pair[1]))
        for older in waiting[: waiting.index(job)]:
            older.passed_over += 1
        waiting.remove(job)
        self._crew.idle.remove(hands[node])
        return job, hands[node]

    def _send(self, job: _Job, hand: ActorSlot, parcel: StateTransfer, delivered: set[str]) -> Any:
        settings = job.batch[0].settings
        if self._packed[0] != settings:
            self._packed = settings, _stored(self._code.pack(settings))
        code = None if hand.settings == settings else self._packed[1]
        hand.settings = settings
        bare = [replace(own, message=b"") for own in job.batch]
        _, indices = distinct_messages(job.batch)
        return hand.actor.run.remote(bare, parcel, code, delivered, indices, *job.messages)

    def _receive(
        self, call: Any, job: _Job, hand: ActorSlot, parcel: StateTransfer
    ) -> WorkerResult | None:
        """None if the job must run again."""
        try:
            answer = ray.get(call)
        except RayError as error:
            answer = error
            self._crew.lose(hand, error)
        else:
            self._crew.idle.append(hand)
        if isinstance(answer, WorkerResult):
            return answer
        self._cache.doubt(hand.node, parcel)
        if not isinstance(answer, RayError | CopyMissing):
            raise answer
        job.tries += 1
        if job.tries == _MOST_TRIES:
            raise WorkerLost(
                f"The same task was lost on {_MOST_TRIES} Ray workers in a row, perhaps for lack "
                "of memory. Try fewer --workers."
            ) from answer
        return None


def _stored(content: bytes) -> Any:
    """What to pass to an actor: Ray resolves a reference, and sends small values with the call."""
    return ray.put(content) if len(content) > _LARGE_MESSAGE else content
