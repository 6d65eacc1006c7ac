"""A light site's rows and results. The user's trainer runs in `training`."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from unalike.core.baselines import ALONE
from unalike.core.errors import InputError
from unalike.core.files import PRIVATE, read_record, replace_file, write_json, write_record
from unalike.core.messages import digest
from unalike.core.metrics import metric_for
from unalike.data.encoding.encoding import Encoding
from unalike.deploy.https.payloads import Body
from unalike.deploy.light import consent, rows
from unalike.deploy.light.scoring import Scorer
from unalike.deploy.light.trainer import Array, Brief, Trainer
from unalike.deploy.light.training import EncodedRows, LightTraining, derive_seed
from unalike.deploy.protocol.tasks import Adopt, Close, Work, parse_head
from unalike.deploy.site.client import SiteClient
from unalike.disclosure.declarations import Scope
from unalike.disclosure.minimums import disclosed_rows


class LightClient(SiteClient):
    """The site `name`, in a run of these `settings`. `given` are its rows."""

    def __init__(
        self,
        name: str,
        settings: Mapping[str, Any],
        scope: Scope,
        build: Callable[[Brief], Trainer],
        given: rows.Given,
        folder: Path,
    ) -> None:
        self._name, self._settings, self.scope = name, settings, scope
        self._build, self._given = build, given
        self._folder, self.work = folder, folder / "checkpoints"
        data = settings["data"]
        self._counts = rows.count_rows(given, data["schema"])
        columns = data["schema"].get("columns", {}).items()
        categories = [name for name, own in columns if all(isinstance(v, str) for v in own)]
        self._people = rows.find_people(given, data.get("group"), categories, scope.min_count)

    def describe(self) -> dict[str, Any]:
        counts = {split: self._disclose_count(split) for split in rows.SPLITS}
        return {"target": self._settings["data"].get("target", "y"), "light": True, **counts}

    def adopt(self, task: Adopt, public: Body) -> dict[str, Any]:
        mark = _fingerprint(self._encode(Encoding.from_json(task.encoding)))
        write_record(self._folder / "encoding.json", {"encoding": task.encoding, "data": mark})
        vars(self).pop("_rows", None)
        return {}

    def open_training(self, task: Work) -> LightTraining:
        settings, encoded = task.settings, self._rows
        consent.check_settings(settings, [self._settings["method"]["name"]])
        brief = Brief(
            site=self._name,
            shape=encoded.splits["train"][0].shape[1:],
            classes=len(encoded.scorer.target.classes or ()) or None,
            model=task.model,
            method=settings["method"],
            train=settings["train"],
            seed=derive_seed(settings["seed"], self._name),
        )
        scope = consent.narrow_scope(self.scope, settings["method"]["name"])
        return LightTraining(self._build(brief), brief, encoded, scope, self.work / task.training)

    def close(self, task: Mapping[str, Any], logs: Body) -> dict[str, Any] | None:
        asked, metric = parse_head(Close, task), self._rows.scorer.metric
        baseline, trained = asked.baselines.get(ALONE), asked.trained[asked.leader]
        score, model_digest = self._keep_model(asked.leader, "model.safetensors")
        alone = self._keep_model(baseline, "alone.safetensors")[0] if baseline else None
        gain = None if score is None or alone is None else metric.sign * (score - alone) + 0.0
        figures = {"score": score, "alone": alone, "gain": gain}
        entry = {"rows": self._counts, **figures, "digest": model_digest}
        entry |= dict(zip(("rounds", "bytes_up", "bytes_down"), trained.traffic))
        found = {"metric": metric.name, "method": trained.settings["method"]["name"]}
        found |= {"site": self._name, "sites": asked.sites, "clients": {self._name: entry}}
        write_json(self._folder / "results.json", {"format": 1} | found, mode=0o644)
        test = self._disclose_count("test")
        shared = {"final": figures if test else {}, "test": test, "digest": model_digest}
        return shared if self.scope.shares_scores else None

    @cached_property
    def _rows(self) -> EncodedRows:
        stored, mark = read_record(self._folder / "encoding.json", "encoding", "data")
        encoding = Encoding.from_json(stored)
        if _fingerprint(found := self._encode(encoding)) != mark:
            raise InputError(
                f"The rows changed since the site in {self._folder} joined. Put back what it had."
            )
        x, y = found["train"]
        scorer = Scorer(metric_for(self._settings.get("metric"), encoding.task), encoding.target)
        return EncodedRows(dict.fromkeys(rows.SPLITS, (x[:0], y[:0])) | found, self._people, scorer)

    def _encode(self, encoding: Encoding) -> dict[str, tuple[Array, Array]]:
        # A run from before that key goes on with the rows that it began with.
        confirmed = self._settings["data"].get("confirm", ["*"])
        return rows.encode_rows(self._given, encoding, self._settings["train"]["dtype"], confirmed)

    def _disclose_count(self, split: str) -> int:
        people = len(np.unique(self._people[split]))
        return disclosed_rows(self._counts[split], people, self.scope.min_count, split == "train")

    def _keep_model(self, training: str, file: str) -> list[Any]:
        """Its score and digest. The file is a copy, since the last task may come again."""
        found = read_record(self.work / training / "delivered.json", "score", "digest")
        replace_file(
            self._folder / file,
            (self.work / training / "model.safetensors").read_bytes(),
            mode=PRIVATE,
        )
        return found


def _fingerprint(encoded: Mapping[str, Collection[Array]]) -> str:
    return digest({f"{s} {i}": own for s, pair in encoded.items() for i, own in enumerate(pair)})
