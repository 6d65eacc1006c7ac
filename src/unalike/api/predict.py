"""`predict`."""

import csv
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from unalike.config.validation import validated
from unalike.core.errors import InputError
from unalike.core.files import replace_file
from unalike.core.metrics import decisions
from unalike.data.checks.ranges import refuse_unlike, wild_columns
from unalike.data.config.settings import DataSettings
from unalike.data.new_rows import read_new_rows
from unalike.engine.executors.selection import repeatable
from unalike.engine.storage.directory import RunDirectory, is_record
from unalike.inference.stored import encoding_of, load, predictions, refuse_collapsed
from unalike.reporting.escapes import csv_text

_FORM_KEYS = ("columns", "sheet", "charset", "decimal", "dates", "missing", "confirm")
_LONGEST_HEADER = 1 << 22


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
    if out is not None:
        _check_free(Path(out).expanduser(), RunDirectory(Path(directory)), source, overwrite)
    with repeatable():
        blend = refuse_collapsed(load(directory, client, model, method))
        plan, encoding = blend[0][1].plan, encoding_of(blend)
        ranges = next(own.ranges for _, own in blend if own.encoding == encoding)
        reading = _reading(plan.experiment.data, data)
        rows = read_new_rows(source, encoding, reading, plan.dtype, blend[0][1].context)
        if not trust_inputs:
            trusted = reading.confirm if "confirm" in (data or {}) else []
            refuse_unlike(rows.x, rows.blank, rows.name, encoding, ranges, trusted)
        predicted = predictions(blend, rows.x, plan.device(0))
    for notice in rows.notices:
        logging.getLogger("unalike").warning(notice)
    wild = pl.Series(wild_columns(rows.x, encoding, ranges), dtype=pl.String)
    columns = {"outside_training": wild} if wild.count() else {}
    if encoding.classes is None:
        columns["prediction"] = pl.Series(predicted)
    else:
        chosen = decisions(predicted, encoding.task.weights)
        columns["prediction"] = pl.Series(encoding.classes).gather(chosen)
        columns |= {f"p_{c}": pl.Series(predicted[:, i]) for i, c in enumerate(encoding.classes)}
    kept: dict[str, pl.Series] = {}
    for column in rows.kept:
        name = column.name
        while name in columns or name in kept:
            name = f"input_{name}"
        kept[name] = column.replace("", None) if column.dtype == pl.String else column
    frame = pl.DataFrame(kept | columns)
    if out is not None:
        _write(frame, Path(out).expanduser())
    return frame


def _reading(settings: DataSettings, changes: Mapping[str, Any] | None) -> DataSettings:
    if not changes:
        return settings
    if changes.keys() - set(_FORM_KEYS):
        raise InputError(f"For new rows, data takes only {', '.join(_FORM_KEYS)}. Remove the rest.")
    return validated(DataSettings, settings.model_dump() | dict(changes), "data.")


def _check_free(path: Path, run: RunDirectory, source: Any, overwrite: bool) -> None:
    if run.owns(path):
        raise InputError(f"{path} is one of the run's own files. Change --out.")
    try:
        if not path.is_file():
            return
        if isinstance(source, Path) and source.exists() and path.samefile(source):
            raise InputError(
                f"{path} is the input, which the predictions would replace. Change --out."
            )
        if is_record(path):
            raise InputError(
                f"{path} is a chained log or a record of privacy spent, which is never replaced. "
                "Change --out."
            )
        if not overwrite and path.stat().st_size and not _holds_predictions(path):
            raise InputError(
                f"{path} exists, and does not hold earlier predictions. Choose another --out, or "
                "pass --overwrite."
            )
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Change --out.") from None


def _holds_predictions(path: Path) -> bool:
    """Its header ends as ours do. A column added after those is somebody's work."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        try:
            header = next(csv.reader(iter(lambda: file.readline(_LONGEST_HEADER), "")))
        except csv.Error:
            return False
    if "prediction" not in header:
        return False
    after = header[header.index("prediction") + 1 :]
    return len(after) != 1 and all(name.startswith("p_") for name in after)


def _write(frame: pl.DataFrame, path: Path) -> None:
    content = csv_text(frame.to_dict()).encode()
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # A pipe or a device, such as /dev/stdout.
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path.resolve(), content)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Change --out.") from None
