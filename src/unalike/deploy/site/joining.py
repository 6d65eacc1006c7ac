"""A PyTorch site from its invite on. It runs the same `ClientRuntime` that a simulation does.

Its directory records what it agreed to, and the encoding that its rows are under.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from unalike.aggregation.secure.double_masking import Declined, Masker
from unalike.config.experiment import Experiment
from unalike.config.reading import PythonObjects
from unalike.core.channels import Channels
from unalike.core.errors import InputError, quoted
from unalike.core.files import flush, read_json, replace_file, write_json
from unalike.core.messages import Bytes, Message, decode, pieces
from unalike.core.task import Task
from unalike.data.agreement import questions
from unalike.data.encoding.declared import declared
from unalike.data.encoding.encoding import Encoding
from unalike.data.prepare import SiteDataset, read_site
from unalike.data.prepared import PreparedData
from unalike.data.rows import SPLITS
from unalike.data.splitting.history import RowHistory
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.payloads import Body
from unalike.deploy.https.task_client import TaskClient
from unalike.deploy.protocol.offer import Offer, SiteCode
from unalike.deploy.protocol.tasks import (
    Adopt,
    Choose,
    Close,
    Done,
    ExternalTask,
    Greeting,
    Work,
    can_add,
    parse_head,
)
from unalike.deploy.site.consent import Consent, Policy
from unalike.deploy.site.external import score_left_out
from unalike.deploy.site.handler import Reply, Site, SiteClient, SiteTraining
from unalike.deploy.site.own_keys import check_own_keys
from unalike.deploy.site.results import SiteResults
from unalike.disclosure.gate import not_agreed
from unalike.disclosure.minimums import ONLY_RECEIVES, disclosed_rows, fewest_to_send
from unalike.engine.client.evaluation import IMPROVED, VALIDATION
from unalike.engine.client.record_privacy import budget_file
from unalike.engine.recovery import can_restart
from unalike.engine.requests import DELIVER, PERIODS, VALIDATE, ClientRequest
from unalike.engine.storage.directory import SITE, RunDirectory
from unalike.engine.storage.state_store import file_content, read_file
from unalike.study.context import LocalContext, load_context
from unalike.study.evaluation import blending
from unalike.study.progress import Progress
from unalike.study.updating.budgets import carry_budgets
from unalike.study.updating.earlier import EarlierRun
from unalike.study.updating.update import Update


def draft_consent(
    invite: Invite,
    source: Any,
    policy: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    share_scores: bool = False,
    model: Any = None,
    code: Sequence[Any] = (),
    data: Mapping[str, Any] | None = None,
) -> Consent:
    """What the site would agree to, from the arguments of `unalike.join`."""
    if not invite.offer:
        raise InputError("The invite names no run. Give one that `unalike serve` wrote.")
    offer, rules = parse_head(Offer, invite.offer), Policy.of(policy)
    if share_scores and rules.share_scores is False:
        raise InputError("This site's policy keeps its scores. Leave out --share-scores.")
    files = [str(Path(own).expanduser().absolute()) for own in code if not callable(own)]
    for file in (file for file in files if not Path(file).is_file()):
        raise InputError(f"--code {quoted(file, 300)} is no file. Check the path.")
    given = PythonObjects({"model": model, "code": [own for own in code if callable(own)]})
    keys = check_own_keys(PythonObjects({"data": data or {}}).settings["data"], offer)
    if isinstance(source, str | os.PathLike):
        keys["source"] = str(Path(source).expanduser().absolute())
    private = given.settings.get("model", {}).get("name")
    shares = share_scores or bool(rules.share_scores)
    return Consent(invite.name, offer, rules, SiteCode(files, given.objects), private, keys, shares)


def preview(consent: Consent, dataset: SiteDataset) -> dict[str, Any]:
    """How the site's file reads by itself, and what would leave. Nothing is sent."""
    settings, notices, task = consent.experiment.data, list[str](), None
    values: dict[str, list[str]] = {}
    try:
        if settings.schema:
            encoding = declared(settings)
        else:
            encoding, notices, values = dataset.preview()
    except InputError as error:
        # The methods' channels are the same for any table.
        task = None if consent.model or settings.form else Task((8,), 2)
        notices.append(
            f"By itself this data would not do, though the other sites' may help. {error}"
        )
    else:
        notices, task = [*dataset.prepared(encoding).notices, *notices], encoding.task
    return {
        "site": consent.name,
        "rows": dict(zip(SPLITS, dataset.counts)),
        "people": dict(zip(SPLITS, dataset.people)),
        "notices": list(dict.fromkeys(notices)),
        "leaves": list(consent.describe(task)),
        "values": values,
        "mapping": settings.keys_of(consent.name).given,
    }


def write_consent(
    directory: RunDirectory, consent: Consent, clear: bool = True, **more: Any
) -> None:
    """Without `clear`, only what the site agrees to is replaced. `more` goes into the manifest."""
    own = {
        "name": consent.name,
        "offer": consent.offer.model_dump(),
        "policy": consent.policy.model_dump(exclude_none=True),
        "code": consent.code.files,
        "model": consent.model,
        "data": dict(consent.data),
        "shares_scores": consent.shares_scores,
    }
    write = directory.start if clear else directory.write_manifest
    if not clear and "update" in (manifest := directory.read_manifest()):
        more["update"] = manifest["update"]
    write(consent.experiment, {}, SITE, site=own, **more)


def read_consent(directory: RunDirectory, objects: Mapping[str, Any]) -> Consent:
    own = directory.read_manifest()["site"]
    offer, policy = parse_head(Offer, own["offer"]), Policy.model_validate(own["policy"])
    code = SiteCode(own["code"], objects)
    return Consent(
        own["name"], offer, policy, code, own["model"], own["data"], own["shares_scores"]
    )


def has_joined(directory: RunDirectory, consent: Consent, overwrite: bool = False) -> bool:
    """Whether the directory is this site's in this run. Raises InputError if it cannot go on.

    The coordinator counts on its key and states, so `overwrite` never clears such a directory. It
    only allows other options, until the encoding is agreed.
    """
    if not directory.manifest.exists() or directory.read_manifest()["kind"] != SITE:
        return False
    stored, adopted = read_consent(directory, consent.code.objects), has_adopted(directory)
    if (stored.offer.run, stored.name) != (consent.offer.run, consent.name):
        return False
    if stored != consent and (adopted or not overwrite):
        other = "" if adopted or consent.flower else " To change them, pass --overwrite."
        raise InputError(
            f"This site joined from {directory.path} with other options. Give the same ones, or "
            f"go on with `unalike resume`.{other}"
        )
    return True


def check_invite(directory: RunDirectory, invite: Invite, say: Callable[[str], None]) -> None:
    """Before another run's files go: wait for the coordinator, and see that it takes a new site.

    No task is answered, so the site's own log is given the same one next.
    """
    kept = f"{directory.path} is as it was."
    with TemporaryDirectory() as folder, TaskClient(invite, Path(folder), say) as link:
        try:
            task = link.next()
        except InputError as error:
            raise InputError(f"{error} {kept}") from None
    if task is None:
        raise InputError(f"That invite's run has finished. Ask for another invite. {kept}")
    if task.head.get("kind") != "hello":
        raise InputError(
            f"{quoted(invite.name)} has joined that run from another directory. Go on there with "
            f"`unalike resume`, or ask for an invite under a new name. {kept}"
        )


def open_site(
    directory: RunDirectory,
    consent: Consent,
    source: Any,
    progress: Progress,
    earlier: EarlierRun | None = None,
) -> Site:
    """`source` is as for `read_dataset`. Raises InputError if the data has changed."""
    dataset = read_dataset(directory.experiment(), consent.name, source)
    dataset = dataset.following(RowHistory.find(directory.earlier_history))
    client = TorchClient(directory, consent, dataset, progress, earlier)
    if earlier and (privacy := consent.experiment.uplink.privacy) and privacy.level == "record":
        file = budget_file(directory.budgets / consent.offer.run, 0)
        carry_budgets(earlier, privacy, {consent.name: file})
    if has_adopted(directory):
        _ = client.context
    return Site(client, directory.path, progress.say, progress.notice)


def read_dataset(experiment: Experiment, name: str, given: object = None) -> SiteDataset:
    """`given` is the site's data where that came from Python, or its dataset if that is read."""
    if isinstance(given, SiteDataset):
        return given
    if (source := experiment.data.source if given is None else given) is None:
        raise InputError("This site was given its data from Python. Pass it again as `source`.")
    dtype = getattr(torch, experiment.train.dtype)
    dataset = read_site(experiment.data, experiment.seed, name, source, dtype)
    if experiment.compare.external and experiment.uplink.secure:
        return dataset.without_masks()
    return dataset


def write_adopted(
    directory: RunDirectory, rows: SiteDataset, encoding: Encoding, public: Message
) -> None:
    mark = rows.prepared(encoding).fingerprint
    if rows.history:
        rows.history.write(directory.history)
    directory.wire.mkdir(exist_ok=True)
    replace_file(directory.wire / "public.safetensors", file_content(public))
    write_json(directory.wire / "encoding.json", {"encoding": encoding.to_json(), "data": mark})


def has_adopted(directory: RunDirectory) -> bool:
    return (directory.wire / "encoding.json").exists()


def prepare_adopted(directory: RunDirectory, given: object = None) -> PreparedData:
    """Its rows under the agreed encoding. `given` is as for `read_dataset`."""
    if not has_adopted(directory):
        raise InputError(
            f"{directory.path} holds no agreed encoding. If this site has taken part from another "
            "directory, go on there with `unalike resume`. If that is lost, ask for an invite "
            "under a new name."
        )
    given = read_dataset(directory.experiment(), directory.read_manifest()["site"]["name"], given)
    adopted = read_json(directory.wire / "encoding.json")
    given = given.following(RowHistory.find(directory.earlier_history))
    data = given.prepared(Encoding.from_json(adopted["encoding"]))
    if data.fingerprint != adopted["data"]:
        raise InputError(
            f"The data changed since the site in {directory.path} joined. Put back what it had."
        )
    public = read_file(directory.wire / "public.safetensors").get("public", {}).get("x")
    exposed = bool(directory.experiment().compare.external)
    return replace(data, rows=replace(data.rows, public=public, exposed=exposed))


class TorchClient(SiteClient):
    def __init__(
        self,
        directory: RunDirectory,
        consent: Consent,
        dataset: SiteDataset,
        progress: Progress,
        earlier: EarlierRun | None = None,
    ) -> None:
        self._earlier = earlier
        self.directory, self.consent, self.progress = directory, consent, progress
        self.scope, self.work, self._dataset = consent.scope(), directory.work / "joined", dataset

    @cached_property
    def context(self) -> LocalContext:
        """The rows under the agreed encoding, with what trains on them and judges them."""
        data = prepare_adopted(self.directory, self._dataset)
        context = load_context(self.directory.experiment(), data, self.consent.code.objects)
        context.begin(self.directory, self.progress)
        return context

    @property
    def results(self) -> SiteResults:
        update = Update(self._earlier, self.context.data.encode is None) if self._earlier else None
        return SiteResults(
            self.directory, self.work, self.consent, self.context, self.progress, update
        )

    def greet(self, task: Greeting) -> None:
        offer, history = self.consent.offer, self.directory.earlier_history
        if task.run is None:
            return
        if task.run != offer.run:
            raise InputError(
                "The coordinator serves an update, and this site has agreed to another run. Join "
                "with `unalike join --from DIR`, where DIR is this site's directory of the last "
                f"run, or {self.directory.path} if it was in none."
            )
        if task.afresh and history.exists():
            (self.directory.wire / "encoding.json").unlink(missing_ok=True)
            history.unlink()
            self._dataset = self._dataset.following(None)
        elif self.consent.name in offer.after and not (task.afresh or history.exists()):
            raise InputError(
                "The earlier models hold this site's rows, which must not become test rows. Join "
                "with --from and this site's directory of the last run. If that is lost, have the "
                "operator revoke this site and invite it again, so that the update starts anew."
            )

    def describe(self) -> dict[str, Any]:
        own = self._dataset
        counts = {
            split: disclosed_rows(count, people, own.min_count, split == "train")
            for split, count, people in zip(SPLITS, own.counts, own.people)
        }
        if self.scope.noise:
            counts = {"train": min(counts["train"], 1), "validation": 0, "test": 0}
        elif self.scope.external and sum(own.people) < fewest_to_send(own.min_count):
            counts["test"] = 0  # Or a refit would have it train.
        recovers = not self.consent.flower
        return {"target": own.target, "pictures": own.pictures, "recovers": recovers, **counts}

    def survey(self, op: str, message: Body, secret: bytes) -> tuple[Message, Channels]:
        question = decode(message.read())
        return self._dataset.answer(op, question, secret), questions.channels(op, question)

    def adopt(self, task: Adopt, public: Body) -> dict[str, Any]:
        encoding = Encoding.from_json(task.encoding)
        self._write_adopted(encoding, decode(public.read()))
        vars(self).pop("context", None)
        train = int(self.context.disclosed.train[0])
        return {"train": min(train, 1) if self.scope.noise else train}

    def _write_adopted(self, encoding: Encoding, public: Message) -> None:
        write_adopted(self.directory, self._dataset, encoding, public)

    def open_training(self, task: Work) -> "TorchTraining":
        experiment = self.consent.check_training(task.settings, task.model, self.context.task)
        training = TorchTraining(self, task.training, json.dumps(experiment.plain()))
        plan = training.plan
        if plan.needs_pool or (plan.needs_public and self.context.rows.public is None):
            raise not_agreed("its rows")
        return training

    def choose(self, task: Mapping[str, Any]) -> tuple[Message, Channels]:
        asked = parse_head(Choose, task)
        return self.results.choose(asked), blending.channels(asked.op, len(asked.offered))

    def in_fold(self, fold: int) -> "FoldClient":
        if not (self.scope.external and has_adopted(self.directory)):
            raise not_agreed("an outside validation")
        return FoldClient(self, fold, self._dataset.in_fold(left_out=False))

    def score_left_out(self, task: Mapping[str, Any], model: Body) -> dict[str, Any] | None:
        asked, welcome = parse_head(ExternalTask, task), decode(model.read())
        shared = score_left_out(asked, welcome, self._dataset, self.consent, self.work)
        return shared.model_dump() if shared else None

    def close(self, task: Mapping[str, Any], logs: Body) -> dict[str, Any] | None:
        shared = self.results.close(parse_head(Close, task), decode(logs.read()))
        return shared.model_dump() if shared else None


class FoldClient(TorchClient):
    """The same site under a fold's encoding. All that it stores goes when the run is over."""

    def __init__(self, whole: TorchClient, fold: int, dataset: SiteDataset) -> None:
        super().__init__(whole.directory, whole.consent, dataset, Progress(False))
        self.work = whole.work / f"fold.{fold}"
        self._adopted = RunDirectory(self.work)

    @cached_property
    def context(self) -> LocalContext:
        wire = self._adopted.wire
        encoding = Encoding.from_json(read_json(wire / "encoding.json")["encoding"])
        public = read_file(wire / "public.safetensors").get("public", {}).get("x")
        data = self._dataset.prepared(encoding)
        data = replace(
            data, rows=replace(data.rows, public=public, for_strangers=True, exposed=True)
        )
        return load_context(self.directory.experiment(), data, self.consent.code.objects)

    def _write_adopted(self, encoding: Encoding, public: Message) -> None:
        self.work.mkdir(parents=True, exist_ok=True)
        write_adopted(self._adopted, self._dataset, encoding, public)


class TorchTraining(SiteTraining):
    # As the `ClientRuntime` names the states of its first client.
    state_prefix = "0."

    def __init__(self, client: TorchClient, name: str, settings: str) -> None:
        self._client, self._settings, self._name = client, settings, client.consent.name
        self.plan = plan = client.context.runtime.plan(settings)
        self._model = plan.model_of(0, self._name)
        self.scope = client.consent.scope_of(plan, self._model)
        self.masked = bool(plan.experiment.uplink.secure)
        self.sign = None if plan.experiment.data.changes else plan.metric.sign
        self.folder, self.states = client.work / name, client.work / name / "states"

    def run(self, task: Work, version: int, message: Body) -> tuple[Done, Iterable[Bytes] | None]:
        client, progress, experiment = self._client, self._client.progress, self.plan.experiment
        channels, models = self._check_question(task), self.folder / "models"
        if task.store:
            # A model that is delivered again must not rest on a file from before.
            shutil.rmtree(models, ignore_errors=True)
            models.mkdir()
        request = ClientRequest(
            self._settings,
            self._model,
            task.op,
            task.round,
            task.tick,
            self._name,
            message.read(),
            str(self.states),
            version=version,
            effort=task.effort,
            clip=task.clip,
            budgets=str(client.results.budgets),
            models_folder=str(models) if task.store else None,
            all_rows=task.all_rows,
        )
        reply = client.context.runtime.handle(request)
        for notice in reply.notices:
            progress.notice(notice)
        if task.op in (DELIVER, PERIODS):
            client.results.keep(task, reply)
            return Done(), None
        if reply.wrote_state:
            flush([self.state_file(task.tick)])
        if task.op != VALIDATE:
            progress.hint(f"{experiment.method.label}: round {task.round}.")
        if reply.withheld:
            progress.notice(f"{quoted(self._name)}: {ONLY_RECEIVES}")
        done = Done(
            wrote_state=reply.wrote_state,
            fault=reply.fault,
            trained=reply.work > 0,
            share=reply.share,
            # It is of one site's update, which masks and noise are there to hide.
            error=None if self.masked or experiment.uplink.level == "client" else reply.error,
            spent=reply.spent,
            withheld=reply.withheld,
        )
        return done, [reply.content] if channels else None

    def decode_reply(self, task: Work, content: Bytes) -> tuple[Message, Channels]:
        return decode(content), self._check_question(task)

    def start_staged_sum(
        self, message: Message, weight: float, channels: Channels
    ) -> Callable[[str, Body], Reply]:
        masker = Masker(self._name, message, weight, channels, self.scope.min_sites)

        def answer(stage: str, question: Body) -> Reply:
            try:
                return {}, pieces(masker.answer(stage, decode(question.read())))
            except Declined as error:
                return {"fault": str(error)[:500]}, ()

        return answer

    def check_restart(self, task: Work, lost: Path) -> None:
        if not can_restart(self._client.context.experiment, task.round):
            raise InputError(
                f"{lost} is missing or damaged, and too little of the privacy budget is left to "
                "train again. Restore the file from a backup, and go on with `unalike resume`."
            )

    def _check_question(self, task: Work) -> Channels:
        """The channels that its reply travels on. Raises InputError unless it may be asked."""
        plan, trains = self.plan, task.op in self.plan.method.ops
        others = {DELIVER: True, VALIDATE: self._client.consent.validates, PERIODS: plan.periods}
        clips = trains and plan.experiment.uplink.level == "client"
        if not (trains or others.get(task.op)) or (task.clip is None) == clips:
            raise not_agreed(f"the question {quoted(task.op)}")
        if task.all_rows and not plan.experiment.refits:
            raise not_agreed("training on its validation and test rows")
        if not trains:
            return {"validation": VALIDATION} | (IMPROVED if task.own_round else {})
        layout = plan.functional_model(self._model).layout
        uplink = plan.uplink(task.op, layout, task.tick, task.clip)
        if self.masked and uplink.declared and not can_add(uplink.declared):
            raise not_agreed("a reply that no secure sum can hide")
        return uplink.summed if self.masked else uplink.declared
