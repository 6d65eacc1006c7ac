"""Who takes part: the sites' first words, the encoding that they agree on, and latecomers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unalike.core.errors import InputError, listed, quoted
from unalike.core.files import read_json, write_json
from unalike.core.messages import Message
from unalike.data.agreement import questions
from unalike.data.agreement.server import agree
from unalike.data.encoding.declared import declared
from unalike.data.encoding.encoding import Encoding
from unalike.data.prepared import public_rows
from unalike.data.rows import SPLITS
from unalike.data.table.names import natural
from unalike.deploy.coordinator.dispatcher import TaskDispatcher, expect
from unalike.deploy.coordinator.survey import SiteAbsent, SiteSurvey
from unalike.deploy.https.mailbox import SiteReply
from unalike.deploy.protocol.tasks import Adopted, Hello, parse_head
from unalike.engine.transport import Census

_NO_SITE = "No site is left. Invite some, and go on with `unalike resume`."

_Hellos = dict[str, dict[str, Any]]
"""The fields of each site's `Hello`."""


@dataclass
class EnrolmentRecord:
    """`sites` only grows, so that each keeps its number. The first `founders` began together."""

    sites: _Hellos
    founders: int
    encoding: dict[str, Any]
    notices: list[str]
    traffic: dict[str, int] = field(default_factory=dict)


def enrol(dispatcher: TaskDispatcher, path: Path, masked: bool) -> "Enrolment":
    """Wait for the sites and agree on an encoding, unless `path` has the outcome already."""
    experiment, known = dispatcher.experiment, path.exists()
    record = EnrolmentRecord(**read_json(path)) if known else _agree(dispatcher, masked)
    encoding, notices = Encoding.from_json(record.encoding), list(record.notices)
    dtype = getattr(torch, experiment.train.dtype)
    public = public_rows(encoding, experiment.data, dtype, notices)
    enrolment = Enrolment(dispatcher, path, record, encoding, public, notices)
    if not known:
        enrolment.admit_founders()
    return enrolment


@dataclass
class Enrolment:
    """`record` is kept in `path`. `public` are the encoded public rows."""

    dispatcher: TaskDispatcher
    path: Path
    record: EnrolmentRecord
    encoding: Encoding
    public: Tensor | None
    notices: list[str]
    _coming: dict[str, tuple[str, dict[str, Any] | None]] = field(default_factory=dict)
    _counted: dict[int, Census] = field(default_factory=dict)

    @property
    def has_light_sites(self) -> bool:
        founders = list(self.record.sites.values())[: self.record.founders]
        return any(own.get("light") for own in founders)

    def census(self, count: int | None = None) -> Census:
        """Of the first `count` sites, or of all. The same sites give the same object."""
        sites = dict(list(self.record.sites.items())[:count])
        if len(sites) not in self._counted:
            rows = (np.array([own[s] for own in sites.values()], np.int64) for s in SPLITS)
            self._counted[len(sites)] = Census(list(sites), *rows)
        return self._counted[len(sites)]

    def fetch_hellos(self, sites: Sequence[str]) -> _Hellos:
        """A record of format 1 has no keys, so those sites are greeted again."""
        known = self.record.sites
        if tasks := {s: _greet(self.dispatcher, s) for s in sites if not known[s].get("key")}:
            for site, answer in self.dispatcher.wait(tasks).items():
                known[site] |= parse_head(Hello, answer.head).model_dump(
                    include={"key", "recovers"}
                )
            write_json(self.path, asdict(self.record))
        return {site: known[site] for site in sites}

    def fetch_keys(self, sites: Sequence[str]) -> dict[str, str]:
        return _keys_in(self.fetch_hellos(sites))

    def admit_founders(self) -> None:
        """Hand out the encoding. Those that adopt it begin together."""
        record = self.record
        answers = self.dispatcher.wait({site: self._send_encoding(site) for site in record.sites})
        if not answers:
            raise InputError(_NO_SITE)
        record.sites = {s: _updated(h, answers[s]) for s, h in record.sites.items() if s in answers}
        record.founders = len(record.sites)
        write_json(self.path, asdict(record))

    def admit_latecomers(self) -> None:
        """Take each a step further. It waits for nothing."""
        dispatcher = self.dispatcher
        dispatcher.collect(0)
        for site in dispatcher.queue.active:
            if site not in self.record.sites and site not in self._coming:
                self._coming[site] = _greet(dispatcher, site), None
        for site, (task, hello) in list(self._coming.items()):
            if (answer := dispatcher.take_answer(task)) is None:
                if dispatcher.is_void(task):
                    del self._coming[site]
            elif hello is None:
                hello = parse_head(Hello, answer.head).model_dump()
                self._coming[site] = self._send_encoding(site), hello
            else:
                del self._coming[site]
                self.record.sites[site] = _updated(hello, answer)
                write_json(self.path, asdict(self.record))
                dispatcher.progress.say(f"{quoted(site)} has joined.")

    def _send_encoding(self, site: str) -> str:
        head = {"kind": "adopt", "encoding": self.record.encoding}
        public: Message = {} if self.public is None else {"public": {"x": self.public}}
        return self.dispatcher.send(site, head, expect(Adopted), self.dispatcher.make_body(public))


def _agree(dispatcher: TaskDispatcher, masked: bool) -> EnrolmentRecord:
    """Among the sites that greet in time. If one of them leaves, the others begin again."""
    dispatcher.queue.show(stage="waiting for the sites")
    hellos, settings = _await_hellos(dispatcher, masked), dispatcher.experiment.data
    dispatcher.queue.show(stage="agreeing on the encoding")

    def to_task(op: str, message: Message) -> tuple[dict[str, Any], Message]:
        return {"kind": "survey", "op": op}, message

    def check(site: str, op: str, message: Message, reply: Message) -> None:
        questions.check_answer(op, message, reply, hellos[site]["train"], settings)

    keys = (lambda asked: _keys_in({site: hellos[site] for site in asked})) if masked else None
    sites = sorted(hellos, key=natural)
    while sites:
        survey = SiteSurvey(dispatcher, sites, questions.channels, to_task, keys, check)
        first = hellos[sites[0]]
        try:
            if settings.schema:
                encoding, notices = declared(settings), list[str]()
            else:
                encoding, notices, _ = agree(survey, settings, first["target"], first["pictures"])
        except SiteAbsent as absent:
            sites = absent.remain
        else:
            traffic = {"bytes_up": survey.bytes_up, "bytes_down": survey.bytes_down}
            present = {site: hellos[site] for site in sites}
            return EnrolmentRecord(present, len(sites), encoding.to_json(), notices, traffic)
    raise InputError(_NO_SITE)


def _await_hellos(dispatcher: TaskDispatcher, masked: bool) -> _Hellos:
    """Of all who are invited meanwhile; or, unless it waits for all, in time of a quorum."""
    hellos, tasks, experiment = _Hellos(), dict[str, str](), dispatcher.experiment
    quorum, reached = experiment.schedule.quorum or 0.5, math.inf
    for seconds in dispatcher.watch(tasks):
        active = dispatcher.queue.active
        for site, task in list(tasks.items()):
            if answer := dispatcher.take_answer(task):
                hellos[site] = parse_head(Hello, answer.head).model_dump()
            if answer or dispatcher.is_void(task):
                del tasks[site]
        tasks |= {s: _greet(dispatcher, s) for s in active if s not in hellos and s not in tasks}
        here = {site: hellos[site] for site in active if site in hellos}
        enough = max(quorum * len(active), experiment.uplink.fewest if masked else 1)
        if not dispatcher.strict and len(here) >= enough:
            reached = min(reached, seconds)
        if here and (not tasks or seconds > reached + dispatcher.patience):
            break
    for task in tasks.values():
        dispatcher.withdraw(task)
    return here


def _greet(dispatcher: TaskDispatcher, site: str) -> str:
    return dispatcher.send(site, {"kind": "hello"}, expect(Hello))


def _updated(hello: Mapping[str, Any], adopted: SiteReply) -> dict[str, Any]:
    return {**hello, **parse_head(Adopted, adopted.head).model_dump(exclude_none=True)}


def _keys_in(hellos: _Hellos) -> dict[str, str]:
    if lacking := [site for site, hello in hellos.items() if not hello.get("key")]:
        raise InputError(
            f"{listed(lacking)} gave no key for masks. Have unalike upgraded there, and go on "
            "with `unalike resume`."
        )
    return {site: hello["key"] for site, hello in hellos.items()}
