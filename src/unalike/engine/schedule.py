"""Who is asked, when `ask` returns, and how much work each client is given."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from unalike.aggregation import robust
from unalike.core.method import Member
from unalike.core.seeds import stream
from unalike.engine.plan import Plan
from unalike.engine.requests import NO_MEMORY
from unalike.engine.transport import ClientResult, Cutoff, Question, Transport

NO_QUORUM = "too few replies came for schedule.quorum"

_QUORUM, _STALENESS, _MOST_BUFFERED = 0.5, 0.5, 10
_MARGIN, _LEAST_EFFORT = 0.8, 0.01


@dataclass(frozen=True)
class CohortSizes:
    """Clients: in a `cohort`; `asked` at a time; `awaited` for a step; the `least` for one."""

    cohort: int
    asked: int
    awaited: int
    least: int

    @classmethod
    def of(cls, plan: Plan, count: int) -> "CohortSizes":
        settings = plan.experiment.schedule
        cohort = max(1, int(settings.fraction * count + 0.5))
        if plan.schedule == "async":
            usual = plan.method.default_schedule.buffer or min(-(-cohort // 4), _MOST_BUFFERED)
            if plan.experiment.uplink.secure is True:
                usual = max(usual, plan.experiment.uplink.fewest)
            rule = plan.experiment.uplink.robust
            while rule and usual < min(robust.count_needed(rule, usual), cohort):
                usual += 1
            return cls(cohort, cohort, min(settings.buffer or usual, cohort), 0)
        if plan.schedule == "sync":
            return cls(cohort, cohort, cohort, 0)
        asked = min(count, math.ceil(cohort * (settings.overselect or 1) - 1e-9))
        quorum = _QUORUM if settings.quorum is None else settings.quorum
        least = 0 if plan.experiment.uplink.level == "client" else math.ceil(quorum * cohort - 1e-9)
        waits = settings.deadline is not None or asked > cohort
        return cls(cohort, asked, cohort if waits else max(least, 1), least)

    @property
    def steps(self) -> int:
        """Under `async`, a round is as many steps as take a cohort's worth of replies."""
        return -(-self.cohort // self.awaited)


class Schedule:
    """`saved` is checkpointed: the server's steps, and what is known of each client's pace."""

    def __init__(self, transport: Transport, saved: dict[str, Any]) -> None:
        self._transport, self._plan, self._saved = transport, transport.plan, saved
        self._settings = self._plan.experiment.schedule
        self._seconds: dict[str, float] = saved.setdefault("needs", {})
        self._widths: dict[str, float] = saved.setdefault("bears", {})

    @property
    def step(self) -> int:
        return self._saved.get("step", 0)

    def sample(self, online: Sequence[Member], count: int, *key: int) -> Sequence[Member]:
        if count >= len(online):
            return online
        draw = stream(self._plan.experiment.seed, "cohort", *key)
        return [online[i] for i in sorted(draw.choice(len(online), count, replace=False).tolist())]

    def efforts(self) -> dict[int, float]:
        """By client number, for those whose history calls for less than the whole work."""
        aim = math.inf
        if self._settings.deadline is not None:
            aim = _MARGIN * self._settings.deadline
        elif self._seconds:
            aim = statistics.median_high(self._seconds.values())
        shares = {key: aim / seconds for key, seconds in self._seconds.items()}
        shares |= {key: min(most, shares.get(key, 1)) for key, most in self._widths.items()}
        return {int(key): max(share, _LEAST_EFFORT) for key, share in shares.items() if share < 1}

    def gather(
        self, question: Question, members: Sequence[Member], sizes: CohortSizes
    ) -> Iterator[ClientResult]:
        """Those that end before `ask` returns, in an order that does not depend on workers."""
        found: Iterable[ClientResult]
        if self._plan.schedule == "async":
            found = self._gather_buffered(question, members, sizes)
        elif self._plan.schedule == "deadline":
            found = self._gather_in_time(question, members, sizes)
        else:
            found = self._transport.gather(question, members, None)
        for result in found:
            if self._settings.adapt:
                self._learn(result, question.efforts.get(result.member.number, 1.0))
            yield result

    def _gather_in_time(
        self, question: Question, members: Sequence[Member], sizes: CohortSizes
    ) -> list[ClientResult]:
        seconds = math.inf if self._settings.deadline is None else self._settings.deadline
        # A Poisson cohort may be larger than usual, and nobody's place may depend on another's.
        enough = len(members) if self._plan.experiment.uplink.level == "client" else sizes.awaited
        cutoff = Cutoff(seconds, min(sizes.least, len(members)), min(enough, len(members)))
        results = list(self._transport.gather(question, members, cutoff))
        if len(usable := [result for result in results if result.usable]) < cutoff.quorum:
            for result in usable:
                result.lost = NO_QUORUM
        return results

    def _gather_buffered(
        self, question: Question, members: Sequence[Member], sizes: CohortSizes
    ) -> list[ClientResult]:
        transport, settings = self._transport, self._settings
        flying = transport.in_flight
        idle = transport.online([m for m in members if m.number not in flying], question.tick)
        places = max(sizes.asked - len(flying), 0)
        transport.launch(question, self.sample(idle, places, question.round, question.tick))
        power = _STALENESS if settings.staleness is None else settings.staleness
        results, usable = [], 0
        while usable < sizes.awaited and (result := transport.land()) is not None:
            result.staleness = self.step - result.step
            result.discount = (1 + result.staleness) ** -power
            if settings.max_staleness is not None and result.usable:
                result.late = result.staleness > settings.max_staleness
            results.append(result)
            usable += result.usable
        self._saved["step"] = self.step + bool(usable)
        return sorted(results, key=lambda result: (-result.member.rows, result.member.number))

    def _learn(self, result: ClientResult, effort: float) -> None:
        """How long the whole work would take this client, and how much of a model it can hold."""
        key = str(result.member.number)
        if result.lost == NO_MEMORY and self._settings.adapt == "width":
            self._widths[key] = result.reply.share / 2
        elif result.seconds and result.reply.work and result.lost in (None, NO_QUORUM):
            whole = result.seconds / result.reply.share
            self._seconds[key] = (self._seconds.get(key, whole) + whole) / 2
        elif result.late and result.seconds is None and self._settings.deadline:
            # All that is known of a real site is that it took longer.
            self._seconds[key] = 2 * self._settings.deadline / effort
