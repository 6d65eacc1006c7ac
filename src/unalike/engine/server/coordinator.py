"""The `Federation` that a method's server half is given, in a simulation and across real sites."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from unalike.aggregation.pipeline import Uplink
from unalike.aggregation.privacy.noisy_sum import NoisySum
from unalike.config.experiment import Experiment
from unalike.config.uplink import UplinkSettings
from unalike.core.best_round import Reading, reading_of
from unalike.core.channels import Channel, Inbox
from unalike.core.errors import InputError
from unalike.core.federation import Member
from unalike.core.messages import Message
from unalike.core.seeds import stream
from unalike.engine.batches import DELIVER, GLIMPSE, PERIODS, TEST, VALIDATE, is_the_methods
from unalike.engine.client import periods
from unalike.engine.client.row_selection import AT_SERVER
from unalike.engine.client.runtime import IMPROVED, VALIDATION
from unalike.engine.combinations import chance_of_failed_sum
from unalike.engine.requests import Backend, Census, FinalPredictions, Request
from unalike.engine.server import diagnostics
from unalike.engine.server.reduction import Reduction
from unalike.engine.server.round_record import RoundRecord
from unalike.engine.server.schedule import CohortSizes, Schedule
from unalike.engine.storage.state_store import StateStore

MessageFor = Callable[[Member], Message]


@dataclass(frozen=True)
class Validation:
    """Means over validation rows. `failed` counts the clients whose numbers were not finite."""

    score: float | None
    loss: float | None
    failed: int


class Coordinator:
    """`notes` are plain data, which is checkpointed with the training in `folder`."""

    def __init__(
        self,
        experiment: Experiment,
        backend: Backend,
        store: StateStore,
        folder: Path,
        notes: dict[str, Any],
    ) -> None:
        self.transport = backend.transport(
            experiment, store, folder, notes.setdefault("carrier", {})
        )
        self.plan, self.store, self._real = self.transport.plan, store, backend.real
        self._schedule = Schedule(self.transport, notes.setdefault("schedule", {}))
        self._masks_validation = backend.real and bool(self.plan.experiment.uplink.secure)
        self._receivers: set[str] = set()
        self._enrol(self.transport.census())
        self.noise: NoisySum | None = None
        if (privacy := experiment.uplink.privacy) and privacy.level == "client":
            rate, own = experiment.schedule.fraction, notes.setdefault("privacy", {})
            failing = chance_of_failed_sum(self.plan, len(self.trainees), backend.real)
            spend = folder / "spend.json"
            self.noise = NoisySum(privacy, rate, self.plan.rounds, spend, own, failing)
        self.cohort: Sequence[Member] = ()
        self.tally, self._efforts, self._asked = RoundRecord(), dict[int, float](), False
        self.drift: diagnostics.Drift | None = None
        self.round, self.min_count = (
            0,
            experiment.data.min_count if experiment.data.controlled else 1,
        )
        self.rng = stream(experiment.seed, "server", 0)

    def _enrol(self, census: Census) -> None:
        self._census, layouts, experiment = census, self.transport.layouts, self.plan.experiment
        self.layouts = list(layouts.values())
        # Under privacy, a count of rows is not released.
        rows = (census.train.clip(0, 1) if experiment.uplink.privacy else census.train).tolist()
        self.members = [
            Member(number, name, rows[number], layouts[self.plan.model_of(number, name)])
            for number, name in enumerate(census.names)
        ]
        absent = set(experiment.schedule.absent)
        self.trainees = [m for m in self.members if m.rows and m.name not in absent]
        present = [m for m in self.members if m.name not in absent]
        self.validates = bool(census.validation.any())
        self.validators = [m for m in present if census.validation[m.number]]
        if self.validates and not self.validators and experiment.schedule.evaluate_every:
            raise InputError(
                "Only the clients in schedule.absent have enough validation rows, and theirs may "
                "choose nothing. Give the others some, or set schedule.evaluate_every = 0."
            )
        if self.validators and self._masks_validation:
            # A site with too few rows adds zeros, so that the others are enough for a sum.
            self.validators = present
        self.weight = float(sum(map(self._weight_of, self.trainees)))
        self.sizes = CohortSizes.of(self.plan, len(self.trainees))
        self.pools = [
            Member(len(rows) + i, f"all rows, for {layout.model} ({i + 1})", sum(rows), layout)
            for i, layout in enumerate(self.layouts)
        ]
        self._deputies = [
            Member(AT_SERVER - i, f"the server, for {layout.model} ({i + 1})", 1, layout)
            for i, layout in enumerate(self.layouts)
        ]

    def begin(self, round: int) -> None:
        if (census := self.transport.census()) is not self._census:
            self._enrol(census)
        self.round, self.tally, self._asked = round, RoundRecord(), False
        self.rng = stream(self.plan.experiment.seed, "server", round)
        self._efforts, self.cohort = self._schedule.efforts(), self.trainees
        if self.plan.schedule == "async":
            return
        if self.noise is not None:
            self.cohort = [self.trainees[i] for i in self.noise.cohort(len(self.trainees))]
        online = self.transport.online(self.cohort, self.store.tick) if self.cohort else ()
        if len(online) < len(self.cohort):
            here = {member.number for member in online}
            self.tally.offline = dict.fromkeys(m.name for m in self.cohort if m.number not in here)
        asked = len(online) if self.noise else self.sizes.asked
        self.cohort = self._schedule.sample(online, asked, round)

    def effort(self, member: Member) -> float:
        narrowed = self.plan.experiment.schedule.adapt == "width"
        return self._efforts.get(member.number, 1.0) if narrowed else 1.0

    def ask(
        self,
        op: str,
        message_for: MessageFor,
        to: Sequence[Member] | None = None,
        additive: bool = False,
    ) -> Inbox:
        if self.noise is not None and (self._asked or to is not None):
            raise InputError(
                "The method chooses whom it asks, or asks twice in a round, and privacy for "
                'clients accounts for one question to a random cohort. Use level = "record".'
            )
        self._asked, settings, clip = (
            True,
            self.plan.experiment.uplink,
            self.noise.clip if self.noise else None,
        )
        self.store.tick += 1
        uplinks = {own: self.plan.uplink(op, own, self.store.tick, clip) for own in self.layouts}
        secure = any(uplink.channels for uplink in uplinks.values()) and settings.secure
        question = replace(
            self._question(op, self._compressing(message_for), uplinks),
            efforts=self._efforts,
            terms={} if clip is None else {"clip": clip},
            step=self._schedule.step,
            weight_of=self._weight_of if secure is True else None,
            additive=additive,
        )
        trips = self._schedule.trips(question, self.cohort if to is None else to, self.sizes)
        reduction = Reduction(question, self.store, self.tally, self._weight_of, self.drift)
        if secure is True:
            inbox = reduction.secure(trips, self.transport)
        elif secure:
            inbox = reduction.as_if_secure(trips, settings.fewest)
        elif settings.robust:
            inbox = reduction.robust(trips, settings.robust, self.sizes.awaited)
        else:
            inbox = reduction.plain(trips)
        self.tally.close(self.transport.now)
        self._refuse_receivers_only()
        if self.noise is None:
            return inbox
        declared = (uplink.declared for uplink in uplinks.values())
        return self.noise.noised(inbox, declared, len(self.trainees))

    def at_server(self, op: str, message_for: MessageFor) -> Inbox:
        self.store.tick += 1
        uplinks = {own: _plainly(self.plan.method.uploads(op, own)) for own in self.layouts}
        return self._direct(self._question(op, message_for, uplinks), self._deputies, RoundRecord())

    def validate(self, state: Message) -> tuple[Validation, dict[int, Reading], bool, RoundRecord]:
        """Each client scores its predictor on its own validation rows, and sends four sums.

        Under an independent method, each client's own reading comes too; or where sites mask it,
        whether any has improved. Masks would change no sum of a simulation, so it has none here.
        """
        tally, masked, independent = (
            RoundRecord(),
            self._masks_validation,
            self.plan.method.independent,
        )
        channel = replace(VALIDATION, reduce="each") if independent and not masked else VALIDATION
        channels = {"validation": channel} | (IMPROVED if independent and masked else {})
        question = self._scoring(VALIDATE, state, channels)
        question = replace(question, weight_of=(lambda _: 1.0) if masked else None)
        inbox = self._direct(question, self.validators, tally)
        replies, readings = inbox.each("validation"), {}
        for member in self.validators if replies else []:
            if member.name in replies and (own := replies[member.name]["sums"].tolist())[0]:
                readings[member.number] = reading_of(own, self.plan.metric.sign)
        totals = [reply["sums"] for reply in (*replies.values(), inbox.sum("validation")) if reply]
        rows, loss, scored, score = torch.stack(totals).sum(0).tolist() if totals else [0] * 4
        means = (score / scored if scored else None, loss / rows if rows else None)
        improved = bool(inbox.sum("improved").get("clients"))
        return Validation(*means, failed=len(tally.screened)), readings, improved, tally

    @property
    def sites_keep_own_rounds(self) -> bool:
        return self._masks_validation and self.plan.method.independent

    def test(self, state: Message) -> float | None:
        """The score on test rows, for a curve in the log. No method or choice sees it."""
        testers = [self.members[i] for i in self._census.test.nonzero()[0]]
        inbox = self._direct(
            self._scoring(TEST, state, {"validation": VALIDATION}), testers, RoundRecord()
        )
        _, _, scored, score = inbox.sum("validation").get("sums", torch.zeros(4)).tolist()
        return score / scored if scored else None

    def follow(self, state: Message) -> dict[str, Any]:
        """For the log: scores on the test rows of each period so far. Real sites keep theirs."""
        assert self.plan.periods is not None
        if self._real:
            self._direct(self._scoring(PERIODS, state, {}), self.members, RoundRecord())
            return {}
        testers = [self.members[i] for i in self._census.test.nonzero()[0]]
        question = self._scoring(PERIODS, state, {"periods": Channel(None, "each")})
        replies = self._direct(question, testers, RoundRecord()).each("periods")
        return {"periods": periods.record(replies, self.plan.periods, self.round)}

    def glimpse(self, state: Message) -> dict[str, Any]:
        """The same few clients' training loss and features, for the log."""
        question = self._scoring(GLIMPSE, state, {"glimpse": Channel(None, "each")})
        few = self.trainees[:: -(-len(self.trainees) // diagnostics.MOST_CLIENTS)]
        return diagnostics.drawn(self._direct(question, few, RoundRecord()).each("glimpse"))

    def deliver(
        self, round: int, state: Message, departures: Mapping[int, int], folder: Path | None
    ) -> list[FinalPredictions]:
        """Each client reads its own result. No method sees it."""
        question = replace(
            self._scoring(DELIVER, state, {}),
            round=round,
            version_of=lambda number: departures.get(number, self.store.pinned_version(number)),
            models_folder=folder,
        )
        return self.transport.deliver(question, self.members)

    def _weight_of(self, member: Member) -> float:
        return member.rows if self.plan.weighting == "size" else 1.0

    def _question(self, op: str, message_for: MessageFor, uplinks: Mapping[Any, Uplink]) -> Request:
        return Request(op, self.round, self.store.tick, message_for, self.store.version, uplinks)

    def _scoring(self, op: str, state: Message, channels: Mapping[str, Channel]) -> Request:
        uplinks = dict.fromkeys(self.layouts, _plainly(channels))
        return self._question(op, lambda member: self.plan.method.publish(state, member), uplinks)

    def _direct(self, question: Request, members: Sequence[Member], tally: RoundRecord) -> Inbox:
        """A question that no schedule or uplink option bears on."""
        store = self.store if is_the_methods(question.op) else None
        reduction = Reduction(question, store, tally, self._weight_of)
        trips = self.transport.gather(question, members, None)
        if question.weight_of:
            return reduction.secure(trips, self.transport)
        return reduction.plain(trips)

    def _refuse_receivers_only(self) -> None:
        """Where rows arrive in periods, enough people may yet come."""
        self._receivers.update(self.tally.withheld)
        if len(self._receivers) >= len(self.trainees) > 0 and not self.plan.periods:
            raise InputError(
                f"Under {self.plan.experiment.method.label}, no client has enough training people "
                "to send an update that is not masked (twice data.min_count), so nothing would be "
                "shared. Use three or more clients and a method that can be masked, such as "
                '"fedavg"; or lower data.min_count.'
            )

    def _compressing(self, message_for: MessageFor) -> MessageFor:
        def compressed(member: Member) -> Message:
            downlink, mirror = (
                self.plan.downlink(member.layout, tick),
                self.store.mirror(member.number),
            )
            assert downlink is not None
            message = downlink.pack(message_for(member), mirror)
            self.store.write_mirror(member.number, mirror)
            return message

        tick = self.store.tick
        return compressed if self.plan.experiment.downlink.compress else message_for


def _plainly(channels: Mapping[str, Channel]) -> Uplink:
    return Uplink(UplinkSettings(), channels)
