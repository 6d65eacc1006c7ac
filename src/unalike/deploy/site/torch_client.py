"""A PyTorch site's answers. It runs the same `ClientRuntime` that a simulation does."""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from unalike.aggregation.secure.double_masking import Declined, Masker
from unalike.core.channels import Channels
from unalike.core.errors import InputError, quoted
from unalike.core.files import flush, read_json
from unalike.core.messages import Bytes, Message, decode, pieces
from unalike.data.agreement import questions
from unalike.data.encoding.encoding import Encoding
from unalike.data.prepare import SiteDataset
from unalike.data.rows import SPLITS
from unalike.deploy.https.payloads import Body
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
from unalike.deploy.site.consent import Consent
from unalike.deploy.site.dataset import has_adopted, prepare_adopted, write_adopted
from unalike.deploy.site.external import score_left_out
from unalike.deploy.site.handler import Reply, SiteClient, SiteTraining
from unalike.deploy.site.results import SiteResults
from unalike.disclosure.gate import not_agreed
from unalike.disclosure.minimums import ONLY_RECEIVES, disclosed_rows, fewest_to_send
from unalike.engine.client.evaluation import IMPROVED, VALIDATION
from unalike.engine.recovery import can_restart
from unalike.engine.requests import DELIVER, PERIODS, VALIDATE, ClientRequest
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.state_store import read_file
from unalike.study.context import LocalContext, load_context
from unalike.study.evaluation import blending
from unalike.study.progress import Progress
from unalike.study.updating.earlier import EarlierRun
from unalike.study.updating.update import Update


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
