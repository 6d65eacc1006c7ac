"""Rows that a user gives as Python objects: their form, their people, and their cells' values.

The arithmetic of encoding is `data.encoding`'s. Only the reading of cells is done here, since the
readers of files need polars.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from unalike.core.errors import InputError, listed, quoted, said
from unalike.data.encoding.encoding import (
    ABSENT,
    FEWEST_ROWS_TO_JUDGE,
    UNKNOWN,
    Array,
    Category,
    Encoding,
    Number,
    TableInputs,
    Target,
    outside_range,
    standardise,
)
from unalike.data.table.names import DOTS, TRUTH, find_placeholders
from unalike.disclosure.minimums import MIN_PEOPLE
from unalike.disclosure.persons import (
    FRACTION,
    Identifier,
    choose_person_column,
    number_people,
    rank_of,
)

SPLITS = ("train", "validation", "test")

Given = Mapping[str, tuple[Any, Any]]
"""Inputs and targets by split. Inputs are an array, or a table that gives columns by name."""

_NULLS = ("None", "NaT", *DOTS)


def count_rows(given: Given, schema: Mapping[str, Any]) -> dict[str, int]:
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
            _cells(given, split, name)
        _encode_targets(split, y, Target(name="", classes=schema.get("classes")), np.float64)
    return {split: len(given[split][1]) if split in given else 0 for split in SPLITS}


def find_people(
    given: Given, group: str | None, categories: Collection[str] = (), min_count: int = MIN_PEOPLE
) -> dict[str, Array]:
    """By split, the number of each row's person: that of its `group` value, or of an identifier.

    Otherwise each row is a person. `categories` overrule names such as `patient`.
    """
    found = {split: np.arange(len(given[split][1]) if split in given else 0) for split in SPLITS}
    if group:
        words = {split: [*map(_word, _cells(given, split, group))] for split in given}
        return found | {s: np.unique(own, return_inverse=True)[1] for s, own in words.items()}
    identifiers, sizes = _identifiers(given, categories), [len(own) for own in found.values()]
    rows = np.arange(sum(sizes))
    if column := choose_person_column(identifiers, rows[: sizes[0]], rows, min_count):
        numbers = number_people(identifiers[column], rows)
        return dict(zip(SPLITS, np.split(numbers, np.cumsum(sizes[:-1]))))
    return found


def encode_rows(
    given: Given, encoding: Encoding, dtype: Any, confirmed: Collection[str] = ()
) -> dict[str, tuple[Array, Array]]:
    """Most training values must lie in their column's declared range, unless it is `confirmed`."""
    features, found = encoding.features, {}
    for split, (inputs, y) in given.items():
        x = np.zeros((len(y), *features.shape), dtype)
        if isinstance(features, TableInputs):
            missing = {word.casefold() for word in (*features.missing, *_NULLS)}
            for column, at in features.placed:
                words = [*map(_word, _cells(given, split, column.name))]
                if isinstance(column, Category):
                    column.write(_positions(words, column.values, missing), x[:, at])
                    continue
                column.write(numbers := _numbers(split, words, column, missing), x[:, at])
                if split == "train" and column.kind == "number":
                    _refuse_outside(numbers[~np.isnan(numbers)], column, confirmed)
        else:
            features.write(_finite(split, "inputs", inputs), np.arange(len(y)), x)
        y = _encode_targets(split, y, encoding.target, dtype)
        found[split] = _finite(split, "inputs", x), y
    return found


def _identifiers(given: Given, categories: Collection[str]) -> dict[str, Identifier]:
    """Over the rows of all splits in turn. Where a split lacks the column, it names nobody."""
    found = {}
    for name in _column_names(given["train"][0]):
        if (rank := rank_of(name, name in categories)) is None:
            continue
        cells: list[Any] = []
        for split in (own for own in SPLITS if own in given):
            x, y = given[split]
            cells += _cells(given, split, name) if name in _column_names(x) else [None] * len(y)
        texts = ["" if _is_null(cell) else _text(cell) for cell in cells]
        words, codes = np.unique(np.array([*map(_word, texts)], str), return_inverse=True)
        blank = find_placeholders({*texts})
        nobody = np.array([t in blank or bool(re.match(FRACTION, t)) for t in texts], np.bool_)
        lower = np.array([text == text.lower() for text in texts], np.bool_)
        found[name] = Identifier(name, rank, words.tolist(), np.where(nobody, -1, codes), lower)
    return found


def _column_names(table: Any) -> list[str]:
    """Of a frame, a dict or an array of records. Other arrays have none."""
    names = table if isinstance(table, Mapping) else getattr(table, "column_names", None)
    if names is None:
        names = getattr(table, "columns", getattr(getattr(table, "dtype", None), "names", None))
    return [] if names is None else [name for name in names if isinstance(name, str)]


def _cells(given: Given, split: str, name: str) -> list[Any]:
    table, y = given[split]
    try:
        cells = list(table[name])
    except Exception:
        # Each kind of frame has an error of its own for this.
        raise InputError(
            f"{split}: the inputs have no column {quoted(name)}, which the run declares. Give a "
            "frame, or a dict of columns, that has it."
        ) from None
    if len(cells) != len(y):
        raise InputError(f"{split}: give {quoted(name)} {len(y)} values, one a target.")
    return cells


def _is_null(cell: Any) -> bool:
    """By its type, since text such as "Nat" may be a name."""
    return not isinstance(cell, str) and str(cell) in ("None", "nan", "NaT", "<NA>")


def _word(cell: Any) -> str:
    return _text(cell).casefold()


def _text(cell: Any) -> str:
    """A frame holds whole numbers as floats once one is missing."""
    whole = isinstance(cell, float | np.floating) and float(cell).is_integer()
    return str(int(cell) if whole else cell).strip()


def _positions(words: Sequence[str], values: Sequence[str], missing: Collection[str] = ()) -> Array:
    places = dict.fromkeys(missing, ABSENT) | {_word(value): at for at, value in enumerate(values)}
    return np.array([places.get(word, UNKNOWN) for word in words], np.int64)


def _numbers(split: str, words: Sequence[str], column: Number, missing: Collection[str]) -> Array:
    numbers = np.empty(len(words))
    for row, word in enumerate(words):
        try:
            numbers[row] = np.nan if word in missing else _number(word, column.kind)
        except ValueError:
            wanted = {"date": "a date such as 2020-01-31", "yes-no": "yes or no"}
            raise InputError(
                f"{split}, row {row}: {quoted(column.name)} is {quoted(word)}, and not "
                f"{wanted.get(column.kind, 'a number')}. Mend it, or give None."
            ) from None
    return numbers


def _number(word: str, kind: str) -> float:
    if kind == "date":
        # NumPy would take 20210301 for a year.
        if not re.match(r"\d{4}-\d\d-\d\d", word):
            raise ValueError(word)
        return (np.datetime64(word.upper()) - np.datetime64("1970-01-01")) / np.timedelta64(1, "D")
    return float(TRUTH.get(word, word) if kind == "yes-no" else word)


def _refuse_outside(values: Array, column: Number, confirmed: Collection[str]) -> None:
    far = outside_range(values, column.mean, column.scale)
    exempt = {"*", column.name.casefold()} & {name.casefold() for name in confirmed}
    if 2 * far.sum() > len(values) >= FEWEST_ROWS_TO_JUDGE and not exempt:
        raise InputError(
            f"train: most of {quoted(column.name)} lies outside its range in data.schema, as if in "
            "other units. Convert it. If it is right, ask the coordinator to set "
            f"data.confirm = [{quoted(column.name)}]."
        )


def _encode_targets(split: str, y: Any, target: Target, dtype: Any) -> Array:
    if not target.classes:
        numbers = _finite(split, "targets", y).reshape(len(y)).astype(np.float64)
        return standardise(numbers, target.mean, target.scale).astype(dtype)
    found = _positions([*map(_word, y)], target.classes)
    if split == "train" and (found < 0).any():
        row = int(found.argmin())
        raise InputError(
            f"train, row {row}: the label {quoted(list(y)[row])} is not among the run's classes, "
            f"{listed(target.classes)}. Mend it, or leave the row out."
        )
    return found


def _finite(split: str, what: str, values: Any) -> Array:
    try:
        array = np.asarray(values)
        array = array if array.dtype.kind in "biuf" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"{split}: the {what} are not numbers ({said(error)}). Mend them."
        ) from None
    if not np.isfinite(array).all():
        row = np.argwhere(~np.isfinite(array))[0, 0]
        raise InputError(f"{split}, row {row}: the {what} have NaN or infinity. Mend the row.")
    return array
