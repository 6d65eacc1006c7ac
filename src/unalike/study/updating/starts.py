"""Start a training from the earlier run's shared weights, where validation rows say that it helps.

Forests and exact regressions have no such weights, and are always fitted anew.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from unalike.config.experiment import Experiment
from unalike.core.baselines import baseline_of
from unalike.core.messages import Tensors
from unalike.core.parts import Layout
from unalike.core.registry import learner_of
from unalike.data.encoding.encoding import Category, Encoding, Number, TableInputs
from unalike.data.table.names import canonical, heading
from unalike.engine.executors.trial_pool import TrialJob
from unalike.engine.plan import make_plan
from unalike.study.context import RunContext
from unalike.study.search_spaces import SearchSpace
from unalike.study.trainings import TrainedMethod, TrainingRunner
from unalike.study.tuning import try_start
from unalike.study.updating.earlier import EarlierRun
from unalike.study.warm_start import INDEX, WarmStarts


@dataclass(frozen=True)
class EarlierWeights:
    earlier: EarlierRun
    context: RunContext

    @cached_property
    def _stored(self) -> WarmStarts | None:
        folder, results = self.earlier.directory.welcome, self.earlier.results
        usable = results and not results.training.collapsed and (folder / INDEX).exists()
        return WarmStarts.read(folder) if usable else None

    def choose(self, trainings: TrainingRunner, experiment: Experiment) -> Tensors:
        """The weights to start from, or none.

        Under privacy scores may choose nothing, and what was paid for is always used.
        """
        stored, context, name = self._stored, self.context, experiment.method.name
        if stored is None or learner_of(name) or baseline_of(name):
            return {}
        model, plan = (
            experiment.model.names[0],
            make_plan(experiment, context.task, context.objects),
        )
        built, earlier = plan.functional_model(model), stored.read_shared(experiment, model)
        weights = fit_weights(earlier, stored.encoding, trainings.backend.encoding, built.layout)
        if not weights or experiment.uplink.privacy:
            return weights
        if not trainings.validation_rows:
            return {}
        space = SearchSpace(experiment, {}, {}, built.probe.cost)
        cold, warm = (try_start(space, own, trainings) for own in ({}, weights))
        return weights if warm.badness < cold.badness else {}


@dataclass(frozen=True, kw_only=True)
class WarmRunner(TrainingRunner):
    """Each training in full starts from the earlier `weights`, where they help."""

    weights: EarlierWeights

    def job(self, experiment: Experiment, role: str, log: Path, shown: bool = True) -> TrialJob:
        job = super().job(experiment, role, log, shown)
        return replace(job, weights=self.weights.choose(self, experiment))

    def finish(self, job: TrialJob, models: Path | None) -> TrainedMethod:
        done = super().finish(job, models)
        return replace(done, summary=done.summary.but(warm_start=True)) if job.weights else done


def fit_weights(weights: Tensors, was: Encoding, now: Encoding, layout: Layout) -> Tensors:
    """Those that fit `layout`, changed so that they give the same predictions under `now`.

    A new column or category starts with no effect. Other classes need another head.
    """
    found = {name: own.double() for name, own in weights.items() if name in layout.initial}
    if isinstance(was.features, TableInputs) and isinstance(now.features, TableInputs):
        matrices = (name for name, own in layout.initial.items() if own.dim() == 2)
        first = next(matrices, "")
        widths = [own[first].shape[-1] for own in (found, layout.initial) if first in own]
        if widths == [*was.features.shape, *now.features.shape]:
            _move_inputs(found, first, was.features, now.features)
    head = sorted(layout.head & found.keys())
    if (was.classes, was.target.kind) != (now.classes, now.target.kind):
        found = {name: own for name, own in found.items() if name not in head}
    elif now.task.kind == "regression":
        for name in head:
            shift = (was.target.mean - now.target.mean) * name.endswith("bias")
            found[name] = (found[name] * was.target.scale + shift) / now.target.scale
    fitting = (name for name, own in found.items() if own.shape == layout.initial[name].shape)
    return {name: found[name].to(layout.initial[name].dtype) for name in fitting}


def _move_inputs(weights: Tensors, first: str, was: TableInputs, now: TableInputs) -> None:
    """The first layer's weights go to their inputs' new places, means and scales."""
    old, before = weights[first], {heading(own.name): (own, at) for own, at in was.placed}
    new, shift = old.new_zeros(len(old), *now.shape), old.new_zeros(len(old))
    for column, at in now.placed:
        earlier, place = before.get(heading(column.name), (None, at))
        moved = torch.zeros_like(shift)
        if isinstance(column, Number) and isinstance(earlier, Number):
            new[:, at.start] = old[:, place.start] * column.scale / earlier.scale
            moved = old[:, place.start] * (column.mean - earlier.mean) / earlier.scale
        elif isinstance(column, Category) and isinstance(earlier, Category):
            known = {canonical(value): i for i, value in enumerate(earlier.values, place.start)}
            for i, value in enumerate(map(canonical, column.values), at.start):
                new[:, i] = old[:, known[value]] if value in known else 0
        else:
            continue
        shift += moved
        if column.indicator:
            # A missing number is 0 under both encodings, so it must not feel the shift.
            new[:, at.stop - 1] = old[:, place.stop - 1] * earlier.indicator - moved
    weights[first] = new
    if (bias := first.removesuffix("weight") + "bias") in weights:
        weights[bias] = weights[bias] + shift
