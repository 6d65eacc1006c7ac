"""The actors of one run: started, replaced when lost, and stopped."""

import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import ray
from ray.exceptions import RayError

from unalike.core.errors import InputError
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.executors.processes import WorkerLost
from unalike.engine.executors.ray.worker import Worker, share_rows

_SECONDS_WITHOUT_WORKERS = 120.0
_SECONDS_FOR_STRAGGLERS = 10.0
_STARTS_A_WORKER = 3


@dataclass(eq=False)
class ActorSlot:
    """An actor, its node once it has started, and the settings whose code it holds."""

    actor: Any
    node: str = ""
    settings: str = ""


class ActorPool:
    """Up to `most` workers, for the length of a `with` block.

    A worker is idle, or has yet to answer a ping to show that it lives, or is the caller's.
    """

    def __init__(self, runtime: ClientRuntime, most: int, cuda: bool) -> None:
        self._runtime, self.size, self._cuda = runtime, most, cuda
        self.idle: list[ActorSlot] = []
        self._pinged: dict[Any, ActorSlot] = {}
        self._slots: list[ActorSlot] = []
        self._failed_starts, self._reason = 0, "none has found room"
        actor: Any = ray.remote(Worker)
        self._actor = actor.options(num_cpus=1, num_gpus=int(cuda), scheduling_strategy="SPREAD")

    def __enter__(self) -> Self:
        """Wait for one worker, and briefly for the rest. Those that come later join then."""
        resources = ray.cluster_resources()
        for need in ["CPU", "GPU"] if self._cuda else ["CPU"]:
            self.size = min(self.size, int(resources.get(need, 0)))
            if not self.size:
                raise InputError(
                    f"The Ray cluster has no {need}. Add a node that has one"
                    + (', or set engine.device = "cpu".' if need == "GPU" else ".")
                )
        self._data = share_rows(self._runtime.rows), ray.put(self._runtime.encoding)
        with ExitStack() as stack:
            stack.push(self)
            for _ in range(self.size):
                self._start_worker()
            self.wait([])
            pings = list(self._pinged)
            ray.wait(pings, num_returns=len(pings), timeout=_SECONDS_FOR_STRAGGLERS)
            self._admit()
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        for slot in self._slots:
            ray.kill(slot.actor)

    def wait(self, running: list[Any]) -> Any:
        """One of the `running` calls that has ended, or None if a worker has become idle."""
        deadline, idle = time.monotonic() + _SECONDS_WITHOUT_WORKERS, len(self.idle)
        while len(self.idle) == idle:
            if not running and (not self._pinged or time.monotonic() > deadline):
                raise WorkerLost(
                    f"No Ray worker is left ({self._reason}). See that the cluster has a free "
                    "node with unalike installed."
                )
            ended, _ = ray.wait([*self._pinged, *running], timeout=1.0)
            if ended and ended[0] not in self._pinged:
                return ended[0]
            self._admit()
        return None

    def lose(self, slot: ActorSlot, error: RayError) -> None:
        """Replace a worker. The idle ones may have gone with it, so each must answer first."""
        self._replace(slot, error)
        while self.idle:
            self._ping(self.idle.pop())

    def _start_worker(self) -> None:
        """Ray holds the actor back until some node has room, which may be one that joins later."""
        self._slots.append(ActorSlot(self._actor.remote(*self._data, self._cuda)))
        self._ping(self._slots[-1])

    def _ping(self, slot: ActorSlot) -> None:
        self._pinged[slot.actor.get_node.remote()] = slot

    def _admit(self) -> None:
        for call in ray.wait(list(self._pinged), num_returns=len(self._pinged), timeout=0)[0]:
            slot = self._pinged.pop(call)
            try:
                slot.node = ray.get(call)
            except RayError as error:
                self._replace(slot, error)
            else:
                self.idle.append(slot)

    def _replace(self, slot: ActorSlot, error: RayError) -> None:
        # One that is only cut off would keep its CPU.
        ray.kill(slot.actor)
        self._slots.remove(slot)
        self._reason = str(error).strip().rpartition("\n")[2][:300]
        self._failed_starts += not slot.node
        if slot.node or self._failed_starts <= self.size * (_STARTS_A_WORKER - 1):
            self._start_worker()
