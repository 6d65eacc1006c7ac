"""The actors of one run: started, replaced when lost, and stopped."""

import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from unalike.core.errors import InputError
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.executors.processes import WorkerLost
from unalike.engine.executors.ray import scratch
from unalike.engine.executors.ray.worker import Worker, as_arrays

_SECONDS_WITHOUT_WORKERS = 120.0
_SECONDS_FOR_STRAGGLERS = 10.0
_SECONDS_TO_TIDY = 20.0
_STARTS_A_WORKER = 3


@dataclass(eq=False)
class ActorSlot:
    """An actor, its node once it has started, and the settings whose code it holds."""

    actor: Any
    node: str = ""
    settings: str = ""


class ActorPool:
    """A worker is idle, or has yet to answer a call to show that it lives, or is the caller's."""

    def __init__(self, host: ClientRuntime, most: int, cuda: bool) -> None:
        resources = ray.cluster_resources()
        needs = ["CPU", "GPU"] if cuda else ["CPU"]
        for need in needs:
            if resources.get(need, 0) < 1:
                raise InputError(
                    f"The Ray cluster has no {need}. Add a node that has one"
                    + (', or set engine.device = "cpu".' if need == "GPU" else ".")
                )
        self.size = min(most, *(int(resources[need]) for need in needs))
        self.idle: list[ActorSlot] = []
        self._called: dict[Any, ActorSlot] = {}
        self._hands: list[ActorSlot] = []
        self._nodes: set[str] = set()
        self._run = uuid.uuid4().hex[:16]
        self._failed_starts, self._reason = 0, "none has found room"
        self._arguments = ray.put(as_arrays(host.rows)), ray.put(host.encoding), self._run, cuda
        kind: Any = ray.remote(Worker)
        self._kind = kind.options(num_cpus=1, num_gpus=int(cuda), scheduling_strategy="SPREAD")

    def start(self) -> None:
        """Wait for one worker, and briefly for the rest. Those that come later join then."""
        for _ in range(self.size):
            self._hire()
        self.wait([])
        ray.wait(list(self._called), num_returns=len(self._called), timeout=_SECONDS_FOR_STRAGGLERS)
        self._admit()

    def wait(self, running: list[Any]) -> Any:
        """One of the `running` calls that has ended, or None if a worker has become idle."""
        deadline, idle = time.monotonic() + _SECONDS_WITHOUT_WORKERS, len(self.idle)
        while len(self.idle) == idle:
            if not running and (not self._called or time.monotonic() > deadline):
                raise WorkerLost(
                    f"No Ray worker is left ({self._reason}). See that the cluster has a free "
                    "node with unalike installed."
                )
            ended, _ = ray.wait([*self._called, *running], timeout=1.0)
            if ended and ended[0] not in self._called:
                return ended[0]
            self._admit()
        return None

    def lose(self, hand: ActorSlot, error: RayError) -> None:
        """Replace a worker. The idle ones may have gone with it, so each must answer first."""
        self._replace(hand, error)
        while self.idle:
            self._call(self.idle.pop())

    def close(self) -> None:
        self._admit(replacing=False)
        for hand in self._hands:
            ray.kill(hand.actor)
        release: Any = ray.remote(scratch.release)
        tidying = [
            release.options(
                num_cpus=0,
                max_retries=0,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
            ).remote(f"{self._run}-{node}")
            for node in self._nodes
        ]
        ray.wait(tidying, num_returns=len(tidying), timeout=_SECONDS_TO_TIDY)
        for call in tidying:
            # A node that is gone cannot be tidied. Its next run does that.
            with suppress(RayError):
                ray.get(call, timeout=0)

    def _hire(self) -> None:
        """Ray holds the actor back until some node has room, which may be one that joins later."""
        self._hands.append(ActorSlot(self._kind.remote(*self._arguments)))
        self._call(self._hands[-1])

    def _call(self, hand: ActorSlot) -> None:
        self._called[hand.actor.node.remote()] = hand

    def _admit(self, replacing: bool = True) -> None:
        for call in ray.wait(list(self._called), num_returns=len(self._called), timeout=0)[0]:
            hand = self._called.pop(call)
            try:
                hand.node = ray.get(call)
            except RayError as error:
                if replacing:
                    self._replace(hand, error)
            else:
                self._nodes.add(hand.node)
                self.idle.append(hand)

    def _replace(self, hand: ActorSlot, error: RayError) -> None:
        # One that is only cut off would keep its CPU.
        ray.kill(hand.actor)
        self._hands.remove(hand)
        self._reason = str(error).strip().rpartition("\n")[2][:300]
        self._failed_starts += not hand.node
        if hand.node or self._failed_starts <= self.size * (_STARTS_A_WORKER - 1):
            self._hire()
