"""The client's half of agreeing on an encoding."""

from dataclasses import dataclass

import numpy as np
import torch

from unalike.core.messages import Message, Tensors
from unalike.data.cells import NUMERAL, Cells
from unalike.data.encoding import ArrayInputs
from unalike.data.names import canonical
from unalike.data.questions import BUCKETS, COUNTS, VARIETIES, bucket, pack, unpack
from unalike.data.table import Ints


@dataclass(frozen=True)
class Respondent:
    """One client. It answers from `rows`, its training rows, and looks at no other.

    `cells` has the target and the feature columns. Where inputs are arrays, it has the target
    alone, and `array` describes them.
    """

    cells: Cells
    rows: Ints
    target: str
    array: ArrayInputs | None = None

    def answer(self, op: str, message: Message) -> Message:
        if op == "adopt":
            return {}
        question = unpack(message["question"])
        with np.errstate(over="ignore", invalid="ignore"):
            match op:
                case "columns":
                    return {op: self._columns()}
                case "count":
                    return {op: self._count(question["columns"])}
                case "spread":
                    return {op: self._spread(question["columns"], question["means"])}
                case "variety":
                    return {op: self._variety(question["columns"])}
                case "values":
                    return {op: self._values(question["columns"], question["labels"])}
        raise ValueError(f"{op!r} is not a question about the encoding")

    def _columns(self) -> Tensors:
        features = sorted(set(self.cells.index) - {self.target})
        return pack({"columns": features, "array": self.array and self.array.model_dump()})

    def _block(self, columns: list[str]) -> tuple[Ints, ...]:
        return np.ix_(np.array([self.cells.index[name] for name in columns]), self.rows)

    def _count(self, columns: list[str]) -> Tensors:
        block = self._block(columns)
        numbers = self.cells.numbers[block]
        counts = [
            np.full(len(columns), len(self.rows)),
            self.cells.filled[block].sum(1),
            (~np.isnan(numbers)).sum(1),
            (numbers == np.floor(numbers)).sum(1),
            np.nansum(numbers, axis=1),
        ]
        return {name: torch.from_numpy(c.astype(np.float64)) for name, c in zip(COUNTS, counts)}

    def _spread(self, columns: list[str], means: list[float]) -> Tensors:
        distances = self.cells.numbers[self._block(columns)] - np.array(means)[:, None]
        return {
            "first": torch.from_numpy(np.nansum(distances, axis=1)),
            "second": torch.from_numpy(np.nansum(distances**2, axis=1)),
        }

    def _variety(self, columns: list[str]) -> Tensors:
        marks = np.zeros((len(VARIETIES), len(columns), BUCKETS), dtype=np.int32)
        for index, name in enumerate(columns):
            for word in self.cells.tally(name, self.rows):
                marks[0 if NUMERAL.fullmatch(word) else 1, index, bucket(canonical(word))] = 1
        return dict(zip(VARIETIES, torch.from_numpy(marks)))

    def _values(self, columns: list[str], labels: bool) -> Tensors:
        categories = {
            name: sorted(set(map(canonical, self.cells.tally(name, self.rows)))) for name in columns
        }
        tally = self.cells.tally(self.target, self.rows) if labels else {}
        return pack({"categories": categories, "labels": tally})
