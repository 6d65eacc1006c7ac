"""One client's model, loaded from a finished run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unalike.config.arguments import PythonObjects
from unalike.config.reading import stored_experiment
from unalike.core.errors import InputError, listed, quoted, suggestion
from unalike.core.files import read_json
from unalike.core.messages import Tensors
from unalike.core.metrics import Array
from unalike.data.checks.ranges import Range, Ranges
from unalike.data.encoding.encoding import Encoding, OwnValues
from unalike.data.table.names import canonical
from unalike.engine.plan import Plan
from unalike.engine.storage import models, reference_outputs
from unalike.engine.storage.directory import COORDINATOR, RunDirectory
from unalike.models.factory import label
from unalike.models.functional import FunctionalModel
from unalike.training import inference


@dataclass(frozen=True)
class StoredModel:
    """`tensors` are those that the client predicts with, by their names in the layout."""

    plan: Plan
    functional_model: FunctionalModel
    tensors: Tensors
    shared_encoding: Encoding
    own_values: OwnValues
    ranges: Ranges
    collapsed: bool

    @cached_property
    def encoding(self) -> Encoding:
        return self.shared_encoding.widened(self.own_values)

    @property
    def context(self) -> Tensors:
        return {
            key: self.weights[name] for name, key in self.functional_model.layout.context.items()
        }

    @property
    def weights(self) -> Tensors:
        return self.functional_model.layout.initial | self.tensors


Blend = list[tuple[float, StoredModel]]
"""The models that a client predicts with, each with its share. Mostly there is one."""


def load(directory: str | os.PathLike[str], client: str, model: Any, method: Any) -> Blend:
    """`model` and `method` stand in for code that the run was given from Python, or that moved."""
    place = RunDirectory(Path(directory))
    place.check_finished()
    if place.read_manifest()["kind"] == COORDINATOR:
        raise InputError(
            f"{place.path} is a coordinator's, and each site keeps its own model. Give the "
            "directory of a site."
        )
    index, client = read_json(place.index), str(client)
    names = index.get("blends") or index["clients"]
    alike = [name for name in names if canonical(name) == canonical(client)]
    if client not in alike and len(alike) != 1:
        hint = suggestion(client, names)
        raise InputError(f"The run in {place.path} has no client {quoted(client)}. {hint}")
    client, given = (
        client if client in alike else alike[0],
        PythonObjects({"model": model, "method": method}),
    )
    if "blends" not in index:
        return [(1.0, _model(place.models, index, client, given))]
    parts = ((share, place.models / Path(part).name) for part, share in names[client].items())
    return [(s, _model(own, read_json(own / "index.json"), client, given)) for s, own in parts]


def refuse_collapsed(blend: Blend) -> Blend:
    """Under privacy a run must keep its last round, whatever that has become."""
    for experiment in (stored.plan.experiment for _, stored in blend if stored.collapsed):
        remedy = "Raise uplink.privacy.epsilon, lower rounds" if experiment.uplink.privacy else ""
        raise InputError(
            f"Training under {experiment.method.label} collapsed, so its model is not fit for use: "
            f"see the notices in results.json. {remedy or 'Set train.clip'} or lower train.lr (it "
            f"was {experiment.train.lr}), and train again."
        )
    return blend


def encoding_of(blend: Blend) -> Encoding:
    """The one that has every model's inputs: a client's own models read its own values too."""
    return max((stored.encoding for _, stored in blend), key=lambda own: own.features.shape)


def predictions(blend: Blend, x: Tensor, device: torch.device) -> Array:
    """Class probabilities, or numbers in the target's units."""

    def own(stored: StoredModel) -> Array:
        inputs = x[:, stored.encoding.places_in(encoding_of(blend))]
        scores = inference.exact_outputs(stored.functional_model, stored.weights, inputs, device)
        return inference.predictions(scores, stored.encoding)

    return inference.blended([(share, own(stored)) for share, stored in blend])


def _model(
    folder: Path, index: Mapping[str, Any], client: str, given: PythonObjects
) -> StoredModel:
    entry = index["clients"][client]
    encoding, own_values = Encoding.from_json(index["encoding"]), entry.get("own_values", {})
    name = given.settings.get("model", {}).get("name")
    experiment = stored_experiment(index["experiment"]).but(engine={"device": "auto"})
    moved = given.settings.get("method", {}).get("name")
    if isinstance(moved, str) and label(moved) == label(experiment.method.name or ""):
        experiment = experiment.but(method={"name": moved})
    plan = Plan(experiment, encoding.widened(own_values).task, given.objects)
    whole = isinstance(name, str) and "clients" not in given.settings["model"]
    functional_model = plan.functional_model(name if whole else entry["model"])
    tensors = models.read(folder, entry)
    _check_shapes(plan, functional_model, tensors)
    reference_outputs.check(functional_model, folder, index["witnesses"][entry["model"]])
    measured = index.get("ranges", {}) | entry.get("ranges", {})
    ranges = {name: Range(*own) for name, own in measured.items()}
    collapsed = index.get("collapsed", False)
    return StoredModel(plan, functional_model, tensors, encoding, own_values, ranges, collapsed)


def _check_shapes(plan: Plan, functional_model: FunctionalModel, stored: Tensors) -> None:
    if functional_model.model and functional_model.model.accepts(stored):
        return
    initial = functional_model.layout.initial
    needed = {
        name: initial[name].shape for name in plan.method.predicts_with(functional_model.layout)
    }
    found = {name: tensor.shape for name, tensor in stored.items()}
    needed |= {name: found[name] for name in functional_model.layout.context.keys() & found.keys()}
    if differing := [name for name in needed | found if needed.get(name) != found.get(name)]:
        raise InputError(
            f"The model {quoted(functional_model.layout.model)} is not the one that this client "
            "trained: "
            f"they differ in {listed(differing, 3)}. Give the model as it was."
        )
