"""A site's answer to each task. All that it needs after a crash is in its directory."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from unalike.aggregation.pipeline import Uplink
from unalike.config.uplink import UplinkSettings
from unalike.core.best_round import reading_of
from unalike.core.channels import Channels
from unalike.core.checksums import is_sound
from unalike.core.errors import InputError, quoted
from unalike.core.messages import Bytes, Message, decode, encode, forms
from unalike.data.agreement import questions
from unalike.data.encoding.encoding import Encoding
from unalike.data.rows import SPLITS
from unalike.data.site_dataset import SiteDataset
from unalike.deploy.coordinator.sums import can_add
from unalike.deploy.https.payloads import STATE_LOST
from unalike.deploy.protocol.tasks import (
    Adopt,
    Choose,
    Close,
    Done,
    Group,
    Hello,
    Mask,
    SurveyTask,
    Work,
    parsed,
)
from unalike.deploy.site import rows as site_rows
from unalike.deploy.site.best_round import Readings
from unalike.deploy.site.consent import Consent
from unalike.deploy.site.masks import Reply, SiteMasks
from unalike.deploy.site.results import SiteResults
from unalike.disclosure.gate import DisclosureGate, unagreed
from unalike.disclosure.minimums import ONLY_RECEIVES, disclosed_rows
from unalike.engine.client import periods
from unalike.engine.client.evaluation import IMPROVED, VALIDATION
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.plan import Plan
from unalike.engine.requests import (
    DELIVER,
    PERIODS,
    VALIDATE,
    ClientReply,
    ClientRequest,
)
from unalike.engine.storage import state_store
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.files import flush, write_json
from unalike.engine.storage.recovery import can_restart
from unalike.study.context import SimulationContext, load_context
from unalike.study.evaluation import blending
from unalike.study.progress import Progress


class Site:
    def __init__(
        self, directory: RunDirectory, consent: Consent, rows: SiteDataset, progress: Progress
    ) -> None:
        self._directory, self._consent, self._rows = directory, consent, rows
        self._experiment, self._progress = directory.experiment(), progress
        self._settings: tuple[Any, str] | None = None
        self.gate, fewest = DisclosureGate(consent.scope()), self._experiment.uplink.fewest
        self._masks = SiteMasks(directory.work / "joined", consent.name, fewest)
        if site_rows.has_adopted(directory):
            self._context.begin(directory, progress)

    def answer(self, task: Mapping[str, Any], body: Bytes) -> Reply:
        """The reply as it leaves. Raises InputError for what this site has not agreed to."""
        head, content = self._answer(task, body)
        shapes = [(channel, shape) for channel, _, _, shape in forms(content)]
        return self.gate.release(task, head, shapes), content

    def _answer(self, head: Mapping[str, Any], body: Bytes) -> Reply:
        match head.get("kind"):
            case "hello":
                return self._hello().model_dump(), b""
            case "survey":
                asked, message = parsed(SurveyTask, head), decode(body)
                reply = self._rows.answer(asked.op, message, self._masks.key.seed)
                return {}, self._added(reply, questions.channels(asked.op, message), asked.group)
            case "adopt":
                return self._adopt(parsed(Adopt, head), decode(body)), b""
            case "work":
                return self._work(parsed(Work, head), body)
            case "mask":
                return self._masks.further(parsed(Mask, head), decode(body), self._uplink)
            case "choose" if self._consent.scope().chooses:
                task = parsed(Choose, head)
                channels = blending.channels(task.op, len(task.offered))
                return {}, self._added(self._ending.choose(task), channels, task.group)
            case "close":
                return self._ending.close(parsed(Close, head), decode(body)).model_dump(), b""
        raise unagreed(f"a task of the kind {quoted(head.get('kind'))}")

    @cached_property
    def _context(self) -> SimulationContext:
        data = site_rows.prepared(self._directory, self._rows)
        return load_context(self._experiment, data, self._consent.code.objects)

    @cached_property
    def _ending(self) -> SiteResults:
        return SiteResults(self._directory, self._consent, self._context, self._progress)

    @property
    def _runtime(self) -> ClientRuntime:
        return self._context.runtime

    def _hello(self) -> Hello:
        rows = self._rows
        counts = {
            split: disclosed_rows(count, people, rows.min_count, split == "train")
            for split, count, people in zip(SPLITS, rows.counts, rows.people)
        }
        if self._experiment.uplink.privacy:
            counts = {"train": min(counts["train"], 1), "validation": 0, "test": 0}
        key, recovers = self._masks.key.public, not self._consent.flower
        said = {"target": rows.target, "pictures": rows.pictures, "key": key, "recovers": recovers}
        return Hello.model_validate(said | counts)

    def _adopt(self, task: Adopt, public: Message) -> dict[str, Any]:
        site_rows.adopt(self._directory, self._rows, Encoding.from_json(task.encoding), public)
        for name in ("_grounds", "_ending"):
            vars(self).pop(name, None)
        self._settings = None
        self._context.begin(self._directory, self._progress)
        train = int(self._context.disclosed.train[0])
        train = min(train, 1) if self._experiment.uplink.privacy else train
        return {"train": train, "key": self._masks.key.public}

    def _added(self, reply: Message, channels: Channels, group: Group | None) -> Bytes:
        """A reply outside a training. The gate stops one that lacks the mask it should have."""
        if group is None:
            return encode(reply) if channels else b""
        try:
            return self._masks.vector(reply, 1.0, channels, group)
        except OverflowError:
            raise InputError(
                "This site has numbers too large to compute with. Scale them down, or list them "
                "in data.missing."
            ) from None

    def _work(self, task: Work, body: Bytes) -> Reply:
        plan = self._plan(task)
        allowed = [*plan.method.ops, DELIVER, *[VALIDATE] * self._consent.validates]
        allowed += [PERIODS] * bool(plan.periods)
        if task.op not in allowed or (task.clip is None) == self._clips(plan, task.op):
            raise unagreed(f"the question {quoted(task.op)}")
        folder, model = self._ending.folder(task.training), plan.model_of(0, self._consent.name)
        uplink, readings, version = self._uplink(task), Readings(folder), task.version
        states = _pruned(folder / "states", [*task.keep, *readings.versions])
        if task.op == DELIVER and task.store:
            version = readings.version_to_keep(task.round, version)
        if version and not is_sound(state := states / state_store.state_file(0, version)):
            return self._state_lost(state, task), b""
        if task.store:
            _emptied(folder / "models")
        assert self._settings is not None
        request = ClientRequest(
            self._settings[1],
            model,
            task.op,
            task.round,
            task.tick,
            self._consent.name,
            body,
            str(states),
            version=version,
            effort=task.effort,
            clip=task.clip,
            budgets=str(self._ending.budgets),
            models_folder=str(folder / "models") if task.store else None,
        )
        outcome = self._runtime.handle(request)
        for notice in outcome.notices:
            self._progress.notice(notice)
        if task.op == DELIVER:
            self._ending.keep(task.training, outcome)
            return {}, b""
        if task.op == PERIODS and plan.periods:
            if not outcome.fault:
                own = {self._consent.name: decode(outcome.content)["periods"]}
                found = periods.summarise(own, plan.periods, task.round)
                write_json(folder / f"periods.{task.round}.json", found)
            return {}, b""
        if outcome.wrote_state:
            flush([states / state_store.state_file(0, task.tick)])
        if task.op != VALIDATE:
            self._progress.hint(f"{plan.experiment.method.label}: round {task.round}.")
        if outcome.withheld:
            self._progress.notice(f"{quoted(self._consent.name)}: {ONLY_RECEIVES}")
        done = self._done(plan, outcome).model_dump(exclude_defaults=True)
        if outcome.fault or outcome.withheld:
            return done, b""
        reply = outcome.content
        if task.op == VALIDATE and task.own_round:
            reply = _with_improvement(reply, plan, task, readings)
        if plan.experiment.uplink.secure and (uplink.declared or task.group):
            head, reply = self._masks.first(task, reply, uplink)
            return done | head, reply
        return done, reply if uplink.declared else b""

    def _state_lost(self, state: Path, task: Work) -> dict[str, Any]:
        """The coordinator then takes the training back to its start, at every site."""
        if not can_restart(self._experiment, task.round):
            raise InputError(
                f"{state} is missing or damaged, and too little of the privacy budget is left to "
                "train again. Restore the file from a backup, and go on with `unalike resume`."
            )
        self._progress.say(f"{state} is missing or damaged, so that training starts again.")
        return {"fault": STATE_LOST}

    def _plan(self, task: Work) -> Plan:
        asked = task.settings, task.model
        if self._settings is None or self._settings[0] != asked:
            experiment = self._consent.training(*asked, self._context.task)
            self._settings = asked, json.dumps(experiment.plain())
            plan = self._runtime.plan(self._settings[1])
            self.gate = DisclosureGate(
                self._consent.scope_of(plan, plan.model_of(0, self._consent.name))
            )
        plan = self._runtime.plan(self._settings[1])
        if plan.needs_pool or (plan.needs_public and self._context.rows.public is None):
            raise unagreed("its rows")
        return plan

    def _uplink(self, task: Work) -> Uplink:
        plan = self._plan(task)
        if task.op in (VALIDATE, DELIVER, PERIODS):
            improved = IMPROVED if task.own_round else {}
            return Uplink(UplinkSettings(), {"validation": VALIDATION} | improved)
        layout = plan.functional_model(plan.model_of(0, self._consent.name)).layout
        uplink = plan.uplink(task.op, layout, task.tick, task.clip)
        if plan.experiment.uplink.secure and uplink.declared and not can_add(uplink.declared):
            raise unagreed("a reply that no secure sum can hide")
        return uplink

    def _clips(self, plan: Plan, op: str) -> bool:
        return plan.experiment.uplink.level == "client" and op in plan.method.ops

    def _done(self, plan: Plan, outcome: ClientReply) -> Done:
        """Compression's error is of one site's update, which masks and noise are there to hide."""
        uplink = plan.experiment.uplink
        error = None if uplink.secure or uplink.level == "client" else outcome.error
        return Done(
            wrote_state=outcome.wrote_state,
            fault=outcome.fault,
            trained=outcome.work > 0,
            share=outcome.share,
            error=error,
            spent=outcome.spent,
            withheld=outcome.withheld,
        )


def _with_improvement(content: Bytes, plan: Plan, task: Work, readings: Readings) -> Bytes:
    """Where data changes, earlier rounds were scored on other rows than the last."""
    reply, improved = decode(content), False
    sums = reply["validation"]["sums"].tolist()
    if sums[0] and not plan.experiment.data.changes:
        improved = readings.note(task.round, reading_of(sums, plan.metric.sign), task.version)
    return encode(reply | {"improved": {"clients": torch.tensor(int(improved))}})


def _pruned(folder: Path, keep: list[int]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.glob("0.*.safetensors"):
        if int(path.name.split(".")[1]) not in keep:
            path.unlink()
    return folder


def _emptied(folder: Path) -> None:
    """A model that is delivered again must not rest on a file from before."""
    folder.mkdir(exist_ok=True)
    for path in folder.iterdir():
        path.unlink()
