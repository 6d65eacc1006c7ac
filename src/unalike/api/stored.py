"""One client's model, loaded from a finished run."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unalike.api.given import Given
from unalike.core.errors import InputError, listed, quoted, suggestion
from unalike.core.messages import Tensors
from unalike.data.encoding import Encoding
from unalike.data.names import canonical
from unalike.engine import kept_models, witnesses
from unalike.engine.directory import RunDirectory
from unalike.engine.files import read_json
from unalike.engine.plan import Plan
from unalike.experiment.reading import experiment_from
from unalike.models.blueprint import Blueprint


@dataclass(frozen=True)
class StoredModel:
    """`tensors` are those that the client predicts with, by their names in the layout."""

    plan: Plan
    blueprint: Blueprint
    tensors: Tensors
    encoding: Encoding

    @property
    def weights(self) -> Tensors:
        return self.blueprint.layout.initial | self.tensors


def load(directory: str | os.PathLike[str], client: str, model: Any, method: Any) -> StoredModel:
    """`model` and `method` stand in for code that the run was given from Python, or that moved."""
    place = RunDirectory(Path(directory))
    place.read_manifest()
    if not place.results.exists():
        raise InputError(f"The run in {place.path} has not finished. Run `unalike resume` on it.")
    index, client = read_json(place.index), str(client)
    alike = [name for name in index["clients"] if canonical(name) == canonical(client)]
    if client not in alike and len(alike) != 1:
        hint = suggestion(client, index["clients"])
        raise InputError(f"The run in {place.path} has no client {quoted(client)}. {hint}")
    entry = index["clients"][client if client in alike else alike[0]]
    encoding = Encoding.from_json(index["encoding"])
    given = Given({"model": model, "method": method})
    name = given.settings.get("model", {}).get("name")
    experiment = experiment_from(index["experiment"]).but(engine={"device": "auto"})
    plan = Plan(experiment, encoding.task, given.objects)
    whole = isinstance(name, str) and "clients" not in given.settings["model"]
    blueprint = plan.blueprint(name if whole else entry["model"])
    tensors = kept_models.read(place.models, entry)
    _check_shapes(plan, blueprint, tensors)
    witnesses.check(blueprint, place.models, index["witnesses"][entry["model"]])
    return StoredModel(plan, blueprint, tensors, encoding)


def _check_shapes(plan: Plan, blueprint: Blueprint, stored: Tensors) -> None:
    initial = blueprint.layout.initial
    needed = {name: initial[name].shape for name in plan.method.predicts_with(blueprint.layout)}
    found = {name: tensor.shape for name, tensor in stored.items()}
    if differing := [name for name in needed | found if needed.get(name) != found.get(name)]:
        raise InputError(
            f"The model {quoted(blueprint.layout.model)} is not the one that this client trained: "
            f"they differ in {listed(differing, 3)}. Give the model as it was."
        )
