"""The coordinator of real sites, from its first task to its results."""

import ctypes
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from unalike.config.experiment import Experiment
from unalike.core.errors import InputError, listed, quoted
from unalike.core.files import write_json
from unalike.data.table.names import natural
from unalike.deploy.coordinator.backend import SitesBackend, StateLost
from unalike.deploy.coordinator.closing import Closing, gather_results
from unalike.deploy.coordinator.dispatcher import TaskDispatcher, TaskQueue
from unalike.deploy.coordinator.enrolment import enrol
from unalike.deploy.coordinator.planning import OfferPlanner
from unalike.deploy.https.invites import check_names
from unalike.deploy.protocol.offer import Offer, across_sites
from unalike.deploy.protocol.tasks import parse_head
from unalike.engine.recipes import make_method, with_defaults
from unalike.engine.recovery import recover, restart
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.transport import Census
from unalike.study.context import RunContext, check_at_once
from unalike.study.evaluation.verdict import judge
from unalike.study.plans import RunPlan, plan_comparison, plan_run, train_comparison, train_run
from unalike.study.progress import Progress
from unalike.study.trainings import Trainings

_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4


def list_sites(clients: str | Sequence[str], refusal: str) -> list[str]:
    names = [own.strip() for own in clients.split(",")] if isinstance(clients, str) else [*clients]
    if not names or len(set(names)) < len(names):
        raise InputError(refusal)
    check_names(names)
    return names


@dataclass(frozen=True)
class CoordinatorService:
    """`experiment` lacks the `ignored` keys, which only a simulation has."""

    experiment: Experiment
    compare: bool
    objects: Mapping[str, Any]
    ignored: Sequence[str]

    @classmethod
    def of(cls, experiment: Experiment, compare: bool, objects: Mapping[str, Any]) -> Self:
        """Refuses what cannot work whatever the sites hold."""
        experiment, ignored = across_sites(experiment)
        complete = experiment if compare else with_defaults(experiment, objects)
        check_at_once(experiment, public_encoding=False)
        if experiment.uplink.privacy and (compare or experiment.fallback):
            raise InputError(
                f"{'--compare' if compare else 'fallback'} goes by validation sums, which no site "
                "sends under uplink.privacy. Choose in a simulation on public data, and serve that."
            )
        return cls(complete, compare, objects, ignored)

    def plan(self, sites: Sequence[str]) -> dict[str, Any]:
        """What the run's manifest records: the offer to these sites, and what it ignores."""
        planner = OfferPlanner(self.experiment, self.compare, self.objects, self.waits_for_all())
        offer = planner.make_offer(sorted(sites, key=natural)).model_dump()
        notice = f"Only a simulation has these, so they are ignored: {', '.join(self.ignored)}."
        return {"offer": offer, "sites": list(sites), "notices": [notice] * bool(self.ignored)}

    def run(self, directory: RunDirectory, queue: TaskQueue, progress: Progress) -> None:
        """Do whatever `directory` still lacks. A training whose state a site lost starts again."""
        recover(directory)
        restarted: set[tuple[str, Path]] = set()
        while True:
            try:
                return self._run(directory, queue, progress)
            except StateLost as lost:
                cause = f"The site {quoted(lost.site)} has a damaged checkpoint"
                if (lost.site, lost.folder) in restarted:
                    raise InputError(
                        f"{cause} for the second time. Have its disk checked, and go on with "
                        "`unalike resume`."
                    ) from None
                restarted.add((lost.site, lost.folder))
                restart(directory, lost.folder, self.experiment, cause)

    def _run(self, directory: RunDirectory, queue: TaskQueue, progress: Progress) -> None:
        """Enrol the sites, train, close, and write the results."""
        experiment, record = self.experiment, directory.read_manifest()["coordinator"]
        _return_large_blocks()
        directory.write_settings()
        directory.wire.mkdir(exist_ok=True)
        for notice in record["notices"]:
            progress.notice(notice)
        dispatcher = TaskDispatcher(queue, experiment, self.waits_for_all(), progress)
        offer = parse_head(Offer, record["offer"])
        enrolment = enrol(dispatcher, directory.wire / "sites.json", offer.masks_statistics)
        sites, public = SitesBackend(enrolment, self.objects, offer.masked), enrolment.public
        if enrolment.has_light_sites:
            # They can train only the one model that they bring.
            experiment = experiment.but(trees=False)
        context = RunContext(
            experiment, sites.census, sites.encoding, self.objects, public, True, offer.masked
        )
        _check_enough(sites.census, offer, experiment.uplink.fewest)
        begun = directory.rounds.exists()
        plan = plan_comparison(context) if self.compare else plan_run(context, begun)
        for notice in (*enrolment.notices, *context.notices):
            progress.notice(notice)
        trainings = Trainings(directory, sites, progress)
        if isinstance(plan, RunPlan):
            leaderboard = train_run(context, plan, trainings)
        else:
            budget = experiment.compare.budget
            deadline = budget and time.monotonic() + budget
            leaderboard = train_comparison(context, plan, trainings, deadline)
        closed = Closing(directory, sites, leaderboard, offer.masks_statistics).run(trainings)
        results = gather_results(context.metric, enrolment.census(), leaderboard, closed)
        found = judge(
            context, results.but(encoding=enrolment.record.traffic), progress, False
        ).plain()
        write_json(directory.results, found)
        directory.tidy()

    def waits_for_all(self) -> bool:
        method, kind = self.experiment.method, self.experiment.schedule.kind
        if kind is None and method.name and not self.compare:
            return not make_method(method, self.objects)[0].asynchronous
        return kind in (None, "sync")


def _check_enough(census: Census, offer: Offer, fewest: int) -> None:
    idle = [name for name, rows in zip(census.names, census.train) if not rows]
    if any(map(offer.masks, offer.methods)) and len(census.names) - len(idle) < fewest:
        cause = f" No training row is left at {listed(idle)}; the notices there say why."
        raise InputError(
            f"The sites agreed to masked sums over {fewest} or more, and only "
            f"{len(census.names) - len(idle)} can train.{cause * bool(idle)} Start a run with more "
            "sites, or with uplink.secure = false."
        )


def _return_large_blocks() -> None:
    """The command has glibc keep what is freed, which suits training. Here the gaps that one reply
    leaves need not fit the next, and the heap would grow with the sites."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(_M_MMAP_MAX, 1 << 16)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 22)
