"""The round loop, with a checkpoint after every round. It is the same for every method."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

from unalike.config.experiment import Experiment
from unalike.core.messages import Message
from unalike.engine.batches import NO_ROWS_YET, NOT_FINITE, SPENT
from unalike.engine.requests import Backend, FinalPredictions
from unalike.engine.server import diagnostics
from unalike.engine.server.coordinator import Coordinator, Validation
from unalike.engine.server.own_rounds import OwnRounds
from unalike.engine.server.round_record import RoundRecord
from unalike.engine.server.schedule import NO_QUORUM
from unalike.engine.server.stopping import StoppingRule, has_collapsed, merit, raised
from unalike.engine.storage.files import damaged, flush, read_checked_json, write_checked_json
from unalike.engine.storage.journal import Journal
from unalike.engine.storage.state_store import StateStore, StorePosition, read_file, write_file

# Once this many clients in a row, or all of them, have failed, the settings are at fault.
_FAILURES_TO_STOP = 10

CHECKPOINT = "checkpoint.json"

Watch = Callable[[int, int, Validation | None], None]


@dataclass
class Checkpoint:
    """`kept` is the best round so far, and `improved` the last that raised the `benchmark`.

    `epsilon` is the most that anyone has spent. `notes` are the coordinator's. `log` is the log's
    path from the checkpoint's folder. `collapsed` is the round since which the models have been
    far worse than at their `peak`, which is `best` unless the last round must be kept.
    """

    round: int = 0
    kept: int = 0
    best: Validation | None = None
    peak: Validation | None = None
    improved: int = 0
    benchmark: Validation | None = None
    failing: list[str] = field(default_factory=list)
    diverged: bool = False
    collapsed: int | None = None
    out_of_time: bool = False
    out_of_budget: bool = False
    epsilon: float = 0.0
    log: str | None = None
    log_size: int = 0
    log_crc: int = 0
    mirrored: bool = False
    store: StorePosition = field(default_factory=StorePosition)
    own: OwnRounds = field(default_factory=OwnRounds)

    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def stopped(self) -> bool:
        return self.diverged or self.out_of_time or self.out_of_budget

    def plain(self) -> dict[str, Any]:
        return {key: vars(v) if is_dataclass(v) else v for key, v in vars(self).items()}

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        if not (path := folder / CHECKPOINT).exists():
            return cls()
        fields = read_checked_json(path)
        try:
            for key in ("best", "peak", "benchmark"):
                fields[key] = fields.get(key) and Validation(**fields[key])
            fields["store"] = StorePosition(**fields["store"])
            fields["own"] = OwnRounds(**fields["own"])
            return cls(**fields)
        except (KeyError, TypeError) as error:
            raise damaged(path) from error


class Training:
    """One method's rounds, in one folder. Made again on that folder, it goes on where it was."""

    def __init__(self, experiment: Experiment, backend: Backend, folder: Path, log: Path) -> None:
        self.folder, self._durable = folder, backend.real
        self.checkpoint = at = Checkpoint.read(folder)
        at.log = Path(os.path.relpath(log, folder)).as_posix()
        at.mirrored = experiment.downlink.compress is not None
        self._store = StateStore(folder / "clients", at.store, at.own.versions, at.mirrored)
        self.coordinator = Coordinator(experiment, backend, self._store, folder, at.notes)
        self.log = Journal(log, at.log_size)
        self._plan = self.coordinator.plan

    def run(self, horizon: StoppingRule, watch: Watch = lambda *_: None) -> None:
        """Train to the horizon. `watch` is told the round, the expected last one, and the best."""
        at, coordinator, schedule = (
            self.checkpoint,
            self.coordinator,
            self._plan.experiment.schedule,
        )
        state, clock = self.state(at.round), time.perf_counter()
        deadline = clock + (math.inf if horizon.seconds is None else horizon.seconds)
        watch(at.round, horizon.end(at.improved), at.best)
        while at.round < horizon.end(at.improved) and not self._stopped():
            outdated = {at.round, at.kept}
            at.round += 1
            coordinator.begin(at.round)
            glimpsed = horizon.glimpsed and diagnostics.due(at.round)
            coordinator.drift = drift = (
                diagnostics.Drift(len(coordinator.cohort) or 1) if glimpsed else None
            )
            for _ in range(coordinator.sizes.steps if self._plan.schedule == "async" else 1):
                state = self._plan.method.round(coordinator, state)
            record = self._record(coordinator.tally)
            last = at.round == horizon.end(at.improved) or self._stopped()
            at.out_of_time = not last and time.perf_counter() > deadline
            last = last or at.out_of_time
            if drift is not None:
                record |= coordinator.glimpse(state) | {"drift": drift.plain()}
            periods = self._plan.periods
            spacings = schedule.evaluate_every, periods.rounds if periods else 0
            scored = last or any(_due(at.round, every) for every in spacings)
            if scored and coordinator.validates:
                record |= self._validate(state, horizon)
            if _due(at.round, schedule.test_every):
                record["test"] = coordinator.test(state)
            if scored and periods and horizon.followed:
                record |= coordinator.follow(state)
            if at.best is None or self._plan.keeps_last:
                at.kept = at.round
            write_file(self._server_file(at.round), state)
            # The few steps after this line count toward the next round's time.
            now = time.perf_counter()
            self.log.append({"round": at.round, "seconds": round(now - clock, 6)} | record)
            clock = now
            self._save(outdated)
            watch(at.round, horizon.end(at.improved), at.best)
        if at.out_of_budget and at.best is None and coordinator.validates:
            # A crash undid the round that was to be the last, and so to be scored.
            self._validate(state, horizon)
            self._save(set())

    def _stopped(self) -> bool:
        """Rounds that a crash undid were paid for, so a budget may end before the horizon."""
        at, noise = self.checkpoint, self.coordinator.noise
        if noise is not None:
            at.epsilon = noise.budget.spent
            at.out_of_budget = not noise.budget.affords(noise.release)
        return at.stopped

    def _save(self, outdated: set[int]) -> None:
        at = self.checkpoint
        at.log_size, at.log_crc, at.store = self.log.size, self.log.crc, self._store.mark
        if self._durable:
            flush([self.log.path, self._server_file(at.round), *self._store.fresh()])
        write_checked_json(self.folder / CHECKPOINT, at.plain(), self._durable)
        self._store.sweep(at.own.versions)
        self.coordinator.transport.sweep()
        for old in outdated - {0, at.kept}:
            self._server_file(old).unlink()

    def deliver(self, models: Path | None) -> list[FinalPredictions]:
        """From the kept round, by client number. The models are stored in the folder `models`."""
        at, state = self.checkpoint, self.state(self.checkpoint.kept)
        found = self.coordinator.deliver(at.kept, state, at.own.departures, models)
        if not (at.own.departures or self.coordinator.sites_keep_own_rounds):
            return found
        # A client's own round was picked by its validation rows, so they would flatter it.
        common = self.coordinator.deliver(at.kept, state, {}, None)
        return [own._replace(validated=fair.validated) for own, fair in zip(found, common)]

    def state(self, round: int) -> Message:
        """The server's state after the latest round, or the kept one."""
        if round == 0:
            return self._plan.method.init(self.coordinator)
        return read_file(self._server_file(round))

    def _server_file(self, round: int) -> Path:
        return self.folder / f"server.{round}.safetensors"

    def _record(self, tally: RoundRecord) -> dict[str, Any]:
        at, coordinator, record = self.checkpoint, self.coordinator, tally.plain()
        if (now := coordinator.transport.now) is not None:
            record["clock"] = round(now, 6)
        if self._plan.experiment.uplink.privacy:
            spent = [own.get("epsilon", 0) for own in tally.figures.values()]
            at.epsilon = max(
                at.epsilon, *spent, coordinator.noise.budget.spent if coordinator.noise else 0
            )
            record["epsilon"] = at.epsilon
        if coordinator.noise:
            record["clip"] = coordinator.noise.last_clip
            note = f"The round released noise alone: {tally.void}."
            return record | ({"note": note} if tally.void else {})
        if tally.answered:
            at.failing = []
            return record
        if set(tally.screened.values()) == {NO_ROWS_YET}:
            return record | {"note": "No client that answered had rows yet."}
        void = tally.void or (NO_QUORUM if NO_QUORUM in tally.lost.values() else None)
        # A sum that is short because every client failed, or is spent, must still end the run.
        unfit = set(tally.screened.values()) <= {SPENT, NOT_FINITE}
        if void and not (unfit and 0 < len(tally.screened) == len(tally.bytes)):
            return record | {"note": f"The model stays as it was: {void}."}
        at.failing = sorted({*at.failing, *tally.screened})
        untried = len(coordinator.trainees) - len(at.failing)
        if set(tally.screened.values()) == {SPENT}:
            at.out_of_budget = untried <= 0
        elif tally.screened:
            # Where a method asks others than the cohort, another cohort would change nothing.
            sampled = any(member.name in tally.screened for member in coordinator.cohort)
            at.diverged = not sampled or untried <= 0 or len(at.failing) >= _FAILURES_TO_STOP
        return record | {"note": "No reply was usable, so the model stays as it was."}

    def _validate(self, state: Message, horizon: StoppingRule) -> dict[str, Any]:
        at, metric = self.checkpoint, self._plan.metric
        validation, readings, improved, tally = self.coordinator.validate(state)
        # Where data changes, a model that follows it does worse on the earlier rows.
        peak = None if self._plan.experiment.data.changes else at.peak
        fell = peak is not None and has_collapsed(validation, peak, metric, self._plan.task)
        if at.peak is None or merit(validation, metric) > merit(at.peak, metric):
            at.peak = validation
        at.collapsed = (at.collapsed or at.round) if fell else None
        if self._plan.keeps_last:
            at.best = validation
        elif at.best is None or merit(validation, metric) > merit(at.best, metric):
            at.best, at.kept = validation, at.round
            self._store.pin()
        benchmark = raised(at.benchmark or validation, validation, metric)
        if benchmark != at.benchmark:
            at.benchmark, at.improved = benchmark, at.round
        # Where data changes, a client's earlier rounds were scored on other rows than its last.
        readings = {} if self._plan.experiment.data.changes else readings
        improved |= at.own.note(readings, at.kept == at.round, self._store)
        if improved and horizon.awaits_each:
            at.improved = at.round
        up, down = tally.total()
        record = {"validation": asdict(validation) | {"bytes_up": up, "bytes_down": down}}
        return record | ({"collapsed": {"since": at.collapsed, "kept": at.kept}} if fell else {})


def _due(round: int, every: int) -> bool:
    return every > 0 and round % every == 0
