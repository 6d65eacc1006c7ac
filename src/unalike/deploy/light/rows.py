"""A site's rows: held to the declared schema, and encoded as every other site encodes them."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from unalike.core.errors import InputError, listed, quoted, said
from unalike.deploy.light.trainer import Array
from unalike.disclosure.minimums import MIN_PEOPLE
from unalike.disclosure.persons import FRACTION, Identifier, numbered, person_column, rank_of

SPLITS = ("train", "validation", "test")

Given = Mapping[str, tuple[Any, Any]]
"""Inputs and targets by split. Inputs are an array, or a table that gives columns by name."""

_TRUTH = {"yes": 1.0, "no": 0.0, "true": 1.0, "false": 0.0}
_NOBODY = {"", "?", "na", "n/a", "#n/a", "null", "nan", "<na>", "none", "nat", "y", "n", *_TRUTH}
_DOTS = {".", "._", *(f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz")}


def counted(given: Given, schema: Mapping[str, Any]) -> dict[str, int]:
    """The rows of each split. Raises InputError where they do not have the schema's form."""
    if "train" not in given or given.keys() - set(SPLITS):
        raise InputError(
            f'The rows have {listed(given)}. Give "train", and any of "validation" and "test".'
        )
    for split, (x, y) in given.items():
        if schema.get("shape"):
            found, wanted = np.shape(x), (len(y), *schema["shape"])
            if found != wanted:
                raise InputError(f"{split}: the inputs are {found}. Give an array of {wanted}.")
        for name in schema.get("columns", ()):
            if len(_cells(split, x, name)) != len(y):
                raise InputError(f"{split}: give {quoted(name)} {len(y)} values, one a target.")
        _targets(split, y, {"classes": schema.get("classes"), "mean": 0, "scale": 1}, np.float64)
    return {split: len(given[split][1]) if split in given else 0 for split in SPLITS}


def people(
    given: Given, group: str | None, categories: Collection[str] = (), min_count: int = MIN_PEOPLE
) -> dict[str, Array]:
    """By split, the number of each row's person: that of its `group` value, or of an identifier.

    Otherwise each row is a person. `categories` overrule names such as `patient`.
    """
    found = {split: np.arange(len(given[split][1]) if split in given else 0) for split in SPLITS}
    for split, (x, _) in given.items() if group else ():
        words = np.array([_word(cell) for cell in _cells(split, x, str(group))], str)
        found[split] = np.unique(words, return_inverse=True)[1]
    if group:
        return found
    identifiers, sizes = _identifiers(given, categories), [len(own) for own in found.values()]
    rows = np.arange(sum(sizes))
    if column := person_column(identifiers, rows[: sizes[0]], rows, min_count):
        numbers = numbered(identifiers[column], rows)
        return dict(zip(SPLITS, np.split(numbers, np.cumsum(sizes[:-1]))))
    return found


def _identifiers(given: Given, categories: Collection[str]) -> dict[str, Identifier]:
    """Over the rows of all splits in turn. Where a split lacks the column, it names nobody."""
    found = {}
    for name in _names(given["train"][0]):
        if (rank := rank_of(name, name in categories)) is None:
            continue
        cells: list[Any] = []
        for split in (own for own in SPLITS if own in given):
            x, y = given[split]
            own = _cells(split, x, name) if name in _names(x) else [None] * len(y)
            if len(own) != len(y):
                raise InputError(f"{split}: give {quoted(name)} {len(y)} values, one a target.")
            cells += own
        texts: Array = np.array([_word(cell) for cell in cells], str)
        distinct, codes = np.unique(texts, return_inverse=True)
        words = distinct.tolist()
        nobody = np.array(
            [w in _NOBODY | _DOTS or bool(re.match(FRACTION, w)) for w in words], np.bool_
        )
        lower = np.array([str(cell) == str(cell).lower() for cell in cells], np.bool_)
        found[name] = Identifier(name, rank, words, np.where(nobody[codes], -1, codes), lower)
    return found


def _names(table: Any) -> list[str]:
    """The columns of a frame, a dict or an array of records. Other arrays have none."""
    names = table if isinstance(table, Mapping) else getattr(table, "column_names", None)
    if names is None:
        names = getattr(table, "columns", getattr(getattr(table, "dtype", None), "names", None))
    return [] if names is None else [name for name in names if isinstance(name, str)]


def encoded(
    given: Given, encoding: Mapping[str, Any], dtype: Any
) -> dict[str, tuple[Array, Array]]:
    features, found = encoding["features"], {}
    for split, (x, y) in given.items():
        if features["kind"] == "table":
            missing = {word.casefold() for word in (*features["missing"], "None", "NaT", *_DOTS)}
            x = np.hstack([_column(split, x, own, missing) for own in features["columns"]])
        elif features["pixel_max"]:
            low, high = features.get("pixel_range", (-1, 1))
            x = np.asarray(x, np.float64) / (features["pixel_max"] / (high - low)) + low
        x = _finite(split, "inputs", x, dtype)
        found[split] = x, _targets(split, y, encoding["target"], dtype)
    return found


def refuse_outside(x: Array, features: Mapping[str, Any], confirmed: Collection[str]) -> None:
    """Refuse encoded training rows where most of a column is outside its declared range."""
    start, names = 0, {name.casefold() for name in confirmed}
    for column in features.get("columns", ()) if "*" not in names else ():
        name, own = column["name"], x[x[:, start + 1] == 0, start]
        start += len(column.get("values", [None])) + 1
        far = column["kind"] == "number" and 2 * np.sum(np.abs(own) > 2.001) > len(own) >= 10
        if far and name.casefold() not in names:
            raise InputError(
                f"train: most of {quoted(name)} lies outside its range in data.schema, as if in "
                "other units. Convert it. If it is right, ask the coordinator to set "
                f"data.confirm = [{quoted(name)}]."
            )


def _cells(split: str, table: Any, name: str) -> list[Any]:
    try:
        return list(table[name])
    except Exception:
        # Each kind of frame has an error of its own for this.
        raise InputError(
            f"{split}: the inputs have no column {quoted(name)}, which the run declares. Give a "
            "frame, or a dict of columns, that has it."
        ) from None


def _column(split: str, table: Any, column: Mapping[str, Any], missing: set[str]) -> Array:
    """Its inputs, and last the one that marks a missing value."""
    words = [_word(cell) for cell in _cells(split, table, column["name"])]
    if column["kind"] == "category":
        values = [_word(value) for value in column["values"]]
        absent = np.array([word in missing and word not in values for word in words], bool)
        return np.column_stack([np.array(words, str)[:, None] == np.array(values), absent])
    numbers = np.full(len(words), np.nan)
    for row, word in enumerate(words):
        try:
            numbers[row] = np.nan if word in missing else _number(word, column["kind"])
        except ValueError:
            wanted = {"date": "a date such as 2020-01-31", "yes-no": "yes or no"}
            raise InputError(
                f"{split}, row {row}: {quoted(column['name'])} is {quoted(word)}, and not "
                f"{wanted.get(column['kind'], 'a number')}. Mend it, or give None."
            ) from None
    absent = np.isnan(numbers)
    scaled = np.where(absent, 0, (numbers - column["mean"]) / column["scale"])
    return np.column_stack([scaled, absent])


def _number(word: str, kind: str) -> float:
    if kind == "date":
        # NumPy would take 20210301 for a year.
        if not re.match(r"\d{4}-\d\d-\d\d", word):
            raise ValueError(word)
        return (np.datetime64(word.upper()) - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    return _TRUTH[word] if kind == "yes-no" and word in _TRUTH else float(word)


def _word(cell: Any) -> str:
    """A frame holds whole numbers as floats once one is missing."""
    whole = isinstance(cell, float | np.floating) and float(cell).is_integer()
    return str(int(cell) if whole else cell).strip().casefold()


def _targets(split: str, y: Any, target: Mapping[str, Any], dtype: Any) -> Array:
    if not (classes := target["classes"]):
        numbers = _finite(split, "targets", y, np.float64).reshape(len(y))
        return ((numbers - target["mean"]) / target["scale"]).astype(dtype)
    places = {_word(name): place for place, name in enumerate(classes)}
    found = np.array([places.get(_word(label), -1) for label in y], np.int64)
    if split == "train" and (found < 0).any():
        row = int(found.argmin())
        raise InputError(
            f"train, row {row}: the label {quoted(list(y)[row])} is not among the run's classes, "
            f"{listed(classes)}. Mend it, or leave the row out."
        )
    return found


def _finite(split: str, what: str, values: Any, dtype: Any) -> Array:
    try:
        array = np.asarray(values, dtype)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{split}: the {what} are not numbers ({said(error)}). Mend them."
        ) from None
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(array))[0, 0]
        raise InputError(f"{split}, row {row}: the {what} have NaN or infinity. Mend the row.")
    return array
