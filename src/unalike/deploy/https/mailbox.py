"""Open tasks and their answers: where the engine's thread and the server's meet. Not durable."""

import math
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unalike.deploy.https.bodies import Body
from unalike.deploy.https.payloads import Head, Payload, PayloadHeader

Check = Callable[[Head, Body], None]

# Seconds: longer than any pause of a healthy site between two requests.
_LATELY = 5.0
_REMEMBERED = 64


class Refused(Exception):
    """Raised by a check. Its text goes to the site, and the task stays open."""


class SiteReply(NamedTuple):
    task: str
    site: str
    head: Head
    body: Body
    retries: int
    at: float


@dataclass
class Posted:
    id: str
    site: str
    parcel: Payload
    most: int
    check: Check | None
    fetches: int = 0


@dataclass
class Box:
    """One site's tasks, oldest first, and its traffic."""

    tasks: dict[str, Posted] = field(default_factory=dict)
    accepted: deque[tuple[str, PayloadHeader]] = field(
        default_factory=lambda: deque(maxlen=_REMEMBERED)
    )
    polls: set[Callable[[], None]] = field(default_factory=set)
    seen: float = -math.inf
    told: bool = False
    bytes_up: int = 0
    bytes_down: int = 0

    def touch(self) -> None:
        self.seen = time.monotonic()


class Mailbox:
    def __init__(self) -> None:
        self.lock = threading.Condition()
        self.facts: dict[str, Any] = {}
        self.finished = self.closed = False
        self._boxes: dict[str, Box] = defaultdict(Box)
        self._open: dict[str, Posted] = {}
        self._answers: dict[str, SiteReply] = {}
        self._fault: BaseException | None = None
        self._stirred = False

    def box(self, site: str) -> Box:
        with self.lock:
            return self._boxes[site]

    def present(self, site: str) -> bool:
        with self.lock:
            box = self._boxes[site]
            working = any(task.fetches for task in box.tasks.values())
            return working or bool(box.polls) or time.monotonic() - box.seen < _LATELY

    def post(self, site: str, parcel: Payload, most: int, check: Check | None) -> str:
        task = Posted(secrets.token_hex(16), site, parcel, most, check)
        with self.lock:
            self._open[task.id] = self._boxes[site].tasks[task.id] = task
            self._wake(site)
        return task.id

    def withdraw(self, task: str) -> None:
        with self.lock:
            if posted := self._open.pop(task, None):
                del self._boxes[posted.site].tasks[task]

    def pending(self, task: str) -> bool:
        with self.lock:
            return task in self._open or task in self._answers

    def oldest(self, site: str) -> Posted | None:
        with self.lock:
            return next(iter(self._boxes[site].tasks.values()), None)

    def accept(self, task: Posted, reply: Payload, retries: int) -> None:
        with self.lock:
            self.withdraw(task.id)
            self._boxes[task.site].accepted.append((task.id, reply.label))
            retries += max(task.fetches - 1, 0)
            self._answers[task.id] = SiteReply(
                task.id, task.site, reply.head, reply.body, retries, time.monotonic()
            )
            self.lock.notify_all()

    def repeats(self, site: str, task: str, label: PayloadHeader) -> bool:
        """Whether this very reply was accepted before."""
        with self.lock:
            repeated = (task, label) in self._boxes[site].accepted
            if repeated and (answer := self._answers.get(task)):
                self._answers[task] = answer._replace(retries=answer.retries + 1)
            return repeated

    def collect(self, timeout: float) -> list[SiteReply]:
        with self.lock:
            self._wait(lambda: bool(self._answers or self._stirred), timeout)
            answers, self._answers, self._stirred = list(self._answers.values()), {}, False
            return answers

    def stir(self, leaver: str | None) -> None:
        """The roster changed."""
        with self.lock:
            if leaver is not None:
                for task in list(self._boxes[leaver].tasks):
                    self.withdraw(task)
                self._wake(leaver)
            self._stirred = True
            self.lock.notify_all()

    def fail(self, fault: BaseException) -> None:
        """Hand a fault of the server's thread to the engine's."""
        with self.lock:
            self._fault = self._fault or fault
            self.lock.notify_all()

    def finish(self, active: Callable[[], list[str]], patience: float) -> None:
        with self.lock:
            self.finished = True
            self._wake(*self._boxes)
            self._wait(lambda: all(self._boxes[site].told for site in active()), patience)

    def tell(self, site: str) -> None:
        with self.lock:
            self._boxes[site].told = True
            self.lock.notify_all()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for task in list(self._open):
                self.withdraw(task)
            self._wake(*self._boxes)

    def _wait(self, ready: Callable[[], bool], timeout: float) -> None:
        self.lock.wait_for(lambda: self._fault or ready(), min(timeout, threading.TIMEOUT_MAX))
        if fault := self._fault:
            self._fault = None
            raise fault

    def _wake(self, *sites: str) -> None:
        for site in sites:
            for wake in self._boxes[site].polls:
                wake()
