"""The premises of a run or comparison whose rows are at hand."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from unalike.config.experiment import Experiment
from unalike.data.checks.ranges import Ranges, measure_ranges
from unalike.data.config.settings import NAMED
from unalike.data.prepare import prepare
from unalike.data.prepared import PreparedData
from unalike.data.rows import SPLITS
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.executors import selection
from unalike.engine.plan import Plan
from unalike.engine.simulation.backend import census_of, disclosed_census
from unalike.engine.simulation.clock import mean_labels
from unalike.engine.simulation.traces import read_trace
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.files import json_line, replace_file
from unalike.study.context import RunContext, check_at_once
from unalike.study.progress import Progress


class SimulationContext(RunContext):
    """Making one reads the data, unless it is `PreparedData`, and refuses what cannot work."""

    def __init__(self, experiment: Experiment, given: object, objects: Mapping[str, Any]) -> None:
        selection.check(experiment.engine)
        as_named = given is None or isinstance(given, PreparedData)
        check_at_once(experiment, as_named and experiment.data.source in NAMED)
        if not isinstance(given, PreparedData):
            dtype = getattr(torch, experiment.train.dtype)
            given = prepare(experiment.data, experiment.seed, given, dtype)
        self.data, self.rows = given, given.rows
        super().__init__(
            experiment, census_of(self.rows), given.encoding, objects, self.rows.public
        )
        self.runtime = ClientRuntime(self.rows, given.encoding, objects)
        self.disclosed = disclosed_census(self.rows, self.census.train)
        self.notices[:0] = given.notices
        trace = experiment.clock and experiment.clock.trace
        self._trace = trace and repr(sorted(read_trace(trace, self.rows.names).items()))

    @property
    def fingerprints(self) -> dict[str, str]:
        found = {"data": self.data.fingerprint, "models": self.models.hexdigest()}
        if self._trace:
            found["trace"] = hashlib.sha256(self._trace.encode()).hexdigest()
        return found

    @cached_property
    def ranges(self) -> Ranges:
        return measure_ranges(self.rows, self.data.encoding)

    def traits(self) -> dict[str, dict[str, float]]:
        """What may set those who miss rounds apart from the others, beside their size."""
        rows, means = self.rows, mean_labels(self.rows).tolist()
        words = {None: "mean target", 2: "share of the positive class"}
        trains = rows.counts("train").nonzero()[0].tolist()
        own = {rows.names[i]: means[i] for i in trains}
        return {words.get(self.task.classes, "mean class number"): own}

    def open(self, directory: RunDirectory, progress: Progress) -> None:
        """Say what was noticed, and write what does not depend on training."""
        rows = self.rows
        for notice in self.notices:
            progress.notice(notice)
        directory.write_settings()
        lines = (
            json_line({"client": name} | {s: rows.origin[rows.span(i, s)].tolist() for s in SPLITS})
            for i, name in enumerate(rows.names)
        )
        replace_file(directory.splits, b"".join(lines))
        directory.models.mkdir(exist_ok=True)

    def _check_rows(self, plan: Plan) -> None:
        self.runtime.selector(plan)
