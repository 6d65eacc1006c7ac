"""Who takes part: the sites' first words, the encoding that they agree on, and latecomers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unalike.config.experiment import Experiment
from unalike.core.channels import Inbox
from unalike.core.errors import InputError, listed, quoted
from unalike.core.messages import Message, encode
from unalike.data.agreement import questions
from unalike.data.agreement.server import agree
from unalike.data.encoding.declared import declared
from unalike.data.encoding.encoding import Encoding
from unalike.data.prepare import public_rows
from unalike.data.rows import SPLITS
from unalike.data.table.names import natural
from unalike.deploy.coordinator.dispatcher import TaskDispatcher
from unalike.deploy.coordinator.sums import Absent, Asked, SumMasks, ask_all
from unalike.deploy.https.mailbox import SiteReply
from unalike.deploy.protocol.tasks import Adopted, Hello, parsed
from unalike.engine.storage.files import read_json, write_json
from unalike.engine.transport import Census


@dataclass
class _Record:
    """`sites` only grows, so that each keeps its number. The first `founders` began together."""

    sites: dict[str, dict[str, Any]]
    founders: int
    encoding: dict[str, Any]
    notices: list[str]
    traffic: dict[str, int] = field(default_factory=dict)


class Enrolment:
    """Making one waits for the sites, unless `path` has the outcome of an earlier wait.

    Sums outside a training are `masked`, or not.
    """

    def __init__(
        self, post: TaskDispatcher, experiment: Experiment, path: Path, masked: bool
    ) -> None:
        self._post, self._experiment, self._path = post, experiment, path
        self.masks = SumMasks(self.keys, experiment.uplink.fewest) if masked else None
        self._record = record = _Record(**read_json(path)) if path.exists() else self._found()
        self.encoding, self.traffic = Encoding.from_json(record.encoding), record.traffic
        self.notices = list(record.notices)
        dtype = getattr(torch, experiment.train.dtype)
        self.public: Tensor | None = public_rows(
            self.encoding, experiment.data, dtype, self.notices
        )
        self._coming: dict[str, tuple[str, dict[str, Any] | None]] = {}
        self._counted: dict[int, Census] = {}
        if not path.exists():
            adopted = post.wait({site: self._send_encoding(site) for site in record.sites})
            record.sites = {
                site: hello | _adopted(adopted[site])
                for site, hello in record.sites.items()
                if site in adopted
            }
            record.founders = len(record.sites)
            if not adopted:
                raise InputError("No site is left. Invite some, and go on with `unalike resume`.")
            write_json(path, asdict(record))

    @property
    def founders(self) -> Census:
        return self.census(self._record.founders)

    @property
    def has_light_sites(self) -> bool:
        founders = list(self._record.sites.values())[: self._record.founders]
        return any(own.get("light") for own in founders)

    def census(self, count: int | None = None) -> Census:
        """Of the first `count` sites, or of all. The same sites give the same object."""
        sites = dict(list(self._record.sites.items())[:count])
        if len(sites) not in self._counted:
            rows = (np.array([own[s] for own in sites.values()], np.int64) for s in SPLITS)
            self._counted[len(sites)] = Census(list(sites), *rows)
        return self._counted[len(sites)]

    def greetings(self, sites: Sequence[str]) -> dict[str, Mapping[str, Any]]:
        """A record of format 1 has no keys, so those sites are greeted again."""
        known = self._record.sites
        if tasks := {site: self._greet(site) for site in sites if not known[site].get("key")}:
            for site, answer in self._post.wait(tasks).items():
                known[site] |= parsed(Hello, answer.head).model_dump(include={"key", "recovers"})
            write_json(self._path, asdict(self._record))
        return {site: known[site] for site in sites}

    def keys(self, sites: Sequence[str]) -> dict[str, str]:
        return _keys(self.greetings(sites))

    def admit(self) -> None:
        """Take each latecomer a step further. It waits for nothing."""
        post = self._post
        post.look(0)
        for site in post.board.active:
            if site not in self._record.sites and site not in self._coming:
                self._coming[site] = self._greet(site), None
        for site, (task, hello) in list(self._coming.items()):
            if (answer := post.answer(task)) is None:
                if post.is_void(task):
                    del self._coming[site]
            elif hello is None:
                self._coming[site] = self._send_encoding(site), _plain(answer.head)
            else:
                del self._coming[site]
                self._record.sites[site] = hello | _adopted(answer)
                write_json(self._path, asdict(self._record))
                post.progress.say(f"{quoted(site)} has joined.")

    def _found(self) -> _Record:
        self._post.board.show(stage="waiting for the sites")
        hellos = self._hellos()
        sites = sorted(hellos, key=natural)
        settings = self._experiment.data
        self._post.board.show(stage="agreeing on the encoding")
        while sites:
            traffic = {"bytes_up": 0, "bytes_down": 0}
            first, ask = (
                hellos[sites[0]],
                partial(self._survey, {s: hellos[s] for s in sites}, traffic),
            )
            try:
                if settings.schema:
                    encoding, notices = declared(settings), list[str]()
                else:
                    encoding, notices, _ = agree(ask, settings, first["target"], first["pictures"])
            except Absent as absent:
                sites = absent.remain
            else:
                present = {site: hellos[site] for site in sites}
                return _Record(present, len(sites), encoding.to_json(), notices, traffic)
        raise InputError("No site is left. Invite some, and go on with `unalike resume`.")

    def _hellos(self) -> dict[str, dict[str, Any]]:
        """Of all who are invited meanwhile; or, unless the post is strict, in time of a quorum."""
        post, hellos, tasks = self._post, dict[str, dict[str, Any]](), dict[str, str]()
        quorum, reached = self._experiment.schedule.quorum or 0.5, math.inf
        for seconds in post.watch(tasks):
            active = post.board.active
            for site, task in list(tasks.items()):
                if answer := post.answer(task):
                    hellos[site] = _plain(answer.head)
                if answer or post.is_void(task):
                    del tasks[site]
            tasks |= {s: self._greet(s) for s in active if s not in hellos and s not in tasks}
            here = {site: hellos[site] for site in active if site in hellos}
            enough = max(quorum * len(active), self.masks.fewest if self.masks else 1)
            if not post.strict and len(here) >= enough:
                reached = min(reached, seconds)
            if here and (not tasks or seconds > reached + post.patience):
                break
        for task in tasks.values():
            post.withdraw(task)
        return here

    def _greet(self, site: str) -> str:
        def vet(head: Mapping[str, Any], _: Message) -> None:
            parsed(Hello, head)

        return self._post.send(site, {"kind": "hello"}, None, 0, vet)

    def _send_encoding(self, site: str) -> str:
        def vet(head: Mapping[str, Any], _: Message) -> None:
            parsed(Adopted, head)

        head = {"kind": "adopt", "encoding": self._record.encoding}
        body = self._post.body({} if self.public is None else {"public": {"x": self.public}})
        return self._post.send(site, head, body, 0, vet)

    def _survey(
        self,
        hellos: Mapping[str, Any],
        traffic: dict[str, int],
        op: str,
        message: Message,
        each: Mapping[str, Message] | None = None,
    ) -> Inbox:
        given = dict.fromkeys(hellos, message)
        if each is not None:
            given = {site: message | each[site] for site in hellos if site in each}
        traffic["bytes_down"] += sum(len(encode(own)) for own in given.values())
        if op == "adopt":
            return Inbox()
        settings, asked = self._experiment.data, {}
        for site, own in given.items():
            rows = hellos[site]["train"]
            check = partial(questions.check_answer, op, own, rows=rows, settings=settings)
            asked[site] = Asked(own, questions.channels(op, own), check)
        masks = self.masks and self.masks._replace(keys=lambda _: _keys(hellos))
        try:
            inbox, sent = ask_all(self._post, {"kind": "survey", "op": op}, asked, masks)
        except Absent as absent:
            gone = asked.keys() - set(absent.remain)
            raise Absent([site for site in hellos if site not in gone]) from None
        traffic["bytes_up"] += sent
        return inbox


def _keys(hellos: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    if lacking := [site for site, hello in hellos.items() if not hello.get("key")]:
        raise InputError(
            f"{listed(lacking)} gave no key for masks. Have unalike upgraded there, and go on "
            "with `unalike resume`."
        )
    return {site: hello["key"] for site, hello in hellos.items()}


def _adopted(answer: SiteReply) -> dict[str, Any]:
    return parsed(Adopted, answer.head).model_dump(exclude_none=True)


def _plain(head: Mapping[str, Any]) -> dict[str, Any]:
    return parsed(Hello, head).model_dump()
