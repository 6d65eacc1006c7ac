"""The premises of a run or comparison whose rows are at hand."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from unalike.data.prepare import prepare
from unalike.data.prepared import Prepared
from unalike.data.ranges import Ranges, measure_ranges
from unalike.data.rows import SPLITS
from unalike.data.settings import NAMED
from unalike.engine import executors
from unalike.engine.clock import mean_labels
from unalike.engine.directory import RunDirectory
from unalike.engine.files import json_line, replace_file
from unalike.engine.host import Host
from unalike.engine.plan import Plan
from unalike.engine.simulation import census_of, disclosed_census
from unalike.engine.traces import read_trace
from unalike.experiment.schema import Experiment
from unalike.study.premises import Premises, check_at_once
from unalike.study.progress import Progress


class Grounds(Premises):
    """Making one reads the data, unless it is `Prepared`, and refuses what cannot work."""

    def __init__(self, experiment: Experiment, given: object, objects: Mapping[str, Any]) -> None:
        executors.check(experiment.engine)
        as_named = given is None or isinstance(given, Prepared)
        check_at_once(experiment, as_named and experiment.data.source in NAMED)
        if not isinstance(given, Prepared):
            dtype = getattr(torch, experiment.train.dtype)
            given = prepare(experiment.data, experiment.seed, given, dtype)
        self.data, self.rows = given, given.rows
        super().__init__(
            experiment, census_of(self.rows), given.encoding, objects, self.rows.public
        )
        self.host = Host(self.rows, given.encoding, objects)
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
        self.host.shares(plan)
