"""The questions by which an encoding is agreed: what a reply may hold, and how the server asks.

`QUESTIONS`, in `unalike.disclosure.declarations`, says what each asks of a client's training rows.
The last op, `adopt`, asks nothing: it hands out the encoding. A message has the channel `question`,
and `own` for what is meant for one client alone.
"""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from unalike.core.channels import Channel, Channels, Inbox
from unalike.core.errors import InputError, quoted
from unalike.core.messages import Message, Tensors
from unalike.data.agreement.blinding import is_point
from unalike.data.config.settings import DataSettings
from unalike.data.encoding.encoding import ArrayInputs, Category, Number
from unalike.data.survey import Survey
from unalike.disclosure.declarations import UNSUMMED

OwnWords = tuple[str, list[str], list[str]]
"""A client, the values that only it has, and those that only it lacks."""
_KEYS = 3
"""How many clients hold a key. Only all of them together could test a guess against a token."""
BUCKETS = 512
FEW_NUMBERS = 20
FEW_WORDS = 100
SUMS = {
    "count": (
        *("rows", "identifiers", "filled", "na", "dates", "yes_no", "padded"),
        *("numbers", "binary", "whole", "recoded"),
    ),
    "variety": ("unrepeated", "crowded", "uneven", "initials"),
    "rarity": ("labelled", "outnumbering", "lost"),
    "coverage": ("covered",),
    "sum": (
        *("total", "nonzero", "logs", "squared_logs"),
        *("clients", "within", "level", "level_2", "level_3", "level_4"),
    ),
    "spread": ("first", "second"),
}
"""For each op that is answered with a number a column, those numbers' names."""


def pack(content: object) -> Tensors:
    text = json.dumps(content, separators=(",", ":")).encode()
    return {"json": torch.frombuffer(bytearray(text), dtype=torch.uint8)}


def unpack(tensors: Tensors) -> Any:
    return json.loads(tensors["json"].numpy().tobytes())


def bucket(value: str) -> int:
    digest = hashlib.blake2b(value.encode(), digest_size=2).digest()
    return int.from_bytes(digest, "little") % BUCKETS


def mark_buckets(values: Iterable[str]) -> torch.Tensor:
    marks = torch.zeros(BUCKETS, dtype=torch.int32)
    marks[[bucket(value) for value in values]] = 1
    return marks


def channels(op: str, message: Message) -> Channels:
    """What may be sent in reply to this question."""
    if op == "adopt":
        return {}
    if op in UNSUMMED:
        return {op: Channel(None, "each")}
    if op == "target":
        marks, variety = mark_buckets([]), torch.zeros(2, dtype=torch.int32)
        return {op: Channel({"numerals": marks, "words": marks, "variety": variety}, "sum")}
    like = torch.zeros(len(unpack(message["question"])["columns"]), dtype=torch.float64)
    return {op: Channel(dict.fromkeys(SUMS[op], like), "sum")}


def check_answer(
    op: str, message: Message, reply: Message, rows: int, settings: DataSettings
) -> None:
    """Refuse a reply that is malformed, or at odds with the training `rows` that were claimed."""
    try:
        if op == "adopt":
            sound = not reply
        elif op not in UNSUMMED:
            sound = _are_plausible(op, reply[op], rows, settings)
        else:
            sound = _is_well_formed(op, message, unpack(reply[op]), rows)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        sound = False
    if not sound:
        raise InputError(
            f"The answer to {op} is malformed, or at odds with the site's {rows} rows."
        )


def _are_plausible(op: str, sums: Tensors, rows: int, settings: DataSettings) -> bool:
    """A channel of windows has a value for each step. Under periods, only the first is counted."""
    if op in ("sum", "spread"):
        return True
    most = rows * settings.steps
    if not all(((own >= 0) & (own <= most)).all() for own in sums.values()):
        return False
    return op != "count" or bool(settings.periods or {*sums["rows"].tolist()} <= {0, rows, most})


def _is_well_formed(op: str, message: Message, said: Any, rows: int) -> bool:
    question = unpack(message["question"])
    match op:
        case "columns":
            if said is not None and said["array"]:
                ArrayInputs.model_validate(said["array"])
            return said is None or _are_texts(said["columns"])
        case "blind":
            return len(said) == len(question["columns"]) and all(map(_are_points, said))
        case "key":
            return len(said) == len(question["points"]) and _are_points(said)
        case "tokens":
            return len(said) == len(unpack(message["own"])[0]) and _are_texts(said)
    counts = list(said["labels"].values())
    counted = all(type(count) is int and count > 0 for count in counts) and sum(counts) <= rows
    return counted and all(_are_texts(said["categories"][name]) for name in question["columns"])


def _are_texts(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, str) for value in values)


def _are_points(values: Any) -> bool:
    return _are_texts(values) and all(map(is_point, values))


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
    all 1 and 2, or all -1 and 1. `kind` is how the column is read, or None if it is set aside.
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
    apart: OwnWords | None = None
    mean: float = 0
    spread: float = 0
    kind: type[Number | Category] | None = None

    @property
    def all_numbers(self) -> bool:
        return self.numbers == self.filled

    @property
    def all_yes_or_no(self) -> bool:
        return self.yes_no + self.binary == self.filled and not self.initials

    @property
    def has_strays(self) -> bool:
        """Whether most cells, but not all, are numbers; or dates."""
        return self.filled / 2 < max(self.numbers, self.dates) < self.filled


@dataclass(frozen=True)
class ColumnSurvey:
    """The server's way of asking, under `settings`. `notices` gathers what it judges."""

    survey: Survey
    settings: DataSettings
    notices: list[str] = field(default_factory=list)

    def put(self, op: str, **question: object) -> Inbox:
        return self.survey.broadcast(op, {"question": pack(question)})

    def each(
        self, op: str, own: Mapping[str, object] | None = None, **question: object
    ) -> dict[str, Any]:
        """Every client's answer; or those of the clients in `own`, which has more for each."""
        if own is None:
            inbox = self.put(op, **question)
        else:
            common = {"question": pack(question)}
            asked = [client for client in self.survey.clients if client in own]
            inbox = self.survey.ask(op, lambda client: common | {"own": pack(own[client])}, asked)
        return {client: unpack(tensors) for client, tensors in inbox.each(op).items()}

    def learn(self, op: str, columns: list[ColumnSums], **question: object) -> None:
        """Ask one of the `SUMS`, and note the answers on the columns."""
        if columns:
            for name, sums in zip(SUMS[op], self._sums(op, columns, **question)):
                for column, total in zip(columns, sums):
                    setattr(column, name, total)

    def measure(self, columns: list[ColumnSums]) -> None:
        """Find each column's mean and spread. The spread of a constant is exactly 0."""
        if not columns:
            return
        counts = [max(c.numbers + c.dates + c.yes_no, 1) for c in columns]
        totals, *magnitudes = self._sums("sum", columns)
        means = [total / count for total, count in zip(totals, counts)]
        # Those of which some clients have 0 and 1, and all others another pair.
        marks = [
            c.name
            for c, nonzero in zip(columns, magnitudes[0])
            if c.recoded and c.binary + c.yes_no + c.recoded == c.filled > nonzero
        ]
        sums = self._sums("spread", columns, means=means, magnitudes=magnitudes, marks=marks)
        for column, count, mean, first, second in zip(columns, counts, means, *sums):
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

    def _sums(self, op: str, columns: list[ColumnSums], **question: object) -> list[list[float]]:
        sums = self.put(op, columns=[column.name for column in columns], **question).sum(op)
        return [sums[name].tolist() for name in SUMS[op]]
