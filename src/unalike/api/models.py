"""`predict` and `export`: using one client's model from a finished run."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from unalike.engine.executors.selection import repeatable
from unalike.engine.storage.directory import RunDirectory
from unalike.inference.export import export_model
from unalike.inference.predict import check_replaceable, predict_rows, write_predictions
from unalike.inference.stored import RunModels, refuse_collapsed


def predict(
    directory: str | os.PathLike[str],
    source: Any,
    /,
    client: str,
    *,
    out: str | os.PathLike[str] | None = None,
    model: Any = None,
    method: Any = None,
    data: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    trust_inputs: bool = False,
) -> pl.DataFrame:
    """Predict with one client's model: a row for each row of `source`, a file, frame or array.

    The columns are those of `source` that the model does not use, then `prediction` and, for
    classes, `p_<class>`. With `out` they also go to a CSV file. `data` has keys that say how the
    file is written, such as `{"dates": "day-first"}`; by default they are the run's.
    A file at `out` is replaced only if it holds earlier predictions, or with `overwrite`.

    A file is refused if most of a column lies outside what training saw, unless `trust_inputs`.
    If single rows lie far outside, the column `outside_training` says where, for each of them.

    Where the run was given modules from Python, pass `model` and `method` again as you did then.
    `model` may also be this client's alone, or `nets.py:build` if that file has moved.
    """
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
    run = RunDirectory(Path(directory))
    if out is not None:
        check_replaceable(Path(out).expanduser(), run, source, overwrite)
    with repeatable():
        blend = refuse_collapsed(RunModels(run, model, method).load(str(client)))
        frame = predict_rows(blend, source, data or {}, trust_inputs)
    if out is not None:
        write_predictions(frame, Path(out).expanduser())
    return frame


def export(
    directory: str | os.PathLike[str],
    /,
    client: str,
    out: str | os.PathLike[str],
    *,
    onnx: bool = True,
    overwrite: bool = False,
    model: Any = None,
    method: Any = None,
    include: str | None = None,
) -> Path:
    """Write one client's model to the folder `out`, for use without unalike. Returns the folder.

    It holds `model.safetensors`, `encoding.json` and, with `onnx`, `model.onnx`, which is written
    only if ONNX Runtime agrees with `predict`. `model` and `method` are as for `predict`.
    The client's "graph", its "users" of ratings, or its own text "values" are left out unless
    `include` names them.
    """
    folder, models = Path(out).expanduser(), RunModels(RunDirectory(Path(directory)), model, method)
    with repeatable():
        export_model(models, str(client), folder, onnx, overwrite, include)
    return folder
