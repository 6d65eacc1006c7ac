"""What passes between the engine and the place where client halves run."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from unalike.core.channels import UndeclaredUpload
from unalike.core.errors import InputError
from unalike.core.messages import Bytes

VALIDATE, TEST, GLIMPSE, DELIVER = "@validation", "@test", "@glimpse", "@deliver"
PERIODS = "@periods"
"""The engine's own questions. Any other op is the method's."""

WEIGHT = "@weight"
"""The channel of a client's weight, where that is its validation score or its noised size."""

NOT_FINITE, SPENT = "its numbers became NaN or infinite", "its privacy budget is spent"
NO_ROWS_YET = "its first rows had not arrived"

KNOWN_ERRORS = (InputError, UndeclaredUpload, OSError)
"""These keep their type on the way back from a worker."""


def is_the_methods(op: str) -> bool:
    return not op.startswith("@")


class ClientRef(NamedTuple):
    """One client's place in an order: the version of its state, and which message it gets."""

    number: int
    name: str
    version: int
    message: int


@dataclass
class ClientBatch:
    """One question for a few clients of one architecture. Running it twice does no harm.

    State is read from `folder`, and new state is written there as version `tick`. `efforts` has a
    share of the usual steps for each seat, if any has less than all. `terms` are privacy's, and
    each client keeps its record of spend in the folder `budgets`. A `pooled` order's one seat
    answers from all clients' rows.
    """

    settings: str
    model: str
    op: str
    round: int
    tick: int
    folder: str
    stacked: bool
    seats: list[ClientRef]
    messages: list[Bytes]
    models_folder: str | None = None
    efforts: list[float] = field(default_factory=list)
    terms: dict[str, Any] = field(default_factory=dict)
    pooled: bool = False
    budgets: str = ""


@dataclass
class ClientOutcome:
    """What came of one seat. Only `reply` is a message to the server.

    For the clock: `work` is the rows that it trained on, `share` that work's part of the usual, and
    `size` its model's bytes. It stays for `stages` of a secure sum, if not for all. For the ledger:
    compression's `error`, and the epsilon that it has `spent`. A reply that would rest on too few
    people is `withheld`. One of so many bytes was `added` into another client's.
    """

    reply: Bytes = b""
    wrote_state: bool = False
    fault: str | None = None
    notices: list[str] = field(default_factory=list)
    stored: dict[str, str] = field(default_factory=dict)
    work: float = 0.0
    share: float = 1.0
    size: int = 0
    stages: int | None = None
    error: float | None = None
    spent: float | None = None
    withheld: bool = False
    added: int = 0


class Executor(Protocol):
    def map(
        self, orders: Iterable[ClientBatch], count: int
    ) -> Iterator[tuple[ClientBatch, list[ClientOutcome]]]:
        """Start the `count` orders in turn, and yield each as it ends."""

    def close(self) -> None: ...
