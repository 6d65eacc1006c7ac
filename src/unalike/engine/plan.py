"""An experiment made concrete: its method, and a blueprint for each architecture."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

import unalike.methods  # noqa: F401 (fills the registry)
from unalike.core.corrections import CORRECTIONS
from unalike.core.errors import InputError, quoted, suggestion
from unalike.core.method import Method
from unalike.core.metrics import metric_for
from unalike.core.registry import METHODS
from unalike.core.task import Task
from unalike.experiment.schema import EngineSettings, Experiment, MethodSettings
from unalike.experiment.validation import validated
from unalike.models.blueprint import Blueprint
from unalike.models.workshop import Workshop, label
from unalike.training import kernels


class Plan:
    """Any process makes the same plan from the same settings, which name a method and a model.

    A `tuned` plan's modules run faster, but only through their blueprints.
    """

    def __init__(
        self, experiment: Experiment, task: Task, objects: Mapping[str, Any], tuned: bool = False
    ) -> None:
        self._tuned = tuned
        self.experiment, self.task, self._objects = experiment, task, objects
        self.method = make_method(experiment.method)
        self.metric = metric_for(experiment.metric, task)
        self.dtype: torch.dtype = getattr(torch, experiment.train.dtype)
        self._blueprints: dict[str, Blueprint] = {}
        self._devices = devices(experiment.engine)

    def device(self, place: int) -> torch.device:
        return self._devices[place % len(self._devices)]

    def model_of(self, number: int, client: str) -> str:
        models = self.experiment.model
        return models.clients.get(client) or models.names[number % len(models.names)]

    def blueprint(self, model: str) -> Blueprint:
        if model not in self._blueprints:
            seed, hidden = self.experiment.seed, self.experiment.model.hidden
            named = self.experiment.model.in_use
            shown = model if [label(name) for name in named].count(label(model)) > 1 else None
            workshop = Workshop(model, self.task, seed, self.dtype, hidden, self._objects, shown)
            self._blueprints[model] = workshop.blueprint(self.method)
            if self._tuned:
                kernels.tune(self._blueprints[model])
        return self._blueprints[model]

    def blueprints(self, clients: Sequence[str]) -> dict[str, Blueprint]:
        """Those that these clients use. Raises InputError if the method cannot work with them."""
        if strangers := self.experiment.model.clients.keys() - set(clients):
            name = min(strangers)
            raise InputError(
                f"model.clients: no client is {quoted(name)}. {suggestion(name, clients)}"
            )
        models = dict.fromkeys(self.model_of(*client) for client in enumerate(clients))
        blueprints = {model: self.blueprint(model) for model in models}
        try:
            self.method.check([blueprint.layout for blueprint in blueprints.values()])
        except InputError as error:
            raise _refusal(self.experiment.method, error) from None
        return blueprints


def make_method(settings: MethodSettings) -> Method:
    name, correction = settings.name or "", settings.correction
    if name not in METHODS:
        raise InputError(f"method.name: there is no {quoted(name)}. {suggestion(name, METHODS)}")
    if correction is not None and correction not in CORRECTIONS:
        hint = suggestion(correction, CORRECTIONS)
        raise InputError(f"method.correction: there is no {quoted(correction)}. {hint}")
    entry = METHODS[name]
    try:
        for key in settings.options.keys() - entry.options.model_fields.keys():
            hint = suggestion(key, ["name", "correction", *entry.options.model_fields])
            raise InputError(f"it has no option {quoted('method.' + key)}. {hint}")
        options = validated(entry.options, settings.options, "method.")
        method = entry.recipe(**dict(options))
        return method if correction is None else method.corrected(CORRECTIONS[correction])
    except InputError as error:
        raise _refusal(settings, error) from None


def with_defaults(experiment: Experiment) -> Experiment:
    """Every option of its method written out, so that a stored run outlives a change of default."""
    if (entry := METHODS.get(experiment.method.name or "")) is None:
        return experiment
    fields = entry.options.model_fields
    defaults = {key: field.default for key, field in fields.items() if field.default is not None}
    return experiment.but(method=defaults | experiment.method.options)


def _refusal(settings: MethodSettings, reason: InputError) -> InputError:
    return InputError(f"The method {quoted(settings.name)} cannot run: {reason}")


def devices(settings: EngineSettings) -> list[torch.device]:
    """The devices that workers are dealt to in turn."""
    gpus = [torch.device("cuda", i) for i in range(torch.cuda.device_count())]
    if settings.device in ("auto", "cpu"):
        return gpus if settings.device == "auto" and gpus else [torch.device("cpu")]
    if chosen := [gpu for gpu in gpus if settings.device in ("cuda", str(gpu))]:
        return chosen
    raise InputError(
        f"engine.device is {quoted(settings.device)}, and torch finds {len(gpus)} GPUs. "
        'Use "cpu", or install a CUDA build of torch.'
    )
