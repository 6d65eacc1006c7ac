"""What the sites are invited to. It is settled on stand-ins, before any site's rows are known."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from unalike.config.experiment import Experiment, ModelSettings
from unalike.config.reading import flattened
from unalike.core.baselines import ALONE, baseline_of
from unalike.core.errors import InputError
from unalike.core.registry import learner_of
from unalike.data.encoding.declared import declared
from unalike.data.encoding.encoding import ArrayInputs, Encoding, Target
from unalike.deploy.protocol.offer import Offer, portable, portable_name
from unalike.engine.recipes import with_defaults
from unalike.engine.transport import Census
from unalike.methods import candidates, contenders, default_learners
from unalike.study.context import RunContext, with_learners_model
from unalike.study.plans import plan_comparison, plan_run
from unalike.study.search_spaces import under_method

_STAND_INS = (
    Encoding(features=ArrayInputs(shape=[8]), target=Target(name="y", classes=["a", "b"])),
    Encoding(features=ArrayInputs(shape=[8]), target=Target(name="y", mean=0.0, scale=1.0)),
    Encoding(features=ArrayInputs(shape=[3, 32, 32]), target=Target(name="y", classes=[*"abc"])),
)


@dataclass(frozen=True)
class OfferPlanner:
    """A run that `waits_for_all` can mask with no site to spare."""

    experiment: Experiment
    compare: bool
    objects: Mapping[str, Any]
    waits_for_all: bool

    def make_offer(self, sites: Sequence[str]) -> Offer:
        """Every method and correction that the run may try on any kind of data."""
        experiment, methods = self.experiment, dict[str, None]()
        rows = np.ones(len(sites), np.int64)
        census = Census(list(sites), rows, rows, rows)
        self._check_runs(census)
        named = [experiment.method.name] if experiment.method.name else []
        corrections, names_given = {experiment.method.correction}, dict[str, None]()
        if self.compare:
            grid = flattened(experiment.compare.grid, "compare.grid")
            corrections |= set(grid.get("method.correction", ()))
        for task in (own.task for own in _STAND_INS):
            if self.compare:
                unlike = len(experiment.model.in_use) > 1 or bool(experiment.model.clients)
                names = experiment.compare.methods or [*named, *contenders(task, unlike)]
            else:
                names = named or [name for group in candidates(task) for name in group]
            names_given |= dict.fromkeys(names)
            for method, correction in map(_portable_method, names):
                methods[method] = None
                corrections.add(correction)
        tried = [name for name in methods if not baseline_of(name)]
        named_all, learners = experiment.compare.methods if self.compare else named, []
        if not (named_all or experiment.data.form) and experiment.model == ModelSettings():
            learners = default_learners(experiment.trees, real=True)
            learners = [n for n in learners if self._allows_masks(census, n) is not None]
            tried += [name for name in learners if name not in tried]
        masked = self._maskable(census, [*names_given, *learners, ALONE.value])
        if self.compare and not experiment.compare.methods and set(masked) & set(tried):
            kept = {*masked, *(_portable_method(name)[0] for name in named)}
            tried = [name for name in tried if name in kept]
        return Offer(
            run=secrets.token_hex(16),
            compare=self.compare,
            methods=tried,
            masked=masked,
            corrections=sorted(filter(None, corrections)),
            experiment=portable(experiment),
        )

    def _check_runs(self, census: Census) -> None:
        """Raise InputError unless the experiment can run on some kind of data at least."""
        experiment, refusals = self.experiment, []
        for stand_in in self._stand_ins(census):
            try:
                (plan_comparison if self.compare else plan_run)(stand_in(real=True))
                break
            except InputError as refusal:
                refusals.append(refusal)
        else:
            # The user's own model, or a form's, may fit only the sites' rows, not known yet.
            own_code = any(
                name in self.objects or ".py:" in name for name in experiment.model.in_use
            )
            if experiment.data.schema or not (own_code or experiment.data.form):
                raise refusals[0]

    def _maskable(self, census: Census, names: Sequence[str]) -> list[str]:
        """It is settled before the invites are written, since the sites agree to it."""
        uplink = self.experiment.uplink
        spare = 0 if uplink.secure is True or self.waits_for_all else 1
        if not uplink.secure or len(census.names) < uplink.fewest + spare:
            return []
        bare = {
            _portable_method(name)[0]
            for name in names
            if not baseline_of(name) and self._allows_masks(census, name) is False
        }
        return sorted({_portable_method(name)[0] for name in names} - bare)

    def _allows_masks(self, census: Census, name: str) -> bool | None:
        """On stand-ins for the sites' rows; and for a model that fits only those, on another.

        None if the method runs on none of them.
        """
        experiment = self.experiment
        for model in (experiment.model, ModelSettings(name="mlp"), ModelSettings(name="cnn")):
            for stand_in in self._stand_ins(census) if model.in_use else ():
                with suppress(InputError):
                    context = stand_in()
                    candidate = under_method(context, experiment.but(model=model), name)
                    if learner_of(name):
                        context.vet(candidate := with_learners_model(candidate))
                    return context.allows_masks(with_defaults(candidate, self.objects))
        return None

    def _stand_ins(self, census: Census) -> Iterator[Callable[..., RunContext]]:
        experiment = self.experiment
        for encoding in [declared(experiment.data)] if experiment.data.schema else _STAND_INS:
            shape, dtype = encoding.task.shape, getattr(torch, experiment.train.dtype)
            public = torch.zeros(2, *shape, dtype=dtype) if experiment.data.public else None
            yield partial(RunContext, experiment, census, encoding, self.objects, public)


def _portable_method(name: str) -> tuple[str, str]:
    """The method without its folder, and its correction, if the name has one."""
    corrected = "+" in name.rpartition(":")[2]
    base, _, correction = name.rpartition("+") if corrected else (name, "", "")
    return portable_name(base), correction
