"""Open tasks and their replies: where the engine's thread and the server's meet. Not durable."""

import json
import math
import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unalike.deploy.https.invites import RosterEntry
from unalike.deploy.https.payloads import EMPTY, SILENCE, Body, Head, Payload, PayloadHeader

Check = Callable[[Head, Body], None]

# Seconds: longer than any pause of a healthy site between two requests.
_LATELY = 5.0
_NO_FACTS = {"stage": None, "round": None, "rounds": None, "waiting": (), "score": None}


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
class OpenTask:
    id: str
    site: str
    payload: Payload
    most: int
    check: Check | None
    fetches: int = 0


@dataclass
class SiteQueue:
    """One site's tasks, oldest first, and its traffic. `polls` wake its waiting requests.

    `seen` is the time of the last exchange, and `heard` that of the site's last own act.
    """

    tasks: dict[str, OpenTask] = field(default_factory=dict)
    accepted: deque[tuple[str, PayloadHeader]] = field(default_factory=lambda: deque(maxlen=64))
    polls: set[Callable[[], object]] = field(default_factory=set)
    seen: float = -math.inf
    heard: float = -math.inf
    knows_end: bool = False
    bytes_up: int = 0
    bytes_down: int = 0

    def touch(self, heard: bool = True) -> None:
        """The end of a poll is not `heard`, since a site that has frozen lets it end too."""
        self.seen = time.monotonic()
        if heard:
            self.heard = self.seen


class Mailbox:
    """The engine posts tasks and collects replies. The routes serve each site's `queue`."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self._facts: dict[str, Any] = {}
        self.finished = self.closed = False
        self._queues: dict[str, SiteQueue] = defaultdict(SiteQueue)
        self._open: dict[str, OpenTask] = {}
        self._replies: dict[str, SiteReply] = {}
        self._fault: BaseException | None = None
        self._roster_changed = False

    def queue(self, site: str) -> SiteQueue:
        with self.lock:
            return self._queues[site]

    def present(self, site: str) -> bool:
        """Whether the site is polling, was in touch lately, or has fetched a task that is open."""
        with self.lock:
            queue = self._queues[site]
            working = any(task.fetches for task in queue.tasks.values())
            return working or bool(queue.polls) or time.monotonic() - queue.seen < _LATELY

    def post(
        self,
        site: str,
        head: Head,
        body: Body | None = None,
        *,
        most: int,
        check: Check | None = None,
    ) -> str:
        """Open a task, and return its id.

        A reply's body may have `most` bytes. `check` sees a reply before it is accepted, in a
        thread of its own and perhaps more than once, and may raise Refused.
        """
        task = OpenTask(secrets.token_hex(16), site, Payload.of(head, body or EMPTY), most, check)
        with self.lock:
            self._open[task.id] = self._queues[site].tasks[task.id] = task
            self._wake(site)
        return task.id

    def collect(self, timeout: float) -> list[SiteReply]:
        """The replies not yet collected, once there is one, the roster changes, or time is up.

        Raises what the server's thread met meanwhile, such as a full disk.
        """
        with self.lock:
            self._wait(lambda: bool(self._replies or self._roster_changed), timeout)
            replies, self._replies, self._roster_changed = self._replies, {}, False
            return list(replies.values())

    def pending(self, task: str) -> bool:
        """Whether `collect` may still bring a reply to the task.

        A site can be dropped and return between two looks at the roster, without its tasks.
        """
        with self.lock:
            return task in self._open or task in self._replies

    def withdraw(self, task: str) -> None:
        """Later replies are stale. One that was accepted already is still collected."""
        with self.lock:
            if posted := self._open.pop(task, None):
                del self._queues[posted.site].tasks[task]

    def show(self, **facts: Any) -> None:
        """Set facts of the status: stage, round, rounds, waiting, score, and the certificate's."""
        # A copy, which fails here and not in the server's thread if it is not JSON.
        facts = json.loads(json.dumps(facts, default=float), parse_constant=lambda _: None)
        with self.lock:
            self._facts |= facts

    def describe(self, roster: Mapping[str, RosterEntry]) -> dict[str, Any]:
        """The status, with a row for each site of the roster."""
        with self.lock:
            sites = [self._describe_site(name, entry.state) for name, entry in roster.items()]
            return _NO_FACTS | self._facts | {"finished": self.finished, "sites": sites}

    def accept(self, task: OpenTask, reply: Payload, retries: int) -> None:
        with self.lock:
            self.withdraw(task.id)
            self._queues[task.site].accepted.append((task.id, reply.header))
            retries += max(task.fetches - 1, 0)
            self._replies[task.id] = SiteReply(
                task.id, task.site, reply.head, reply.body, retries, time.monotonic()
            )
            self.lock.notify_all()

    def count_repeat(self, site: str, task: str, header: PayloadHeader) -> bool:
        """Whether this very reply was accepted before. If so, it counts as a retry."""
        with self.lock:
            repeated = (task, header) in self._queues[site].accepted
            if repeated and (reply := self._replies.get(task)):
                self._replies[task] = reply._replace(retries=reply.retries + 1)
            return repeated

    def notice_change(self, leaver: str | None) -> None:
        """The roster has changed. A site that has left loses its tasks."""
        with self.lock:
            if leaver is not None:
                for task in list(self._queues[leaver].tasks):
                    self.withdraw(task)
                self._wake(leaver)
            self._roster_changed = True
            self.lock.notify_all()

    def fail(self, fault: BaseException) -> None:
        """Hand a fault of the server's thread to the engine's."""
        with self.lock:
            self._fault = self._fault or fault
            self.lock.notify_all()

    def close(self) -> None:
        with self.lock:
            self.closed = True
            for task in list(self._open):
                self.withdraw(task)
            self._wake(*self._queues)

    def _describe_site(self, name: str, state: str) -> dict[str, Any]:
        queue = self._queues[name]
        silent = 0.0 if queue.polls else round(time.monotonic() - queue.heard, 1)
        return {
            "name": name,
            "state": state,
            "present": self.present(name) and silent < SILENCE,
            "tasks": len(queue.tasks),
            "silent_seconds": silent if math.isfinite(silent) else None,
            "bytes_up": queue.bytes_up,
            "bytes_down": queue.bytes_down,
        }

    def _wait(self, ready: Callable[[], bool], timeout: float) -> None:
        self.lock.wait_for(lambda: self._fault or ready(), min(timeout, threading.TIMEOUT_MAX))
        if fault := self._fault:
            self._fault = None
            raise fault

    def _wake(self, *sites: str) -> None:
        for site in sites:
            for wake in self._queues[site].polls:
                wake()
