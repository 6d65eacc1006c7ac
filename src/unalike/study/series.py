"""`compare` from end to end: a comparison for each fold, or each seed and point of a sweep.

Each stands alone, tuning included: one seed's validation rows are another's test rows. The first is
in the directory itself, and is done last, since its results sum up the others'.
"""

import time
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np

from unalike.config.experiment import Experiment
from unalike.config.reading import flattened, overridden
from unalike.core.errors import InputError, quoted
from unalike.data.splitting.splits import count_folds
from unalike.engine.storage.directory import COMPARISON, RunDirectory
from unalike.engine.storage.files import read_json
from unalike.study.comparison import Comparison
from unalike.study.conclusion import conclude
from unalike.study.evaluation.evidence import cross_fit
from unalike.study.progress import Progress
from unalike.study.simulation_context import SimulationContext

_SMALL_TABLE, _MOST_FOLDS = 5000, 5
_FIGURES = ("mean", "weighted", "worst", "std", "gain", "bytes_up", "bytes_down")


class ComparisonSeries:
    """Making one reads the data and refuses what cannot work. It writes nothing."""

    kind = COMPARISON

    def __init__(self, experiment: Experiment, given: object, objects: Mapping[str, Any]) -> None:
        self._started = time.monotonic()
        self.experiment, self._given, self._objects = experiment, given, objects
        sweep = flattened(experiment.compare.sweep, "compare.sweep")
        for key in sweep:
            if key.startswith("compare.") or key in ("seed", "metric", "method.name"):
                raise InputError(
                    f"compare.sweep cannot vary {quoted(key)}. Remove it; compare.seeds and "
                    "compare.methods vary the seed and the method."
                )
        self._sweep = [dict(zip(sweep, values)) for values in product(*sweep.values())]
        seeds = range(experiment.seed, experiment.seed + experiment.compare.seeds)
        self._points = [values | {"seed": seed} for values in self._sweep for seed in seeds]
        # So that a bad value is refused now, and not hours on.
        for values in self._sweep[1:]:
            self._comparison(values, first=False)
        self._first = self._comparison(self._points[0], first=True)
        self.context = self._first.context
        count = _count_folds(self.context, len(self._points))
        self._folds = [self._points[0] | {"data.fold": fold} for fold in range(1, count)]
        try:
            for values in self._folds:
                self._comparison(values, first=False)
        except InputError as error:
            if experiment.compare.cross_fit is True:
                raise InputError(f"compare.cross_fit: {error}") from None
            self._folds = []
        self._points += self._folds

    def carry_out(
        self, directory: RunDirectory, workers: int | None, progress: Progress
    ) -> dict[str, Any]:
        budget, count = self.experiment.compare.budget, len(self._points)

        def end(left: int) -> float | None:
            now = time.monotonic()
            return None if budget is None else now + (self._started + budget - now) / left

        others = []
        for number, point in enumerate(self._points[1:], 1):
            place = RunDirectory(directory.repeats / str(number))
            if not place.results.exists():
                progress.say(f"Comparison {number} of {count}: {_described(point)}.")
                comparison = self._comparison(point, first=False)
                context, own = comparison.context, progress.fresh()
                with place.locked():
                    if not place.manifest.exists():
                        place.start(context.experiment, context.fingerprints, self.kind)
                    found = comparison.carry_out(place, workers, own, end(count - number + 1))
                    conclude(context, place, found, own, tuned=True)
            others.append(read_json(place.results))
        if others:
            progress.say(f"Comparison {count} of {count}: {_described(self._points[0])}.")
        found = self._first.carry_out(directory, workers, progress, end(1))
        if self._folds:
            cross_fit([found, *others])
        elif others:
            found["series"] = self._table([found, *others])
        return conclude(self.context, directory, found, progress, tuned=True)

    def _comparison(self, values: Mapping[str, Any], first: bool) -> Comparison:
        # Its own sweep has just its values, which tuning then leaves as they are.
        own = {key: [value] for key, value in values.items() if key not in ("seed", "data.fold")}
        experiment = overridden(self.experiment, values).but(compare={"seeds": 1, "sweep": own})
        if not first:
            experiment = experiment.but(report={"html": False, "contributions": False})
        return Comparison(experiment, self._given, self._objects)

    def _table(self, every: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """For each point of the sweep: each figure's mean over the seeds, and its spread."""
        seeds, table = self.experiment.compare.seeds, []
        for i, values in enumerate(self._sweep):
            runs = every[i * seeds : (i + 1) * seeds]
            names = [n for n in runs[0]["methods"] if all(n in run["methods"] for run in runs)]
            methods = {name: _over_seeds([run["methods"][name] for run in runs]) for name in names}
            choice = _over_seeds([run["summary"] for run in runs])
            table.append({"settings": values, "choice": choice, "methods": methods})
            if all("newcomers" in run for run in runs):
                table[-1]["newcomers"] = _over_seeds([run["newcomers"]["summary"] for run in runs])
        return table


def _count_folds(context: SimulationContext, repeats: int) -> int:
    """Unasked, only a plain comparison of a small table is cross-fitted."""
    experiment, rows = context.experiment, context.rows
    compare, data = experiment.compare, experiment.data
    obstacles = {
        "compare.seeds and compare.sweep": repeats > 1,
        "compare.newcomers": compare.newcomers,
        "uplink.privacy, since each fold would spend the budget": experiment.uplink.privacy,
        "data.fold": data.fold,
        "data that changes between rounds": data.changes,
    }
    if compare.cross_fit is True and (found := [key for key, holds in obstacles.items() if holds]):
        raise InputError(f"compare.cross_fit cannot be had with {found[0]}. Remove one of the two.")
    plain = not (compare.methods or compare.grid or compare.budget or experiment.rounds)
    small = bool(context.task.columns) and len(rows.y) <= _SMALL_TABLE
    if any(obstacles.values()) or not (
        plain and small if compare.cross_fit == "auto" else compare.cross_fit
    ):
        return 1
    # A column of splits has no second fold, as reading that will say.
    count = 2 if isinstance(data.split, str) else count_folds(data.split)
    return count if compare.cross_fit is True else min(count, _MOST_FOLDS)


def _over_seeds(summaries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {"by_seed": [summary["weighted"] for summary in summaries]}
    for key in _FIGURES:
        values = [summary[key] for summary in summaries if summary[key] is not None]
        found[key] = float(np.mean(values)) if values else None
        if key in ("weighted", "gain"):
            found[f"{key}_sd"] = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return found


def _described(point: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in point.items())
