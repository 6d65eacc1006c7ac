"""`predict`."""

import os
from pathlib import Path
from typing import Any

import polars as pl

from unalike.api.given import Given
from unalike.core.errors import InputError, listed, quoted, suggestion
from unalike.core.messages import Tensors
from unalike.data.encoding import Encoding
from unalike.engine import kept_models
from unalike.engine.directory import RunDirectory
from unalike.engine.executors import repeatable
from unalike.engine.files import read_json, replace_file
from unalike.engine.plan import Plan
from unalike.experiment.reading import experiment_from
from unalike.models.blueprint import Blueprint
from unalike.training import inference


def predict(
    directory: str | os.PathLike[str],
    source: Any,
    /,
    client: str,
    *,
    out: str | os.PathLike[str] | None = None,
    model: Any = None,
    method: Any = None,
) -> pl.DataFrame:
    """Predict with one client's model: a row for each row of `source`, a file, frame or array.

    The columns are `prediction` and, for classes, `p_<class>`. With `out` they also go to a CSV
    file. Where the run was given modules from Python, pass `model` and `method` again as you did
    then. `model` may also be this client's alone, or `nets.py:build` if that file has moved.
    """
    place = RunDirectory(Path(directory))
    place.read_manifest()
    if not place.results.exists():
        raise InputError(f"The run in {place.path} has not finished. Run `unalike resume` on it.")
    index, client = read_json(place.index), str(client)
    if client not in index["clients"]:
        hint = suggestion(client, index["clients"])
        raise InputError(f"The run in {place.path} has no client {quoted(client)}. {hint}")
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
    entry, encoding = index["clients"][client], Encoding.from_json(index["encoding"])
    given = Given({"model": model, "method": method})
    name = given.settings.get("model", {}).get("name")
    with repeatable():
        experiment = experiment_from(index["experiment"]).but(engine={"device": "auto"})
        plan = Plan(experiment, encoding.task, given.objects)
        whole = isinstance(name, str) and "clients" not in given.settings["model"]
        blueprint = plan.blueprint(name if whole else entry["model"])
        weights = _weights(plan, blueprint, kept_models.read(place.models, entry))
        x = encoding.inputs(source, plan.dtype)
        scores = inference.exact_outputs(blueprint, weights, x, plan.device(0))
    predicted = inference.predictions(scores, encoding)
    if encoding.classes is None:
        frame = pl.DataFrame({"prediction": predicted})
    else:
        labels = pl.Series(encoding.classes).gather(predicted.argmax(1))
        chances = {f"p_{label}": predicted[:, i] for i, label in enumerate(encoding.classes)}
        frame = pl.DataFrame({"prediction": labels} | chances)
    if out is not None:
        _write(frame, Path(out).expanduser(), source)
    return frame


def _weights(plan: Plan, blueprint: Blueprint, stored: Tensors) -> Tensors:
    initial = blueprint.layout.initial
    needed = {name: initial[name].shape for name in plan.method.predicts_with(blueprint.layout)}
    found = {name: tensor.shape for name, tensor in stored.items()}
    if differing := [name for name in needed | found if needed.get(name) != found.get(name)]:
        raise InputError(
            f"The model {quoted(blueprint.layout.model)} is not the one that this client trained: "
            f"they differ in {listed(differing, 3)}. Give the model as it was."
        )
    return initial | stored


def _write(frame: pl.DataFrame, path: Path, source: Any) -> None:
    if isinstance(source, Path) and path.exists() and path.samefile(source):
        raise InputError(f"{path} is the input, which the predictions would replace. Change --out.")
    if frame["prediction"].dtype == pl.String:
        # A spreadsheet would run a label such as =1+1. A label such as -1 is only a number.
        label = pl.col("prediction")
        formula = (
            label.str.contains(r"^[=+\-@\t\r].") & label.cast(pl.Float64, strict=False).is_null()
        )
        frame = frame.with_columns(
            pl.when(formula).then("'" + label).otherwise(label).alias("prediction")
        )
    content = frame.write_csv().encode()
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # A pipe or a device, such as /dev/stdout.
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path.resolve(), content)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Change --out.") from None
