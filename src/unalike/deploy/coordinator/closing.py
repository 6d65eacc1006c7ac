"""The end of a run across real sites: each is given its models, chooses, and writes its results."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unalike.core.channels import Channels
from unalike.core.errors import listed
from unalike.core.files import read_json, write_json
from unalike.core.messages import Message
from unalike.data.agreement.questions import pack, unpack
from unalike.deploy.coordinator.backend import SitesBackend
from unalike.deploy.coordinator.survey import SiteAbsent, SiteSurvey
from unalike.deploy.protocol.offer import portable, portable_name
from unalike.deploy.protocol.scores import Closed, SharedScores
from unalike.deploy.protocol.tasks import parsed
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.journal import Journal
from unalike.models.factory import label
from unalike.study.delivery import places_of_alone
from unalike.study.evaluation import blending
from unalike.study.trainings import Leaderboard, TrainedMethod, Trainings

_LISTS, _TABLES = (
    ("asked", "answered", "late", "outvoted", "offline", "withheld"),
    ("screened", "lost", "bytes", "ledger"),
)


class Closing:
    """A site's last reply is on the disk before it is accepted, so the site may then leave."""

    def __init__(
        self, directory: RunDirectory, sites: SitesBackend, leaderboard: Leaderboard, masked: bool
    ) -> None:
        self._directory, self._sites, self._leaderboard = directory, sites, leaderboard
        self._dispatcher, self._names = sites.dispatcher, sites.enrolment.census().names
        self._folder = directory.work / "closing"
        self._keys = sites.enrolment.fetch_keys if masked else None

    def run(self, trainings: Trainings) -> dict[str, SharedScores | None]:
        """What each site that was reached has let leave of its scores."""
        sites, dispatcher = self._sites, self._dispatcher
        self._folder.mkdir(parents=True, exist_ok=True)
        sites.unserved = {name for name in dispatcher.queue.active if name in self._names}
        sites.unserved -= {name for name in self._names if self._file(name).exists()}
        for own in self._leaderboard.trained.values():
            trainings.deliver(own.job, self._directory.models)
        dispatcher.queue.show(stage="closing")
        served = [name for name in self._names if name in sites.unserved]
        chooses = bool(self._leaderboard.choosing) and sites.census.validation.any()
        terms = self._agree_on_blends(served) if chooses else None
        logs = {
            role: list(Journal.open(own.job.log)) for role, own in self._leaderboard.trained.items()
        }
        tasks = {}
        for name in served if terms or not chooses else ():
            own_logs = {
                role: pack([_for_site(line, name) for line in log]) for role, log in logs.items()
            }
            head, keep = self._head(name, terms), partial(self._keep, name)
            tasks[name] = dispatcher.send(name, head, keep, dispatcher.make_body(own_logs))
        dispatcher.wait_patiently(tasks, 600)
        closed = [name for name in self._names if self._file(name).exists()]
        if missed := [name for name in dispatcher.queue.active if name not in closed]:
            dispatcher.progress.notice(
                f"{listed(missed)} came too late, or could not be reached at the end, and so got "
                "no model."
            )
        return {name: parsed(Closed, read_json(self._file(name))).shared for name in closed}

    def _file(self, name: str) -> Path:
        return self._folder / f"{self._names.index(name)}.json"

    def _keep(self, name: str, head: Mapping[str, Any], _: Message) -> None:
        write_json(self._file(name), parsed(Closed, head).model_dump())

    def _agree_on_blends(self, names: Sequence[str]) -> blending.BlendTerms | None:
        path, offered = self._folder / "terms.json", _roles(self._leaderboard.choosing)

        def to_task(op: str, message: Message) -> tuple[dict[str, Any], Message]:
            terms = unpack(message["terms"])
            return {"kind": "choose", "op": op, "offered": offered, "terms": terms}, {}

        def declare(op: str, _: Message) -> Channels:
            return blending.channels(op, len(offered))

        while names and not path.exists():
            survey = SiteSurvey(self._dispatcher, names, declare, to_task, self._keys)
            try:
                write_json(path, blending.agree(survey, names, places_of_alone(offered)))
            except SiteAbsent as absent:
                names = [name for name in names if name in absent.remain]
        return blending.BlendTerms(*read_json(path)) if path.exists() else None

    def _head(self, name: str, terms: blending.BlendTerms | None) -> dict[str, Any]:
        leaderboard, number = self._leaderboard, self._names.index(name)

        def trained(own: TrainedMethod) -> dict[str, Any]:
            settings = portable(own.experiment)
            model = own.experiment.model.of(number, name)
            return {
                "settings": settings,
                "model": portable_name(model),
                "course": own.summary.plain()
                | {"method": settings["method"], "model": [label(model)]},
                "log": own.job.log.relative_to(self._directory.path).as_posix(),
                "traffic": list(own.traffic.get(name, (0, 0, 0))),
                "privacy": own.privacy,
            }

        return {
            "kind": "close",
            "trained": {role: trained(own) for role, own in leaderboard.trained.items()},
            "leader": leaderboard.leader.job.folder.name,
            "baselines": _roles(leaderboard.baselines),
            "offered": _roles(leaderboard.offered),
            "contenders": _roles(leaderboard.contenders),
            "trials": leaderboard.trials,
            "best_federated": leaderboard.best_federated,
            "terms": terms,
            "sites": len(self._names),
        }


def _roles(trained: Mapping[str, TrainedMethod]) -> dict[str, str]:
    return {name: own.job.folder.name for name, own in trained.items()}


def _for_site(line: Mapping[str, Any], name: str) -> dict[str, Any]:
    """A round's record, without the other sites."""
    own = {key: line[key] for key in ("round", "seconds", "clock", "validation") if key in line}
    own |= {key: [name] * (name in line[key]) for key in _LISTS if key in line}
    own |= {
        key: {n: line[key][n] for n in line[key].keys() & {name}} for key in _TABLES if key in line
    }
    return own | dict(zip(("bytes_up", "bytes_down"), line["bytes"].get(name, (0, 0))))
