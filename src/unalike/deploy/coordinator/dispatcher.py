"""The coordinator's tasks: post them, check what comes back, and wait as long as is right."""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Protocol

from unalike.config.experiment import Experiment
from unalike.core.errors import InputError, listed
from unalike.core.messages import Message, pieces
from unalike.deploy.coordinator.replies import load_body
from unalike.deploy.https.mailbox import Check, Refused, SiteReply
from unalike.deploy.https.payloads import Body
from unalike.deploy.protocol.tasks import WireModel, parse_head
from unalike.study.progress import Progress

Vet = Callable[[Mapping[str, Any], Message], object]
"""Raises Refused or InputError for a reply that must change nothing."""
Over = Callable[[Mapping[str, SiteReply], float], bool]
"""From the answers so far and the seconds waited, whether to stop waiting for the rest."""

_SECONDS_A_LOOK, _SECONDS_A_WORD = 0.25, 10.0
# After a restart, this is how long a site may take to find the coordinator again.
_RETURN = 20.0
_LARGE = 1 << 24


def expect(model: type[WireModel]) -> Vet:
    """A check of the reply's head alone."""
    return lambda head, _: parse_head(model, head)


class TaskQueue(Protocol):
    """What carries tasks: `TaskServer`, whose methods say what these do, or `FlowerQueue`."""

    spool: Path

    @property
    def active(self) -> list[str]: ...

    def present(self, site: str) -> bool: ...

    def post(
        self,
        site: str,
        head: dict[str, Any],
        body: Body | None = None,
        *,
        most: int,
        check: Check | None = None,
    ) -> str: ...

    def collect(self, timeout: float) -> list[SiteReply]: ...

    def pending(self, task: str) -> bool: ...

    def withdraw(self, task: str) -> None: ...

    def show(self, **facts: Any) -> None: ...


class TaskDispatcher:
    """A `strict` one waits for every site. Another gives up on one after `patience` seconds."""

    def __init__(
        self, queue: TaskQueue, experiment: Experiment, strict: bool, progress: Progress
    ) -> None:
        self.queue, self.strict, self.progress = queue, strict, progress
        self.experiment = experiment
        self.patience = max(3 * (experiment.schedule.deadline or 20), 10)
        self._open: set[str] = set()
        self._answers: dict[str, SiteReply] = {}
        self._started = time.monotonic()
        # Large replies are checked one at a time, so that memory does not grow with the sites.
        self._turn = threading.Lock()

    def make_body(self, message: Message) -> Body:
        return Body.of(pieces(message), self.queue.spool)

    def send(
        self, site: str, head: dict[str, Any], vet: Vet, body: Body | None = None, most: int = 0
    ) -> str:
        """Open a task, and return its id. Its reply's body may have `most` bytes."""

        def check(reply: dict[str, Any], content: Body) -> None:
            try:
                with self._turn if content.size > _LARGE else nullcontext():
                    vet(reply, load_body(content))
            except InputError as error:
                raise Refused(str(error)) from None

        task = self.queue.post(site, head, body, most=most, check=check)
        self._open.add(task)
        return task

    def collect(self, seconds: float = _SECONDS_A_LOOK) -> None:
        self._answers |= {a.task: a for a in self.queue.collect(seconds) if a.task in self._open}

    def take_answer(self, task: str) -> SiteReply | None:
        """It is given once."""
        if task in self._answers:
            self._open.discard(task)
        return self._answers.pop(task, None)

    def arrival(self, task: str) -> float:
        return self._answers[task].at if task in self._answers else math.inf

    def is_void(self, task: str) -> bool:
        """Whether its site was dropped or revoked before it answered."""
        return task not in self._answers and not self.queue.pending(task)

    def withdraw(self, task: str) -> None:
        self.queue.withdraw(task)
        self._open.discard(task)
        self._answers.pop(task, None)

    def withdraw_all(self) -> None:
        for task in list(self._open):
            self.withdraw(task)

    def wait(self, tasks: Mapping[str, str], over: Over | None = None) -> dict[str, SiteReply]:
        """The answers by site, of the tasks by site. Those that have none are withdrawn."""
        left, answers = dict(tasks), dict[str, SiteReply]()
        sites, swept = {task: site for site, task in tasks.items()}, -math.inf
        for seconds in self.watch(left):
            for task in [task for task in self._answers if task in sites]:
                answers[sites[task]] = self._answers.pop(task)
                self._open.discard(left.pop(sites[task]))
            # A look at every site after every answer would cost the square of their number.
            if sweeps := seconds >= swept + _SECONDS_A_LOOK:
                active, swept = set(self.queue.active), seconds
                for site in [s for s, t in left.items() if s not in active or self.is_void(t)]:
                    self.withdraw(left.pop(site))
            if not left or (
                over(answers, seconds) if over else sweeps and self._gives_up(left, seconds)
            ):
                break
        for task in left.values():
            self.withdraw(task)
        return answers

    def wait_patiently(self, tasks: Mapping[str, str], least: float) -> dict[str, SiteReply]:
        """For a task that may take long: `least` seconds, also for a site that seems gone."""
        patience = math.inf if self.strict else max(self.patience, least)
        return self.wait(tasks, lambda _, seconds: seconds > patience)

    def watch(self, awaited: Collection[str], words: str = "") -> Iterator[float]:
        """The seconds so far, whenever something may have changed. It names those `awaited`.

        `words` replace what it says of a long wait.
        """
        start, said, shown = time.monotonic(), _SECONDS_A_WORD, 0.0
        try:
            while True:
                yield (seconds := time.monotonic() - start)
                if seconds > shown + 1:
                    self.queue.show(waiting=list(awaited))
                    shown = seconds
                if seconds > said:
                    self.progress.say(
                        words
                        or f"Waiting for {listed(awaited) or 'a site'}. To go on without one: "
                        "unalike drop DIR NAME"
                    )
                    said *= 4
                self.collect()
        finally:
            if shown:
                self.queue.show(waiting=[])

    def _gives_up(self, left: Collection[str], seconds: float) -> bool:
        if self.strict:
            return False
        settled = time.monotonic() - self._started > _RETURN
        return seconds > self.patience or (settled and not any(map(self.queue.present, left)))
