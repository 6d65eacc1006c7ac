"""The server's half of agreeing on an encoding. It sees inboxes and nothing else."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from unalike.core.channels import Inbox
from unalike.core.errors import InputError, listed, quoted, suggestion
from unalike.core.messages import Message
from unalike.data.cells import MISSING
from unalike.data.encoding import ArrayInputs, Category, Encoding, Number, TableInputs, Target
from unalike.data.names import canonical, is_number, lookalikes, natural
from unalike.data.questions import COUNTS, bucket, pack, unpack
from unalike.data.settings import DataSettings

Ask = Callable[[str, Message], Inbox]
"""Puts a question to every client, and adds up the replies in the order of their names."""

FEW_NUMBERS = 20
FEW_WORDS = 100
MOST_VALUES = 1000
"""The most classes, and the most values of a column in `data.categories`."""


@dataclass
class _Column:
    """What is known of a column's training cells. `numerals` and `words` are hash buckets."""

    name: str
    rows: float
    filled: float
    numbers: float
    whole: float
    total: float
    numerals: frozenset[int] = frozenset()
    words: frozenset[int] = frozenset()

    @property
    def has_words(self) -> bool:
        return self.numbers < self.filled

    @property
    def mostly_numerals(self) -> bool:
        return len(self.numerals) > len(self.words)

    def many(self) -> bool:
        """Whether it has too many values to be a category, or hardly one that repeats."""
        distinct = len(self.numerals) + len(self.words)
        few = FEW_NUMBERS if self.mostly_numerals else FEW_WORDS
        return distinct > few or distinct > max(10, self.filled / 2)


def agree(ask: Ask, settings: DataSettings, target: str) -> tuple[Encoding, list[str]]:
    """The encoding that the clients' training rows call for, and notices of what was judged."""
    return _Agreement(ask, settings, target).reach()


def order_classes(tally: dict[str, int], positive: str | None, target: str) -> list[str]:
    """Labels in index order. Of two, the positive comes last: as given, or else the rarer."""
    classes = sorted(tally, key=natural)
    if all(map(is_number, classes)):
        classes.sort(key=float)
    if positive is None:
        swap = len(classes) == 2 and tally[classes[0]] < tally[classes[1]]
    elif len(classes) != 2:
        raise InputError(
            f"data.positive is for two classes, and {quoted(target)} has {len(classes)}: "
            f"{listed(classes)}. Remove data.positive, or mend the labels."
        )
    elif canonical(positive) not in map(canonical, classes):
        raise InputError(
            f"data.positive is {quoted(positive)}, which is not a class of {quoted(target)}. "
            + suggestion(positive, classes)
        )
    else:
        swap = canonical(positive) == canonical(classes[0])
    return classes[::-1] if swap else classes


class _Agreement:
    def __init__(self, ask: Ask, settings: DataSettings, target: str) -> None:
        self.ask = ask
        self.settings = settings
        self.target = target
        self.notices: list[str] = []
        self.aside: dict[str, list[str]] = {}

    def reach(self) -> tuple[Encoding, list[str]]:
        names, array = self._layout()
        *features, target = self._count([*names, self.target])
        if not target.filled:
            raise InputError("No client has a training row. Check data.split.")
        forced = self.settings.categories
        self._variety([*(c for c in features if c.has_words or c.name in forced), target])

        kinds = {column.name: self._kind(column) for column in features}
        labelled = self._is_labelled(target, indices=array is not None)
        values, tally = self._values([c for c in features if kinds[c.name] is Category], labelled)
        numeric = [c for c in features if kinds[c.name] is Number]
        moments = self._moments(numeric if labelled else [*numeric, target])

        encoding = Encoding(
            target=self._classes(target, tally) if labelled else self._quantity(target, moments),
            features=array or self._table(features, values, moments),
        )
        self._put("adopt", encoding=encoding.to_json())
        return encoding, self.notices

    def _put(self, op: str, **question: object) -> Inbox:
        return self.ask(op, {"question": pack(question)})

    def _layout(self) -> tuple[list[str], ArrayInputs | None]:
        replies = {name: unpack(t) for name, t in self._put("columns").each("columns").items()}
        first, layout = next(iter(replies.items()))
        for client, other in replies.items():
            if other != layout:
                odd = sorted(set(other["columns"]) ^ set(layout["columns"]))
                raise InputError(
                    f"Clients {quoted(first)} and {quoted(client)} differ in "
                    f"{listed(odd) or 'the form of their rows'}. Give them the same inputs, or "
                    "list the odd columns in data.ignore."
                )
        array = layout["array"] and ArrayInputs.model_validate(layout["array"])
        # By name, so that no client's column order is preferred.
        return sorted(layout["columns"], key=natural), array

    def _count(self, names: list[str]) -> list[_Column]:
        sums = self._put("count", columns=names).sum("count")
        return [_Column(*row) for row in zip(names, *(sums[count].tolist() for count in COUNTS))]

    def _variety(self, columns: list[_Column]) -> None:
        marks = self._put("variety", columns=[column.name for column in columns]).sum("variety")
        for column, numerals, words in zip(columns, marks["numerals"], marks["words"]):
            column.numerals = frozenset(numerals.nonzero().flatten().tolist())
            column.words = frozenset(words.nonzero().flatten().tolist())

    def _kind(self, column: _Column) -> type[Number | Category] | None:
        if not column.filled:
            self._set_aside(column, "no training row has a value")
            return None
        if column.name in self.settings.categories:
            return Category
        # A stray word among numbers is refused by the client that holds it, which knows the line.
        if not column.has_words or (column.mostly_numerals and column.many()):
            return Number
        if column.many():
            self._set_aside(column, _FREE_TEXT)
            return None
        return Category

    def _is_labelled(self, target: _Column, indices: bool) -> bool:
        """Whether the target is a class. Arrays may number any count of classes from 0."""
        if self.settings.task:
            return self.settings.task == "classification"
        name = quoted(target.name)
        if target.has_words:
            labelled = not (target.mostly_numerals and target.many())
            if labelled and len(target.numerals) + len(target.words) > max(10, target.filled / 2):
                raise InputError(
                    f"{name} has another text in nearly every row, so it cannot be a class. "
                    'Choose another target, or set data.task = "classification".'
                )
            if not (labelled and target.mostly_numerals):
                return labelled
        elif target.whole < target.numbers:
            return False
        else:
            labelled = not target.many() or (indices and _counts_from_zero(target))
            if len(target.numerals) <= 2:
                return True
        read, other = ("classes", "regression") if labelled else ("a number", "classification")
        self.notices.append(
            f"The target {name} is read as {read}, since it has {'few' if labelled else 'many'} "
            f'different values. If that is wrong, set data.task = "{other}".'
        )
        return labelled

    def _values(
        self, columns: list[_Column], labels: bool
    ) -> tuple[dict[str, set[str]], Counter[str]]:
        values: dict[str, set[str]] = {column.name: set() for column in columns}
        tally: Counter[str] = Counter()
        if columns or labels:
            inbox = self._put("values", columns=list(values), labels=labels)
            for reply in map(unpack, inbox.each("values").values()):
                tally.update(reply["labels"])
                for name, found in values.items():
                    found.update(reply["categories"][name])
        return values, tally

    def _moments(self, columns: list[_Column]) -> dict[str, tuple[float, float]]:
        """Each column's mean and spread. The spread of a constant is exactly 0."""
        if not columns:
            return {}
        counts = [max(column.numbers, 1) for column in columns]
        means = [column.total / count for column, count in zip(columns, counts)]
        sums = self._put("spread", columns=[c.name for c in columns], means=means).sum("spread")
        moments = {}
        for index, (column, count, mean) in enumerate(zip(columns, counts, means)):
            shift, square = (
                float(sums["first"][index]) / count,
                float(sums["second"][index]) / count,
            )
            if not math.isfinite(mean + square):
                raise InputError(
                    f"{quoted(column.name)} holds numbers too large to compute with. "
                    "Scale them down, or list them in data.missing."
                )
            spread = math.sqrt(max(square - shift * shift, 0))
            moments[column.name] = mean + shift, spread if spread > 1e-14 * abs(mean) else 0.0
        return moments

    def _classes(self, target: _Column, tally: Counter[str]) -> Target:
        spelling: dict[str, str] = {}
        merged: Counter[str] = Counter()
        for label in sorted(tally, key=lambda label: (len(label), label)):
            merged[spelling.setdefault(canonical(label), label)] += tally[label]
        name = quoted(target.name)
        if len(merged) == 1:
            raise InputError(
                f"{name} is {listed(merged)} in every training row, so there is nothing to learn. "
                "Add rows of another class, or choose another target."
            )
        if len(merged) > MOST_VALUES:
            raise InputError(
                f"{name} has {len(merged):,} classes, and the limit is {MOST_VALUES:,}. "
                'Choose another target, or set data.task = "regression".'
            )
        if not self.settings.task and (pair := lookalikes(merged)):
            raise InputError(
                f"{name} has both {quoted(pair[0])} and {quoted(pair[1])}. Spell them alike; "
                'or, if they are different classes, set data.task = "classification".'
            )
        classes = order_classes(merged, self.settings.positive, target.name)
        return Target(name=target.name, classes=classes)

    def _quantity(self, target: _Column, moments: dict[str, tuple[float, float]]) -> Target:
        if self.settings.positive is not None:
            raise InputError(
                f"data.positive is for two classes, and {quoted(target.name)} is read as a number. "
                'Remove it, or set data.task = "classification".'
            )
        mean, spread = moments[target.name]
        if not spread and not target.has_words:
            raise InputError(
                f"{quoted(target.name)} is {mean:g} in every training row, so there is nothing to "
                "learn. Choose another target."
            )
        return Target(name=target.name, mean=mean, scale=spread or 1.0)

    def _table(
        self,
        features: list[_Column],
        values: dict[str, set[str]],
        moments: dict[str, tuple[float, float]],
    ) -> TableInputs:
        columns: list[Number | Category | None] = []
        for column in features:
            if column.name in values:
                columns.append(self._category(column, sorted(values[column.name], key=natural)))
            elif column.name in moments:
                columns.append(self._number(column, *moments[column.name]))
        notices = [f"Set aside {listed(names)}: {why}." for why, names in self.aside.items()]
        self.notices += notices
        if not any(columns):
            advice = "Add a column of numbers or categories."
            raise InputError(" ".join(["No column is left to learn from.", *notices, advice]))
        missing = [*MISSING, *self.settings.missing]
        return TableInputs(missing=missing, columns=[column for column in columns if column])

    def _number(self, column: _Column, mean: float, spread: float) -> Number | None:
        gaps = column.filled < column.rows
        if not (spread or gaps or column.has_words):
            self._set_aside(column, _CONSTANT)
            return None
        return Number(name=column.name, mean=mean, scale=spread or 1.0, indicator=gaps)

    def _category(self, column: _Column, values: list[str]) -> Category | None:
        name, gaps = quoted(column.name), column.filled < column.rows
        if len(values) == 1 and not gaps:
            self._set_aside(column, _CONSTANT)
            return None
        if len(values) > MOST_VALUES:
            raise InputError(
                f"{name} has {len(values):,} values, and a category may have {MOST_VALUES:,}. "
                "Group them, or take the column out of data.categories."
            )
        if column.mostly_numerals and column.name not in self.settings.categories:
            words = [value for value in values if not is_number(value)]
            self.notices.append(
                f"{name} is read as categories, because of {listed(words, 3)}. If it is a "
                "number, mend those cells or list them in data.missing."
            )
        if pair := lookalikes(values):
            self.notices.append(
                f"{name} has both {quoted(pair[0])} and {quoted(pair[1])}, which are read as "
                "different categories. If they are one, spell them alike."
            )
        return Category(name=column.name, values=values, indicator=gaps)

    def _set_aside(self, column: _Column, why: str) -> None:
        self.aside.setdefault(why, []).append(column.name)


_CONSTANT = "the same in every training row"
_FREE_TEXT = "text with many values, like an identifier or a date (data.categories keeps a column)"


def _counts_from_zero(column: _Column) -> bool:
    """Whether the values are 0, 1, 2, ... with none left out, judging by their buckets."""
    buckets: set[int] = set()
    for index in range(min(MOST_VALUES, int(column.filled) // 2)):
        buckets.add(bucket(str(index)))
        if buckets == column.numerals:
            return True
    return False
