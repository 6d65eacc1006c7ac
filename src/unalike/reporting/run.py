"""A finished run, as its files tell it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unalike.config.experiment import BASELINES
from unalike.core.baselines import baseline_of
from unalike.core.errors import InputError
from unalike.core.figures import as_judged
from unalike.core.metrics import METRICS, Array
from unalike.disclosure.minimums import MIN_PEOPLE, suppressed
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.files import damaged, read_json
from unalike.reporting.logs import Log, read_log


class Labels(NamedTuple):
    """`counts` has a row for each client, and a column for each class. NaN is withheld."""

    classes: list[str]
    clients: list[str]
    counts: Array
    totals: Array


@contextmanager
def blamed(path: Path) -> Iterator[None]:
    """Whatever does not have the expected form in here is put down to that file."""
    try:
        yield
    except InputError:
        raise
    except (FileNotFoundError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged(path) from error


class FinishedRun:
    """An `early` run was stored by a release that gave no verdicts and took no glimpses."""

    def __init__(self, directory: RunDirectory) -> None:
        self.name, manifest = directory.path.name, directory.read_manifest()
        with blamed(directory.manifest):
            settings = manifest["experiment"]
            self.seed, self.version = int(settings["seed"]), str(manifest["versions"]["unalike"])
            self.target: str | None = settings["data"].get("target")
        with blamed(directory.results):
            self.results: dict[str, Any] = read_json(directory.results)
            self.clients = {name: as_judged(own) for name, own in self.results["clients"].items()}
            self.summary = as_judged(self.results["summary"])
            self.methods: dict[str, Any] = self.results.get("methods", {})
            for way in self.results.get("groups", []):
                _drop_small_groups(way)
            self.metric = METRICS[self.results["metric"]]
            self.logs = list(self._logs(directory))
            self.leader = self._leader()
        self.early = "verdict" not in self.results
        self.score = self.metric.title
        self.numeric = self.metric.name in ("rmse", "mae")
        self.labels = _labels(directory.labels, self.numeric)
        self.findings = _findings(directory.inspection)

    def _logs(self, directory: RunDirectory) -> Iterator[Log]:
        places: dict[str, tuple[Mapping[str, Any], Path]] = {}
        for name, own in self.methods.items():
            folder = directory.baselines if baseline_of(name) else directory.methods
            places[name] = own["training"], folder / Path(own["log"]).name
        if not places:
            places[self.results["method"]] = self.results["training"], directory.rounds
            for name in BASELINES:
                course, path = self.results["baselines"].get(name), directory.baselines / name
                # A baseline that is the run's own method has no log of its own.
                if course and name not in places:
                    places[name] = course, path.with_suffix(".jsonl")
        for name, (course, path) in places.items():
            with blamed(path):
                log = read_log(name, course, path)
            yield log

    def _leader(self) -> Log | None:
        """The winner, or else the federated method that did best on validation rows."""

        def merit(log: Log) -> tuple[bool, float]:
            key, sign = (
                ("validation_loss", -1) if self.metric.fickle else ("score", self.metric.sign)
            )
            best = max((sign * getattr(own, key) for own in log.having(key)), default=-np.inf)
            return log.name == self.results.get("winner"), best

        return max((log for log in self.logs if not baseline_of(log.name)), key=merit, default=None)


def _drop_small_groups(way: dict[str, Any]) -> None:
    """Earlier releases stored a group of any size."""
    if "too_small" in way or way["column"] is None:
        return
    kept = {name: own for name, own in way["groups"].items() if own["rows"] >= MIN_PEOPLE}
    rates = [own["tpr"] for own in kept.values() if own["tpr"] is not None]
    gap = max(rates) - min(rates) if len(rates) > 1 else None
    way |= {"groups": kept, "tpr_gap": gap, "too_small": len(way["groups"]) - len(kept)}


def _labels(path: Path, numeric: bool) -> Labels | None:
    if not path.exists():
        return None
    with blamed(path):
        found = read_json(path)
        classes, clients = list(map(str, found["classes"])), found["clients"]
        counts = np.array(list(clients.values()), float).reshape(len(clients), len(classes))
        if "rows" in found:
            totals = np.array([found["rows"][name] for name in clients], float)
            return Labels(classes, list(clients), counts, totals)
        # Earlier releases stored every count, and named the bins by single rows' targets.
        totals = counts.sum(1)
        for own in counts:
            cells = np.repeat(np.arange(len(classes)), own.astype(np.int64))
            own[suppressed(cells, np.arange(len(cells)), len(classes))] = np.nan
        if numeric:
            classes = [f"bin {n} of {len(classes)}" for n in range(1, len(classes) + 1)]
        return Labels(classes, list(clients), counts, totals)


def _findings(path: Path) -> list[str]:
    with blamed(path):
        return list(map(str, read_json(path)["findings"])) if path.exists() else []
