"""Who is asked, when `ask` returns, and how much work each client is given."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from unalike.aggregation import robust as guard
from unalike.core.federation import Member
from unalike.core.seeds import stream
from unalike.engine.plan import Plan
from unalike.engine.requests import ClientResult, Cutoff, Request, Transport
from unalike.engine.simulation.clock import NO_MEMORY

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
            robust = plan.experiment.uplink.robust
            while robust and usual < min(guard.needed(robust, usual), cohort):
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
    """`notes` are checkpointed: the server's steps, and each client's history."""

    def __init__(self, transport: Transport, notes: dict[str, Any]) -> None:
        self._transport, self._plan, self._notes = transport, transport.plan, notes
        self._settings = self._plan.experiment.schedule
        self._needs: dict[str, float] = notes.setdefault("needs", {})
        self._bears: dict[str, float] = notes.setdefault("bears", {})

    @property
    def step(self) -> int:
        return self._notes.get("step", 0)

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
        elif self._needs:
            aim = statistics.median_high(self._needs.values())
        shares = {key: aim / seconds for key, seconds in self._needs.items()}
        shares |= {key: min(most, shares.get(key, 1)) for key, most in self._bears.items()}
        return {int(key): max(share, _LEAST_EFFORT) for key, share in shares.items() if share < 1}

    def trips(
        self, question: Request, members: Sequence[Member], sizes: CohortSizes
    ) -> Iterator[ClientResult]:
        """Those that end before `ask` returns, in an order that does not depend on workers."""
        found: Iterable[ClientResult]
        if self._plan.schedule == "async":
            found = self._buffered(question, members, sizes)
        elif self._plan.schedule == "deadline":
            found = self._in_time(question, members, sizes)
        else:
            found = self._transport.gather(question, members, None)
        for trip in found:
            if self._settings.adapt:
                self._learn(trip, question.efforts.get(trip.member.number, 1.0))
            yield trip

    def _in_time(
        self, question: Request, members: Sequence[Member], sizes: CohortSizes
    ) -> list[ClientResult]:
        seconds = math.inf if self._settings.deadline is None else self._settings.deadline
        # A Poisson cohort may be larger than usual, and nobody's place may depend on another's.
        enough = len(members) if self._plan.experiment.uplink.level == "client" else sizes.awaited
        cutoff = Cutoff(seconds, min(sizes.least, len(members)), min(enough, len(members)))
        trips = list(self._transport.gather(question, members, cutoff))
        if len(usable := [trip for trip in trips if trip.usable]) < cutoff.quorum:
            for trip in usable:
                trip.lost = NO_QUORUM
        return trips

    def _buffered(
        self, question: Request, members: Sequence[Member], sizes: CohortSizes
    ) -> list[ClientResult]:
        transport, settings = self._transport, self._settings
        flying = transport.in_flight
        idle = transport.online([m for m in members if m.number not in flying], question.tick)
        places = max(sizes.asked - len(flying), 0)
        transport.launch(question, self.sample(idle, places, question.round, question.tick))
        power = _STALENESS if settings.staleness is None else settings.staleness
        trips, usable = [], 0
        while usable < sizes.awaited and (trip := transport.land()) is not None:
            trip.staleness = self.step - trip.step
            trip.discount = (1 + trip.staleness) ** -power
            if settings.max_staleness is not None and trip.usable:
                trip.late = trip.staleness > settings.max_staleness
            trips.append(trip)
            usable += trip.usable
        self._notes["step"] = self.step + bool(usable)
        return sorted(trips, key=lambda trip: (-trip.member.rows, trip.member.number))

    def _learn(self, trip: ClientResult, effort: float) -> None:
        """How long the whole work would take this client, and how much of a model it can hold."""
        key = str(trip.member.number)
        if trip.lost == NO_MEMORY and self._settings.adapt == "width":
            self._bears[key] = trip.outcome.share / 2
        elif trip.seconds and trip.outcome.work and trip.lost in (None, NO_QUORUM):
            whole = trip.seconds / trip.outcome.share
            self._needs[key] = (self._needs.get(key, whole) + whole) / 2
        elif trip.late and trip.seconds is None and self._settings.deadline:
            # All that is known of a real site is that it took longer.
            self._needs[key] = 2 * self._settings.deadline / effort
