"""Who takes part: the sites' first words, the survey that agrees an encoding, and latecomers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unalike.aggregation.secure.sums import OneTripSum, TooFew
from unalike.aggregation.secure.vector import gather_declared
from unalike.core.channels import Channels, Inbox
from unalike.core.errors import InputError, listed, quoted
from unalike.core.files import read_json, write_json
from unalike.core.messages import Message, decode
from unalike.data.agreement import questions
from unalike.data.agreement.server import agree
from unalike.data.encoding.declared import declared
from unalike.data.encoding.encoding import Encoding
from unalike.data.prepared import public_rows
from unalike.data.rows import SPLITS
from unalike.data.survey import Declare, Survey
from unalike.data.table.names import natural
from unalike.deploy.coordinator.dispatcher import TaskDispatcher, bound_size, check_whole, expect
from unalike.deploy.https.mailbox import SiteReply
from unalike.deploy.protocol.offer import Offer
from unalike.deploy.protocol.tasks import Adopted, Hello, can_add, parse_head
from unalike.engine.transport import Census

Keys = Callable[[Sequence[str]], Mapping[str, str]]
"""Gives the public keys of the named sites."""
_NO_SITE = "No site is left. Invite some, and go on with `unalike resume`."

_Hellos = dict[str, dict[str, Any]]
"""The fields of each site's `Hello`."""


class SiteAbsent(Exception):
    """Not all answered, so begin again with those who `remain`."""

    def __init__(self, remain: list[str]) -> None:
        self.remain = remain


class SiteSurvey(Survey):
    """`to_task` turns a question into a task's head and body. `ask` may raise SiteAbsent.

    With `keys`, sums are masked. `check` sees a site's op, message and reply, unless that is.
    """

    def __init__(
        self,
        dispatcher: TaskDispatcher,
        sites: Iterable[str],
        declare: Declare,
        to_task: Callable[[str, Message], tuple[dict[str, Any], Message]],
        keys: Keys | None,
        check: Callable[[str, str, Message, Message], None] = lambda *_: None,
    ) -> None:
        super().__init__(sites, declare)
        self._dispatcher, self._to_task, self._keys, self._check = dispatcher, to_task, keys, check

    def _gather(
        self, op: str, messages: Mapping[str, Message], channels: Mapping[str, Channels]
    ) -> Inbox:
        dispatcher, inbox, tasks, bodies = self._dispatcher, Inbox(), {}, {}
        if not any(channels.values()):
            return inbox
        summing = self._plan_sum(channels)

        def vet(site: str, _: Mapping[str, Any], reply: Message) -> None:
            check_whole(reply, summing.reply if summing else channels[site])
            if reply and not summing:
                self._check(site, op, messages[site], reply)

        for site, message in messages.items():
            head, content = self._to_task(op, message)
            if id(message) not in bodies:
                bodies[id(message)] = dispatcher.make_body(content)
            head |= {"group": summing.group(site)} if summing else {}
            most = bound_size(summing.reply if summing else channels[site])
            tasks[site] = dispatcher.send(site, head, partial(vet, site), bodies[id(message)], most)
        answers = dispatcher.wait(tasks)
        if gone := messages.keys() - answers.keys():
            raise SiteAbsent([site for site in self.clients if site not in gone])
        self.bytes_up += sum(answer.body.size for answer in answers.values())
        replies = (decode(answers[site].body.read()) for site in messages)
        if summing is None:
            for site, reply in zip(messages, replies):
                inbox.put(site, 1.0, reply, channels[site])
            return inbox
        try:
            for channel, tensors in summing.add(replies).reduced.items():
                inbox.settle(channel, tensors)
        except TooFew:
            raise InputError(
                "The sites' masks did not cancel. Check that all run the same version of unalike, "
                "and go on with `unalike resume`."
            ) from None
        return inbox

    def _plan_sum(self, channels: Mapping[str, Channels]) -> OneTripSum | None:
        if not (self._keys and all(map(can_add, channels.values()))):
            return None
        if len(channels) < (fewest := self._dispatcher.experiment.uplink.fewest):
            raise InputError(
                f"A masked sum needs {fewest} sites, and {len(channels)} are left. Bring one back "
                "and go on with `unalike resume`, or start a run with uplink.secure = false."
            )
        room = gather_declared(channels.values())
        return OneTripSum(self._keys(list(channels)), channels, room, fewest)


@dataclass
class EnrolmentRecord:
    """`sites` only grows, so that each keeps its number. The first `founders` began together.

    Those `surveyed` had a say in the encoding.
    """

    sites: _Hellos
    founders: int
    encoding: dict[str, Any]
    notices: list[str]
    traffic: dict[str, int] = field(default_factory=dict)
    surveyed: list[str] = field(default_factory=list)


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
    """`record` is kept in `path`. `public` are the encoded public rows.

    The sites of a fold of an outside validation validate `for_strangers`.
    """

    dispatcher: TaskDispatcher
    path: Path
    record: EnrolmentRecord
    encoding: Encoding
    public: Tensor | None
    notices: list[str]
    for_strangers: bool = False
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
            self._counted[len(sites)] = Census(list(sites), *rows, for_strangers=self.for_strangers)
        return self._counted[len(sites)]

    def fetch_hellos(self, sites: Sequence[str]) -> _Hellos:
        """A record of format 1 has no keys, so those sites are greeted again."""
        known = self.record.sites
        if tasks := {s: _greet(self.dispatcher, s) for s in sites if not known[s].get("key")}:
            for site, answer in self.dispatcher.wait(tasks).items():
                hello = parse_head(Hello, answer.head)
                known[site] |= {"key": hello.key, "recovers": hello.recovers}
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


def check_enough(census: Census, offer: Offer, fewest: int) -> None:
    idle = [name for name, rows in zip(census.names, census.train) if not rows]
    if any(map(offer.masks, offer.methods)) and len(census.names) - len(idle) < fewest:
        cause = f" No training row is left at {listed(idle)}; the notices there say why."
        raise InputError(
            f"The sites agreed to masked sums over {fewest} or more, and only "
            f"{len(census.names) - len(idle)} can train.{cause * bool(idle)} Start a run with more "
            "sites, or with uplink.secure = false."
        )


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
            return EnrolmentRecord(present, len(sites), encoding.to_json(), notices, traffic, sites)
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
    return dispatcher.send(site, {"kind": "hello"} | dispatcher.greeting, expect(Hello))


def _updated(hello: Mapping[str, Any], adopted: SiteReply) -> dict[str, Any]:
    return {**hello, **parse_head(Adopted, adopted.head).model_dump(exclude_none=True)}


def _keys_in(hellos: _Hellos) -> dict[str, str]:
    if lacking := [site for site, hello in hellos.items() if not hello.get("key")]:
        raise InputError(
            f"{listed(lacking)} gave no key for masks. Have unalike upgraded there, and go on "
            "with `unalike resume`."
        )
    return {site: hello["key"] for site, hello in hellos.items()}
