"""What the server knows of each column, and its way of asking."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from unalike.core.channels import Inbox
from unalike.core.errors import InputError, quoted
from unalike.data.agreement.questions import SUMS, pack, unpack
from unalike.data.survey import Survey

_KEYS = 3
"""How many clients hold a key. Only all of them together could test a guess against a token."""


@dataclass
class ColumnSums:
    """Sums over all clients' training cells, named as in `SUMS`, and what follows from them.

    `identifiers` counts the cells that clients withhold as such, and `unrepeated` those of clients
    where no value comes twice. `crowded` counts the clients with many different values. `uneven`
    counts those whose values are not all digits of one width, three or more, and `initials` those
    whose letters do not mean yes and no. `lacking` names those without the column, and `apart` one
    that seems to have its own words for the values. `unshared` counts the common values that stay
    at the one client that has them. Of the target's `labelled` rows, `outnumbering` counts the rare
    ones of clients with more labels than there are classes, and `lost` those of clients where most
    of them must lie outside the classes. `recoded` counts the cells of clients whose numbers are
    all 1 and 2, or all -1 and 1.
    """

    name: str
    lacking: list[str] = field(default_factory=list)
    rows: float = 0
    identifiers: float = 0
    filled: float = 0
    na: float = 0
    numbers: float = 0
    dates: float = 0
    yes_no: float = 0
    binary: float = 0
    whole: float = 0
    recoded: float = 0
    padded: float = 0
    unrepeated: float = 0
    crowded: float = 0
    uneven: float = 0
    initials: float = 0
    covered: float = 0
    labelled: float = 0
    outnumbering: float = 0
    lost: float = 0
    values: list[str] = field(default_factory=list)
    unshared: int = 0
    apart: tuple[str, list[str]] | None = None
    mean: float = 0
    spread: float = 0

    @property
    def all_numbers(self) -> bool:
        return self.numbers == self.filled

    @property
    def all_yes_or_no(self) -> bool:
        return self.yes_no + self.binary == self.filled and not self.initials


@dataclass(frozen=True)
class ColumnSurvey:
    survey: Survey

    def put(self, op: str, **question: object) -> Inbox:
        return self.survey.broadcast(op, {"question": pack(question)})

    def each(
        self, op: str, own: Mapping[str, object] | None = None, **question: object
    ) -> dict[str, Any]:
        """Every client's answer; or those of the clients in `own`, which has more for each."""
        if own is None:
            inbox = self.put(op, **question)
        else:
            common, asked = (
                {"question": pack(question)},
                [c for c in self.survey.clients if c in own],
            )
            inbox = self.survey.ask(op, lambda client: common | {"own": pack(own[client])}, asked)
        return {client: unpack(tensors) for client, tensors in inbox.each(op).items()}

    def learn(self, op: str, columns: list[ColumnSums], **question: object) -> None:
        """Ask one of the `SUMS`, and note the answers on the columns."""
        if columns:
            for name, sums in self._sums(op, columns, **question).items():
                for column, total in zip(columns, sums):
                    setattr(column, name, total)

    def measure(self, columns: list[ColumnSums]) -> None:
        """Find each column's mean and spread. The spread of a constant is exactly 0."""
        if not columns:
            return
        counts = [max(c.numbers + c.dates + c.yes_no, 1) for c in columns]
        totals, *magnitudes = self._sums("sum", columns).values()
        means = [total / count for total, count in zip(totals, counts)]
        # Those of which some clients have 0 and 1, and all others another pair.
        marks = [
            c.name
            for c, nonzero in zip(columns, magnitudes[0])
            if c.recoded and c.binary + c.yes_no + c.recoded == c.filled > nonzero
        ]
        sums = self._sums("spread", columns, means=means, magnitudes=magnitudes, marks=marks)
        for column, count, mean, first, second in zip(columns, counts, means, *sums.values()):
            shift, square = first / count, second / count
            if not math.isfinite(mean + square):
                raise InputError(
                    f"{quoted(column.name)} holds numbers too large to compute with. "
                    "Scale them down, or list them in data.missing."
                )
            spread = math.sqrt(max(square - shift * shift, 0))
            column.mean, column.spread = mean + shift, spread if spread > 1e-14 * abs(mean) else 0.0

    def find_shared(self, columns: list[ColumnSums], holders: int) -> dict[str, list[list[int]]]:
        """For each client and column, the places of its common values that `holders` clients have.

        This is the server's half of a private set intersection: it learns no value.
        """
        blinded = self.each("blind", columns=[column.name for column in columns])
        offering = {client: own for client, own in blinded.items() if any(own)}
        tokens = self._tokens(offering) if offering else {}
        held = Counter(token for own in tokens.values() for some in own for token in set(some))
        shared = {client: [list[int]() for _ in columns] for client in blinded}
        for client, own in tokens.items():
            for column, some, places in zip(columns, own, shared[client]):
                places += [place for place, token in enumerate(some) if held[token] >= holders]
                column.unshared += len(some) - len(places)
        return shared

    def _tokens(self, blinded: dict[str, list[list[str]]]) -> dict[str, list[list[str]]]:
        """The token of each point. A client that has any holds a key, unless enough others do."""
        points = [point for own in blinded.values() for some in own for point in some]
        keyed = self.each("key", dict.fromkeys(islice(blinded, _KEYS)), points=points)
        copies = [iter(copy) for copy in keyed.values()]
        returned = {
            client: [list(islice(copy, sum(map(len, own)))) for copy in copies]
            for client, own in blinded.items()
        }
        tokens = {client: iter(own) for client, own in self.each("tokens", returned).items()}
        return {c: [[*islice(tokens[c], len(some))] for some in own] for c, own in blinded.items()}

    def _sums(
        self, op: str, columns: list[ColumnSums], **question: object
    ) -> dict[str, list[float]]:
        sums = self.put(op, columns=[column.name for column in columns], **question).sum(op)
        return {name: sums[name].tolist() for name in SUMS[op]}
