"""The client's half of agreeing on an encoding."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from unalike.core.errors import InputError, quoted
from unalike.core.messages import Message, Tensors
from unalike.data.agreement.blinding import Blinder
from unalike.data.agreement.questions import (
    BUCKETS,
    FEW_NUMBERS,
    FEW_WORDS,
    SUMS,
    bucket,
    pack,
    unpack,
)
from unalike.data.agreement.visible import VisibleCells
from unalike.data.checks import units
from unalike.data.checks.codings import other_values
from unalike.data.encoding.encoding import ArrayInputs
from unalike.data.table import limits
from unalike.data.table.cells import SERIAL_DATES
from unalike.data.table.names import are_initials, canonical, heading, label_key
from unalike.data.table.parsing import DATE, NA, NUMBER, PADDED, WORD, YES_NO, Floats
from unalike.data.table.value_counts import ValueCounts

_Sums = Iterator[Sequence[NDArray[Any] | float]]
"""For one column or a block of them at a time, the numbers that `SUMS` names."""


@dataclass(frozen=True)
class SchemaClient:
    """One client. It answers from `visible`, its training cells, and looks at no other.

    `columns` are the input columns that it has; or `array` describes its inputs. Classes come from
    `labelled`, which has more rows where `visible` has only the first to arrive. It refuses to go
    on where a question shows that it writes a column unlike the others, if it `doubts` that column.
    `scales` is never sent: where its target is far from the others', it gets their ratio.
    """

    visible: VisibleCells
    labelled: VisibleCells
    columns: list[str]
    array: ArrayInputs | None = None
    name: str = ""
    doubts: Callable[[str], bool] = lambda column: True
    blinder: Blinder = field(default_factory=Blinder)
    scales: dict[str, float] = field(default_factory=dict)
    _common: dict[str, list[str]] = field(default_factory=dict)
    _tallies: dict[str, ValueCounts] = field(default_factory=dict)
    _summed: dict[tuple[str, ...], Floats] = field(default_factory=dict)

    def answer(self, op: str, message: Message) -> Message:
        question = unpack(message["question"])
        columns = question.get("columns", [])
        match op:
            case "adopt":
                return {}
            case "columns":
                return {op: self._columns()}
            case "target":
                return {op: self._target()}
            case "blind":
                return {op: pack([self.blinder.blind(c, self._offered(c)) for c in columns])}
            case "key":
                return {op: pack(self.blinder.key(question["points"]))}
            case "tokens":
                return {op: pack(self.blinder.tokens(unpack(message["own"])))}
            case "values":
                labels = self.labels() if question["labels"] else {}
                return {op: pack({"categories": self._values(columns, message), "labels": labels})}
            case "count":
                sums = self._count(columns)
            case "variety":
                self._refuse_serial_dates(question.get("dated", []))
                sums = self._variety(columns)
            case "rarity":
                sums = self._rarity(columns, question["classes"])
            case "coverage":
                sums = self._coverage(columns, question["values"])
            case "sum":
                sums = iter([list(self._sums_of(columns))])
            case "spread":
                self._refuse_other_marks(question.get("marks", []))
                self._compare(columns, np.array(question["magnitudes"]))
                sums = self._spread(columns, np.array(question["means"]))
            case _:
                raise ValueError(f"{op!r} is not a question about the encoding")
        return {op: dict(zip(SUMS[op], torch.from_numpy(_gathered(sums))))}

    def labels(self) -> dict[str, int]:
        """The labels that may leave, with their rows."""
        return self._label_tally().counts(self.labelled.rules.floor)

    def common(self, column: str) -> list[str]:
        """The values that may leave. One past the limit at most, which is enough to show that."""
        if column not in self._common:
            rules, tally = self.visible.rules, self.visible.tally(column)
            common = tally.common(rules.min_count, each_spelling=not rules.controlled)
            free = len(common) > FEW_WORDS or _seldom_repeat(tally, FEW_NUMBERS)
            judged = rules.controlled and heading(column) not in rules.categories
            self._common[column] = [] if judged and free else common[: limits.VALUES + 1]
            if not free:
                self._tallies[column] = tally
        return self._common[column]

    def _columns(self) -> Tensors:
        array = self.array and self.array.model_dump()
        said = {"columns": sorted(self.columns), "array": array}
        return pack(None if self.visible.too_few else said)

    def _count(self, columns: list[str]) -> _Sums:
        """Numbers count as whole, or as 0 and 1, only if all are: the rest could be one person."""
        for some, kinds, values, answered in self.visible.blocks(columns):
            marks = [kinds >= WORD, kinds == NA, kinds == DATE, kinds == YES_NO, kinds == PADDED]
            numbers, cells = kinds >= NUMBER, kinds.shape[1]
            tests = [True, (values == 0) | (values == 1), values == np.floor(values)]
            ones, others = values == 1, ~numbers
            recoded = [
                (ones | own | others).all(1) & (own & numbers).any(1)
                for own in (values == 2, values == -1)
            ]
            withheld = np.array([self.visible.is_withheld(name) for name in columns[some]])
            yield [
                cells * answered,
                cells * withheld,
                *(mark.sum(1) for mark in marks),
                *(numbers.sum(1) * (test | ~numbers).all(1) for test in tests),
                numbers.sum(1) * np.logical_or(*recoded),
            ]

    def _variety(self, columns: list[str]) -> _Sums:
        for name in columns:
            rows = self.visible.rows_of(name, WORD)
            words = self.visible.cells.tally(name, rows)
            widths = {len(word) if word.isdecimal() else 0 for word in words}
            uneven = len(widths) > 1 or min(widths, default=3) < 3
            initials = are_initials({word.lower() for word in words})
            unrepeated = len(rows) * (len(words) == len(np.unique(rows)))
            yield unrepeated, len(words) > FEW_NUMBERS, uneven, initials

    def _target(self) -> Tensors:
        """Where some values are too rare for a bucket, two judgements of all of them stand in."""
        labelled, tally = self.labelled, self._label_tally()
        target, floor = labelled.rules.target, labelled.rules.floor
        rare = bool((tally.people < floor).any())
        crowded = rare and len(tally.keys) > FEW_NUMBERS
        unrepeated = len(tally.values) * (rare and _seldom_repeat(tally, floor))
        reply = {kind: torch.zeros(BUCKETS, dtype=torch.int32) for kind in ("numerals", "words")}
        # In a table, so many values settle the matter.
        if not crowded or self.array:
            labels = tally.counts(floor).keys()
            numerals = labels & labelled.cells.tally(target, labelled.rows, NUMBER).keys()
            for kind, found in (("numerals", numerals), ("words", labels - numerals)):
                reply[kind][[bucket(canonical(word)) for word in found]] = 1
        return reply | {"variety": torch.tensor([crowded, unrepeated], dtype=torch.int32)}

    def _rarity(self, columns: list[str], classes: int) -> _Sums:
        """It is told only how many classes there are, so that no guess at a label can be tested."""
        tally, floor = self._label_tally(), self.labelled.rules.floor
        rare = tally.cells[tally.people < floor].sum() * (tally.rare_people(floor) >= floor)
        beyond = np.sort(tally.cells)[::-1][classes:].sum()
        for _ in columns:
            yield len(tally.values), rare * (beyond > 0), rare * (2 * beyond > rare)

    def _label_tally(self) -> ValueCounts:
        target = self.labelled.rules.target
        tally = self.labelled.tally(target, WORD)
        key = label_key(tally.keys)
        return tally if key is canonical else self.labelled.tally(target, WORD, key)

    def _offered(self, column: str) -> list[str]:
        return self.blinder.shuffled(column, self.common(column))

    def _values(self, columns: list[str], message: Message) -> dict[str, list[str]]:
        if not (self.visible.rules.controlled and columns):
            return {name: self.common(name) for name in columns}
        offered = zip(columns, map(self._offered, columns), unpack(message["own"]), strict=True)
        return {name: sorted({own[place] for place in shared}) for name, own, shared in offered}

    def _coverage(self, columns: list[str], values: list[list[str]]) -> _Sums:
        """Rare values count all together or not at all, so that no guess at one can be tested."""
        floor = self.visible.rules.floor
        for name, known in zip(columns, values):
            keys = set(map(canonical, known))
            tally = self._tallies.pop(name, None) or self.visible.tally(name)
            covered = np.array([key in keys for key in tally.keys], np.bool_)
            if (rare := tally.people < floor).any():
                if tally.rare_people(floor) < floor:
                    filled = np.array([key != "na" for key in tally.keys])
                    covered[rare] = covered[(tally.cells * (filled & ~rare)).argmax()]
                else:
                    covered[rare] = self._are_categories(name, tally, rare)
            yield [tally.cells[covered].sum()]

    def _are_categories(self, column: str, tally: ValueCounts, rare: NDArray[np.bool_]) -> bool:
        """Whether the rare values would be common at a larger client, and are no measurements."""
        cells, rows = self.visible.cells, self.visible.rows_of(column, NA)[rare[tally.values]]
        numbers = np.count_nonzero(cells.kinds[cells.index(column), rows] == NUMBER)
        measured = 2 * numbers > len(rows) and rare.sum() > FEW_NUMBERS
        return not measured and bool(2 * (tally.people == 1).sum() <= tally.people[rare].sum())

    def _numbers(self, columns: list[str]) -> Iterator[tuple[slice, Floats]]:
        """Not those of an identifier, even if it is kept as a category."""
        for some, _, values, _ in self.visible.blocks(columns):
            if self.visible.rules.categories:
                values[[self.visible.is_identifier(name) for name in columns[some]]] = np.nan
            yield some, values

    def _sums_of(self, columns: list[str]) -> Floats:
        if (key := tuple(columns)) not in self._summed:
            sums = _gathered(self._sum(columns))
            self._summed[key] = np.vstack([sums, *units.levels(*sums[1:])])
        return self._summed[key]

    def _sum(self, columns: list[str]) -> _Sums:
        for _, values in self._numbers(columns):
            sized = (sizes := self.visible.sizes(values)) > 0
            logs = np.log(sizes, out=np.zeros_like(values), where=sized)
            yield np.nansum(values, axis=1), sized.sum(1), logs.sum(1), (logs**2).sum(1)

    def _spread(self, columns: list[str], means: Floats) -> _Sums:
        for some, values in self._numbers(columns):
            distances = values - means[some, None]
            yield np.nansum(distances, axis=1), np.nansum(distances**2, axis=1)

    def _compare(self, columns: list[str], everyone: Floats) -> None:
        sums, found = self._sums_of(columns), dict[str, float]()
        with np.errstate(all="ignore"):
            signed = np.abs(sums[0]) < 0.75 * sums[1] * np.exp(sums[2] / sums[1])
        shifts = units.shifts(sums[1:], everyone, signed)
        for at in np.flatnonzero(shifts).tolist():
            name, shift = columns[at], float(shifts[at])
            if len(self._values_of(name)) < units.FEWEST_VALUES or not self.doubts(name):
                continue
            if heading(name) != heading(self.visible.rules.target) or units.is_conversion(shift):
                found[name] = shift
            else:
                self.scales[name] = float(np.exp(shift))
        if found:
            raise units.other_units(self.name, found)

    def _values_of(self, column: str) -> Floats:
        values = next(self._numbers([column]))[1]
        return np.unique(values[~np.isnan(values)])

    def _refuse_other_marks(self, columns: list[str]) -> None:
        for name in filter(self.doubts, columns):
            # Just what it has counted as recoded, so that a refusal tells nothing new.
            if (odd := set(self._values_of(name).tolist()) - {1}) in ({2}, {-1}):
                pair = "1 and 2" if 2 in odd else "-1 and 1"
                raise other_values(name, f"{pair} at {quoted(self.name)}, and 0 and 1 elsewhere")

    def _refuse_serial_dates(self, columns: list[str]) -> None:
        cells, rules = self.visible.cells, self.visible.rules
        for name in (name for name in columns if heading(name) not in rules.categories):
            rows = self.visible.rows_of(name, WORD)
            if len(rows) and (cells.kinds[cells.index(name), rows] >= NUMBER).all():
                raise InputError(
                    f"{cells.describe(name, int(rows.min()))}, and other clients have dates there. "
                    f"{SERIAL_DATES}, or list {quoted(name)} in data.ignore."
                )


def _seldom_repeat(tally: ValueCounts, few: int) -> bool:
    """Whether there are more than `few` values, with under two people for each."""
    return bool(len(tally.keys) > max(few, tally.people.sum() / 2))


def _gathered(sums: _Sums) -> Floats:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.hstack([np.array(part, np.float64).reshape(len(part), -1) for part in sums])
