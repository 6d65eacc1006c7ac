"""The client's half of agreeing on an encoding."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from unalike.core.errors import InputError, listed, quoted
from unalike.core.messages import Message, Tensors
from unalike.data.agreement.blinding import Blinder
from unalike.data.agreement.questions import (
    FEW_NUMBERS,
    FEW_WORDS,
    SUMS,
    mark_buckets,
    pack,
    unpack,
)
from unalike.data.agreement.visible import VisibleCells
from unalike.data.cells import SERIAL_DATES
from unalike.data.checks import conventions
from unalike.data.encoding.encoding import ArrayInputs
from unalike.data.io.arrays import is_pixels
from unalike.data.io.image_folders import ImageFolder
from unalike.data.splitting.assignment import SplitDataset
from unalike.data.table import limits
from unalike.data.table.names import are_initials, canonical, heading, label_key
from unalike.data.table.parsing import DATE, NA, NUMBER, PADDED, WORD, YES_NO, Floats
from unalike.data.table.table import Ints
from unalike.data.table.value_counts import ValueCounts

_Sums = Iterator[Sequence[NDArray[Any] | float]]
"""For one column or a block of them at a time, the numbers that `SUMS` names."""
_UNBLINDED = Blinder()


class EncodingClient:
    """One client of a dataset. It answers from `visible`, its training cells, and no others.

    The encoding is agreed before round one, so those are of the first period; only the classes come
    from all periods. It refuses to go on where a question shows that it writes a column unlike the
    others. `scales` is never sent: where its target is far from the others', it gets their ratio.
    """

    def __init__(self, dataset: SplitDataset, client: int, array: ArrayInputs | None) -> None:
        self._dataset, self._array, self.name = dataset, array, dataset.layout.names[client]
        channels = array.channels if array else []
        rows, first = _training_rows(dataset, client)
        self.visible = self._labelled = VisibleCells(dataset, self.name, rows, channels)
        if dataset.periods is not None:
            self.visible = VisibleCells(dataset, self.name, first, channels)
        self.scales: dict[str, float] = {}
        self._common: dict[str, list[str]] = {}
        self._tallies: dict[str, ValueCounts] = {}
        self._summed: dict[tuple[str, ...], Floats] = {}

    @cached_property
    def columns(self) -> list[str]:
        """The input columns that its own files have."""
        table = self._dataset.source.table
        origins = [table.origins[at] for at in np.unique(table.origin_of(self.visible.rows))]
        held = {name for origin in origins for name in origin.columns if name in table.parts}
        return sorted(held - set(self._dataset.source.roles.values()))

    def answer(self, op: str, message: Message, blinder: Blinder = _UNBLINDED) -> Message:
        question = unpack(message["question"])
        columns = question.get("columns", [])
        match op:
            case "adopt":
                return {}
            case "columns":
                said = {"columns": self.columns, "array": self._array and self._array.model_dump()}
                return {op: pack(None if self.visible.too_few else said)}
            case "target":
                return {op: self._target()}
            case "blind":
                return {op: pack([blinder.blind(c, self._offered(c, blinder)) for c in columns])}
            case "key":
                return {op: pack(blinder.key(question["points"]))}
            case "tokens":
                return {op: pack(blinder.tokens(unpack(message["own"])))}
            case "values":
                labels = self.labels() if question["labels"] else {}
                values = self._values(columns, message, blinder)
                return {op: pack({"categories": values, "labels": labels})}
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
                sums = iter([list(self._sum(columns))])
            case "spread":
                # Just what it has counted as recoded, so that a refusal tells nothing new.
                for name in filter(self._doubts, question.get("marks", [])):
                    conventions.refuse_other_marks(name, self.name, {1, *self._values_of(name)})
                self._compare(columns, np.array(question["magnitudes"]))
                sums = self._spread(columns, np.array(question["means"]))
            case _:
                raise ValueError(f"{op!r} is not a question about the encoding")
        return {op: dict(zip(SUMS[op], torch.from_numpy(_gathered(sums))))}

    def labels(self) -> dict[str, int]:
        """The labels that may leave, with their rows."""
        return self._label_tally().counts(self._labelled.floor)

    def common(self, column: str) -> list[str]:
        """The values that may leave. One past the limit at most, which is enough to show that."""
        if column not in self._common:
            visible, tally = self.visible, self.visible.tally(column)
            least = visible.floor if visible.controlled else self._dataset.settings.min_count
            common = tally.common(least, each_spelling=not visible.controlled)
            free = len(common) > FEW_WORDS or _seldom_repeat(tally, FEW_NUMBERS)
            judged = visible.controlled and heading(column) not in visible.categories
            self._common[column] = [] if judged and free else common[: limits.VALUES + 1]
            if not free:
                self._tallies[column] = tally
        return self._common[column]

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
        labelled, tally = self._labelled, self._label_tally()
        target, floor = self._dataset.target, labelled.floor
        rare = bool((tally.people < floor).any())
        crowded = rare and len(tally.keys) > FEW_NUMBERS
        unrepeated = len(tally.values) * (rare and _seldom_repeat(tally, floor))
        # In a table, so many values settle the matter.
        labels = set(tally.counts(floor) if not crowded or self._array else ())
        numerals = labels & labelled.cells.tally(target, labelled.rows, NUMBER).keys()
        return {
            "numerals": mark_buckets(map(canonical, numerals)),
            "words": mark_buckets(map(canonical, labels - numerals)),
            "variety": torch.tensor([crowded, unrepeated], dtype=torch.int32),
        }

    def _rarity(self, columns: list[str], classes: int) -> _Sums:
        """It is told only how many classes there are, so that no guess at a label can be tested."""
        tally, floor = self._label_tally(), self._labelled.floor
        rare = tally.cells[tally.people < floor].sum() * (tally.rare_people(floor) >= floor)
        beyond = np.sort(tally.cells)[::-1][classes:].sum()
        for _ in columns:
            yield len(tally.values), rare * (beyond > 0), rare * (2 * beyond > rare)

    def _label_tally(self) -> ValueCounts:
        target = self._dataset.target
        tally = self._labelled.tally(target, WORD)
        key = label_key(tally.keys)
        return tally if key is canonical else self._labelled.tally(target, WORD, key)

    def _offered(self, column: str, blinder: Blinder) -> list[str]:
        return blinder.shuffled(column, self.common(column))

    def _values(
        self, columns: list[str], message: Message, blinder: Blinder
    ) -> dict[str, list[str]]:
        if not (self.visible.controlled and columns):
            return {name: self.common(name) for name in columns}
        offered = (self._offered(name, blinder) for name in columns)
        found = zip(columns, offered, unpack(message["own"]), strict=True)
        return {name: sorted({own[place] for place in shared}) for name, own, shared in found}

    def _coverage(self, columns: list[str], values: list[list[str]]) -> _Sums:
        """Rare values count all together or not at all, so that no guess at one can be tested."""
        floor = self.visible.floor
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
            if self.visible.categories:
                values[[self.visible.is_identifier(name) for name in columns[some]]] = np.nan
            yield some, values

    def _sum(self, columns: list[str]) -> Floats:
        """Kept, since the question about spreads needs them again."""
        if (key := tuple(columns)) not in self._summed:
            sums = _gathered(self._sum_block(values) for _, values in self._numbers(columns))
            self._summed[key] = np.vstack([sums, *conventions.level_sums(*sums[1:])])
        return self._summed[key]

    def _sum_block(self, values: Floats) -> list[Floats]:
        sized = (sizes := self.visible.sizes(values)) > 0
        logs = np.log(sizes, out=np.zeros_like(values), where=sized)
        return [np.nansum(values, axis=1), sized.sum(1), logs.sum(1), (logs**2).sum(1)]

    def _spread(self, columns: list[str], means: Floats) -> _Sums:
        for some, values in self._numbers(columns):
            distances = values - means[some, None]
            yield np.nansum(distances, axis=1), np.nansum(distances**2, axis=1)

    def _compare(self, columns: list[str], everyone: Floats) -> None:
        sums, found = self._sum(columns), dict[str, float]()
        with np.errstate(all="ignore"):
            signed = np.abs(sums[0]) < 0.75 * sums[1] * np.exp(sums[2] / sums[1])
        shifts = conventions.find_shifts(sums[1:], everyone, signed)
        for at in np.flatnonzero(shifts).tolist():
            name, shift = columns[at], float(shifts[at])
            few = len(self._values_of(name)) < conventions.FEWEST_VALUES
            if few or not self._doubts(name):
                continue
            if heading(name) != heading(self._dataset.target) or conventions.is_conversion(shift):
                found[name] = shift
            else:
                self.scales[name] = float(np.exp(shift))
        if found:
            raise conventions.other_units(self.name, found, self._dataset.settings)

    def _doubts(self, column: str) -> bool:
        """Counts and case weights have no unit, and may well differ tenfold between clients."""
        settings = self._dataset.settings
        free = [settings.weight or "", self._dataset.target if settings.outcome else ""]
        return settings.doubts(column) and heading(column) not in map(heading, free)

    def _values_of(self, column: str) -> list[float]:
        values = next(self._numbers([column]))[1]
        return np.unique(values[~np.isnan(values)]).tolist()

    def _refuse_serial_dates(self, columns: list[str]) -> None:
        cells, categories = self.visible.cells, self.visible.categories
        for name in (name for name in columns if heading(name) not in categories):
            rows = self.visible.rows_of(name, WORD)
            if len(rows) and (cells.kinds[cells.index(name), rows] >= NUMBER).all():
                raise InputError(
                    f"{cells.describe(name, int(rows.min()))}, and other clients have dates there. "
                    f"{SERIAL_DATES}, or list {quoted(name)} in data.ignore."
                )


def make_encoding_clients(dataset: SplitDataset) -> dict[str, EncodingClient]:
    """Each client's, by name. Image files are opened here, for their size and levels."""
    return {
        name: EncodingClient(dataset, client, _describe_arrays(dataset, client))
        for client, name in enumerate(dataset.layout.names)
    }


def describe_scales(clients: Iterable[EncodingClient]) -> Iterator[str]:
    """A notice of the clients whose target is far from the others', by no known factor."""
    if found := {(own.name, name): ratio for own in clients for name, ratio in own.scales.items()}:
        (client, target), ratio = max(found.items(), key=lambda item: abs(np.log(item[1])))
        yield (
            f"{quoted(target)} may be in other units at {listed([name for name, _ in found])}: at "
            f"{quoted(client)} its numbers are about {ratio:.3g} times the other clients'. If so, "
            "convert them."
        )


def _training_rows(dataset: SplitDataset, client: int) -> tuple[Ints, Ints]:
    """All of a client's, and those of the first period."""
    span = slice(*dataset.layout.bounds[0, client : client + 2])
    rows = dataset.layout.order[span]
    return rows, rows if dataset.periods is None else rows[dataset.periods[span] == 0]


def _describe_arrays(dataset: SplitDataset, client: int) -> ArrayInputs | None:
    if (x := dataset.source.x) is None:
        return None
    if isinstance(x, ImageFolder):
        rows = _training_rows(dataset, client)[1]
        shape = x.usual_shape(rows, dataset.settings.image_size)
        levels = x.usual_levels(rows, dataset.people.of(rows), dataset.min_count)
        return ArrayInputs(shape=shape, pixel_max=255, levels=levels)
    pixel_max = 255 if is_pixels(x) else None
    return ArrayInputs(shape=list(x.shape[1:]), pixel_max=pixel_max, form=dataset.source.form)


def _seldom_repeat(tally: ValueCounts, few: int) -> bool:
    """Whether there are more than `few` values, with under two people for each."""
    return bool(len(tally.keys) > max(few, tally.people.sum() / 2))


def _gathered(sums: _Sums) -> Floats:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.hstack([np.array(part, np.float64).reshape(len(part), -1) for part in sums])
