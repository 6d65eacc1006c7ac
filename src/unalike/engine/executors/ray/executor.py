"""Batches on Ray: each goes to a worker near its clients' state, and again if that one is lost."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from unalike.core.files import damaged, replace_file, writing
from unalike.engine.executors.processes import WorkerLost
from unalike.engine.executors.ray.actor_pool import ActorPool, ActorSlot
from unalike.engine.executors.ray.code import CodePacker
from unalike.engine.executors.ray.worker import WorkerResult, fetch, share
from unalike.engine.requests import Batch, ClientReply, ClientRequest, distinct_messages
from unalike.engine.storage.state_store import state_file

_LOOK_AHEAD = 4
_MOST_TRIES = 4


@dataclass(eq=False)
class _Job:
    """A batch, and the same with its messages as `share` gives them."""

    batch: Batch
    shared: Batch
    overtaken: int = 0
    tries: int = 0


class _StateCopy(NamedTuple):
    """A file of the run directory, as it also lies in the object store of `node`."""

    path: Path
    node: str
    reference: Any


class RayExecutor:
    """It needs a pool that has started."""

    def __init__(self, pool: ActorPool, code: CodePacker) -> None:
        self._pool, self._code = pool, code
        self._packed: tuple[str, Any] = ("", None)
        # By client, the last state that it wrote, if that is large.
        self._copies: dict[int, _StateCopy] = {}

    def map(
        self, batches: Iterable[Batch], count: int
    ) -> Iterator[tuple[Batch, list[ClientReply]]]:
        jobs = _make_jobs(batches)
        waiting: list[_Job] = []
        running: dict[Any, tuple[_Job, ActorSlot]] = {}
        delivered: set[str] = set()
        ended: list[tuple[Batch, list[ClientReply]]] = []
        try:
            while True:
                room = self._pool.size + _LOOK_AHEAD - len(running) - len(waiting)
                waiting += islice(jobs, max(room, 0))
                while waiting and self._pool.idle:
                    job, slot = self._match(waiting)
                    running[self._send(job, slot, delivered)] = job, slot
                # Only now, so that the workers are busy while the server reads the replies.
                while ended:
                    yield ended.pop()
                if not waiting and not running:
                    return
                if (call := self._pool.wait(list(running))) is None:
                    continue
                job, slot = running.pop(call)
                if (result := self._receive(call, job, slot)) is None:
                    waiting.insert(0, job)
                    continue
                for name, content in result.models.items():
                    replace_file(Path(job.batch[0].models_folder or "", Path(name).name), content)
                delivered.update(r.stored["common"] for r in result.replies if "common" in r.stored)
                ended.append((job.batch, result.replies))
        finally:
            # Where the caller stopped early. An actor takes its calls in turn, so it can be used.
            self._pool.idle += [slot for _, slot in running.values()]

    def _match(self, waiting: list[_Job]) -> tuple[_Job, ActorSlot]:
        """Take the closest pair of a job and an idle worker, and the older job where pairs tie."""
        # Replies are read in sequence, so all that overtake the oldest job stay in memory.
        overdue = waiting[0].overtaken >= self._pool.size + _LOOK_AHEAD
        closeness = {}
        for job in waiting[:1] if overdue else waiting:
            homes = Counter(copy.node for copy in map(self._find_copy, job.batch) if copy)
            for slot in self._pool.idle:
                # From 1, where its node has every state, to -1, where others have.
                closeness[job, slot] = (2 * homes[slot.node] - homes.total()) / len(job.batch)
        job, slot = max(closeness, key=closeness.__getitem__)
        for older in waiting[: waiting.index(job)]:
            older.overtaken += 1
        waiting.remove(job)
        self._pool.idle.remove(slot)
        return job, slot

    def _find_copy(self, request: ClientRequest) -> _StateCopy | None:
        copy = self._copies.get(request.number)
        return copy if copy and copy.path == _state_path(request, request.version) else None

    def _send(self, job: _Job, slot: ActorSlot, delivered: set[str]) -> Any:
        settings = job.batch[0].settings
        if self._packed[0] != settings:
            self._packed = settings, share(self._code.pack(settings))
        code = None if slot.settings == settings else self._packed[1]
        slot.settings = settings
        states = {
            own.number: copy.reference if (copy := self._find_copy(own)) else _read_state(own)
            for own in job.batch
            if own.version
        }
        return slot.actor.run.remote(job.shared, states, code, delivered)

    def _receive(self, call: Any, job: _Job, slot: ActorSlot) -> WorkerResult | None:
        """Put the new states in the run directory. None if the job must run again."""
        try:
            result = ray.get(call)
            if isinstance(result, WorkerResult):
                self._store_states(job.batch, slot.node, result.states)
        except RayError as error:
            # Copies go with the worker that made them, and more than this one may be lost.
            self._copies.clear()
            self._pool.lose(slot, error)
            job.tries += 1
            if job.tries < _MOST_TRIES:
                return None
            raise WorkerLost(
                f"The same task was lost on {_MOST_TRIES} Ray workers in a row, perhaps for lack "
                "of memory. Try fewer --workers."
            ) from error
        self._pool.idle.append(slot)
        if isinstance(result, Exception):
            raise result
        return result

    def _store_states(self, batch: Batch, node: str, states: dict[int, Any]) -> None:
        for request in batch:
            if (state := states.get(request.number)) is not None:
                path, content = _state_path(request, request.tick), fetch(state)
                with writing(path):
                    path.write_bytes(content)
                self._copies.pop(request.number, None)
                if isinstance(state, ray.ObjectRef):
                    self._copies[request.number] = _StateCopy(path, node, state)


def _make_jobs(batches: Iterable[Batch]) -> Iterator[_Job]:
    """A large message that batches in a row share is stored once, and reaches a node once."""
    # The message itself is held too, so that no other can take its id.
    shared: dict[int, tuple[object, Any]] = {}
    for batch in batches:
        messages, _ = distinct_messages(batch)
        shared = {id(own): shared.get(id(own)) or (own, share(bytes(own))) for own in messages}
        yield _Job(batch, [replace(own, message=shared[id(own.message)][1]) for own in batch])


def _state_path(request: ClientRequest, version: int) -> Path:
    return Path(request.folder, state_file(request.number, version))


def _read_state(request: ClientRequest) -> bytes:
    path = _state_path(request, request.version)
    try:
        return path.read_bytes()
    except FileNotFoundError as error:
        raise damaged(path) from error
