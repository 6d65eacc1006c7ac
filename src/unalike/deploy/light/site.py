"""A light site's answer to each task. All that it needs after a kill is in its directory."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from unalike.core import tensor_files
from unalike.core.best_round import reading_of
from unalike.core.errors import InputError, quoted
from unalike.core.files import read_record, replace_file, write_record
from unalike.core.messages import digest
from unalike.core.metrics import metric_for
from unalike.data.encoding.encoding import Encoding
from unalike.deploy.https.bodies import EMPTY, Body
from unalike.deploy.https.payloads import STATE_LOST
from unalike.deploy.light import rows, terms
from unalike.deploy.light.masks import LightMasks
from unalike.deploy.light.scoring import Scorer
from unalike.deploy.light.trainer import Array, Brief, Trainer
from unalike.deploy.light.training import LightTraining, NotFinite, finite, seed_of
from unalike.deploy.site.best_round import Readings
from unalike.disclosure.declarations import VECTOR
from unalike.disclosure.gate import DisclosureGate, unagreed
from unalike.disclosure.minimums import disclosed_rows, fewest_to_send

Head = dict[str, Any]


@dataclass
class LightSite:
    """`min_count` is the site's own, if it has set one."""

    name: str
    offer: Mapping[str, Any]
    build: Callable[[Brief], Trainer]
    given: rows.Given
    counts: Mapping[str, int]
    folder: Path
    shares_scores: bool
    min_count: int | None = None

    def __post_init__(self) -> None:
        self.work, self.results = self.folder / "checkpoints", self.folder / "results.json"
        self.experiment, self._adopted = self.offer["experiment"], self.folder / "encoding.json"
        self._training: tuple[Any, LightTraining] | None = None
        self.scope = terms.scope_of(self.offer, self.min_count, self.shares_scores)
        data = self.experiment["data"]
        columns = data["schema"].get("columns", {}).items()
        categories = [name for name, own in columns if all(isinstance(v, str) for v in own)]
        self._people = rows.find_people(
            self.given, data.get("group"), categories, self.scope.min_count
        )
        self._masks = LightMasks(self.work, self.folder / "spool", self.scope.fewest)

    def answer(self, task: Head, body: Body) -> tuple[Head, Body]:
        """The reply as it leaves. Raises InputError for what this site has not agreed to."""
        method = task["settings"]["method"]["name"] if task.get("kind") == "work" else None
        scope = terms.scope_of(self.offer, self.min_count, self.shares_scores, method)
        head, reply = self._answer(task, body, any(own.masked for own in scope.methods))
        forms = tensor_files.read_forms(reply.path or reply.read())
        shapes = [(key.partition("/")[0], shape) for key, (_, shape) in forms.items()]
        return DisclosureGate(scope).release(task, head, shapes), reply

    def _answer(self, head: Head, body: Body, masked: bool) -> tuple[Head, Body]:
        match head.get("kind"), head.get("op"):
            case "hello", _:
                counts = {split: self._disclosed(split) for split in rows.SPLITS}
                target = self.experiment["data"].get("target", "y")
                return {
                    "target": target,
                    "key": self._masks.key.public,
                    "light": True,
                } | counts, EMPTY
            case "adopt", _:
                mark = _mark(self._encoded(head["encoding"]))
                write_record(self._adopted, {"encoding": head["encoding"], "data": mark})
                for name in ("_rows", "_scorer"):
                    vars(self).pop(name, None)
                return {"key": self._masks.key.public}, EMPTY
            case "mask", op if op == VECTOR:
                return self._masks.further(head)
            case "work", "train" | "@validation" | "@deliver":
                try:
                    return self._work(head, body, masked)
                except NotFinite as fault:
                    return {"fault": str(fault)}, EMPTY
            case "close", _:
                return {"shared": self._close(head)}, EMPTY
        raise unagreed(f"{quoted(head.get('op') or head.get('kind'))}")

    @cached_property
    def _rows(self) -> dict[str, tuple[Array, Array]]:
        encoding, mark = read_record(self._adopted, "encoding", "data")
        if _mark(found := self._encoded(encoding)) != mark:
            raise InputError(
                f"The rows changed since the site in {self.folder} joined. Put back what it had."
            )
        x, y = found["train"]
        return dict.fromkeys(rows.SPLITS, (x[:0], y[:0])) | found

    @cached_property
    def _scorer(self) -> Scorer:
        encoding = Encoding.from_json(*read_record(self._adopted, "encoding"))
        return Scorer(metric_for(self.experiment.get("metric"), encoding.task), encoding.target)

    def _encoded(self, encoding: dict[str, Any]) -> dict[str, tuple[Array, Array]]:
        # A run from before that key goes on with the rows that it began with.
        confirmed = self.experiment["data"].get("confirm", ["*"])
        dtype = self.experiment["train"]["dtype"]
        return rows.encode_rows(self.given, Encoding.from_json(encoding), dtype, confirmed)

    def _count_people(self, split: str, among: Any = ...) -> int:
        return len(np.unique(self._people[split][among]))

    def _disclosed(self, split: str) -> int:
        people, least = self._count_people(split), self.scope.min_count
        return disclosed_rows(self.counts[split], people, least, split == "train")

    def _work(self, task: Head, message: Body, masked: bool) -> tuple[Head, Body]:
        if task["op"] == "@deliver" and not task.get("store"):
            # Its predictions would serve only a choice among methods.
            return {}, EMPTY
        training, readings = self._training_for(task), Readings(self._of(task["training"]))
        task = task | {"keep": [*task["keep"], *readings.versions]}
        if task["op"] == "@deliver":
            task["version"] = readings.version_to_keep(task["round"], task["version"])
        if training.has_lost(task["version"]):
            return {"fault": STATE_LOST}, EMPTY
        training.begin(task, message)
        if task["op"] == "@deliver":
            return self._deliver(task, training)
        if task["op"] == "@validation":
            reply = self._validate(task, training, readings)
            return {}, self._masks.first(task, reply) if masked else reply
        # Copies, since a trainer may shuffle them in place.
        x, y = (own.copy() for own in self._rows["train"])
        wrote_state, reply = training.train(task, message, x, y, self.folder / "spool")
        done = {"wrote_state": wrote_state, "trained": True}
        if masked:
            return done, self._masks.first(task, reply)
        if reply.size and self._count_people("train") < fewest_to_send(self.scope.min_count):
            return done | {"withheld": True}, EMPTY
        return done, reply

    def _validate(self, task: Head, training: LightTraining, readings: Readings) -> Body:
        x, y = self._rows["validation"]
        known = y >= 0 if self._scorer.target.classes else ...
        reply = {"validation/sums": np.zeros(4)}
        if self._count_people("validation", known) >= self.scope.min_count:
            reply["validation/sums"] = finite(self._scorer.sums(training.outputs(x), y))
        if task.get("own_round"):
            sums = reply["validation/sums"].tolist()
            improved = bool(sums[0]) and readings.note(
                task["round"], reading_of(sums, self._scorer.metric.sign), task["version"]
            )
            reply["improved/clients"] = np.array(improved, np.int64)
        return Body.of(tensor_files.pieces(reply), self.folder / "spool")

    def _deliver(self, task: Head, training: LightTraining) -> tuple[Head, Body]:
        (x, y), folder, weights = self._rows["test"], self._of(task["training"]), training.weights()
        tensor_files.save_arrays(folder / "model.safetensors", weights)
        score = self._scorer.score(training.outputs(x), y)
        write_record(folder / "delivered.json", {"score": score, "digest": digest(weights)})
        return {}, EMPTY

    def _training_for(self, task: Head) -> LightTraining:
        settings, key = task["settings"], [task[own] for own in ("training", "settings", "model")]
        if self._training is None or self._training[0] != key:
            terms.check_settings(settings, [self.experiment["method"]["name"]])
            brief = Brief(
                site=self.name,
                shape=self._rows["train"][0].shape[1:],
                classes=len(self._scorer.target.classes or ()) or None,
                model=task["model"],
                method=settings["method"],
                train=settings["train"],
                seed=seed_of(settings["seed"], self.name),
            )
            self._training = (
                key,
                LightTraining(self.build(brief), brief, self._of(task["training"])),
            )
        return self._training[1]

    def _close(self, task: Head) -> Head | None:
        """Write the results, and return what may leave of them."""
        leader, baseline = task["leader"], task["baselines"].get("alone")
        score, model_digest = self._keep(leader, "model.safetensors")
        alone = self._keep(baseline, "alone.safetensors")[0] if baseline else None
        gain = (
            None
            if score is None or alone is None
            else self._scorer.metric.sign * (score - alone) + 0.0
        )
        figures, trained = {"score": score, "alone": alone, "gain": gain}, task["trained"][leader]
        entry = {"rows": dict(self.counts), **figures, "digest": model_digest}
        entry |= dict(zip(("rounds", "bytes_up", "bytes_down"), trained["traffic"]))
        found = {
            "metric": self._scorer.metric.name,
            "method": trained["settings"]["method"]["name"],
        }
        found |= {"site": self.name, "sites": task["sites"]}
        write_record(self.results, {**found, "clients": {self.name: entry}}, 0o644)
        test = self._disclosed("test")
        shared = {"final": figures if test else {}, "test": test, "digest": model_digest}
        return shared if self.shares_scores else None

    def _keep(self, role: str, file: str) -> list[Any]:
        """A copy, since the last task may come again."""
        found = read_record(self._of(role) / "delivered.json", "score", "digest")
        replace_file(self.folder / file, (self._of(role) / "model.safetensors").read_bytes())
        return found

    def _of(self, role: str) -> Path:
        if not re.fullmatch("[a-z0-9-]{1,40}", role):
            raise unagreed(f"the training {quoted(role)}")
        return self.work / role


def _mark(encoded: Mapping[str, Collection[Array]]) -> str:
    named = {f"{split} {i}": own for split, pair in encoded.items() for i, own in enumerate(pair)}
    return digest(named)
