"""What passes between the coordinator and what carries its questions: a simulation, or a wire."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from unalike.aggregation.pipeline import Uplink
from unalike.aggregation.secure import Sums
from unalike.config.experiment import Experiment
from unalike.core.federation import Member
from unalike.core.messages import Bytes, Message
from unalike.core.metrics import Array
from unalike.core.parts import Layout
from unalike.data.encoding.encoding import Encoding
from unalike.engine.batches import ClientOutcome
from unalike.engine.plan import Plan
from unalike.engine.storage.state_store import StateStore


@dataclass(frozen=True)
class Census:
    """The clients by their numbers, and how many rows each has in each split."""

    names: Sequence[str]
    train: NDArray[np.int64]
    validation: NDArray[np.int64]
    test: NDArray[np.int64]


@dataclass(frozen=True)
class Request:
    """`step` counts the server's steps so far. `terms` are what privacy asks of the clients.

    Where replies are to be masked, `weight_of` gives the weight that each client applies.
    """

    op: str
    round: int
    tick: int
    message_for: Callable[[Member], Message]
    version_of: Callable[[int], int]
    uplinks: Mapping[Layout, Uplink] = field(default_factory=dict)
    efforts: Mapping[int, float] = field(default_factory=dict)
    terms: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    models_folder: Path | None = None
    weight_of: Callable[[Member], float] | None = None
    additive: bool = False


@dataclass
class ClientResult:
    """One question's way to one client and back. `read` gives the reply, where there is one.

    A `late` reply was not waited for, and a `lost` one never came, for that reason. `tick` and
    `step` are its question's, and `discount` is for its `staleness`.
    """

    member: Member
    tick: int
    step: int
    bytes_down: int
    bytes_up: int = 0
    outcome: ClientOutcome = field(default_factory=ClientOutcome)
    read: Callable[[], Bytes] = bytes
    seconds: float | None = None
    ended: float | None = None
    retries: int = 0
    late: bool = False
    lost: str | None = None
    staleness: int | None = None
    discount: float = 1.0

    @property
    def usable(self) -> bool:
        return not (self.late or self.lost or self.outcome.fault)


class Cutoff(NamedTuple):
    """A question closes once `enough` have answered, or after `seconds` once `quorum` have."""

    seconds: float
    quorum: int
    enough: int

    def is_met(self, answers: int, elapsed: float) -> bool:
        return answers >= self.enough or (answers >= self.quorum and elapsed >= self.seconds)


class FinalPredictions(NamedTuple):
    """A client's predictions for its validation and test rows, and where its model was stored.

    `alarms` are as `core.memory.alarms` gives them.
    """

    validated: Array
    predicted: Array
    stored: dict[str, str]
    alarms: Sequence[Sequence[int]] = ()


Count = Callable[[str, int, int], None]
"""Is told of further bytes that went up from a client, and down to it."""


class Transport(Protocol):
    """Carries one training's questions. A client writes its new state as the question's tick."""

    plan: Plan

    @property
    def layouts(self) -> Mapping[str, Layout]:
        """By the models' names in the settings."""

    @property
    def now(self) -> float | None:
        """Seconds since the training began, if it keeps time."""

    def census(self) -> Census:
        """It is the same object for as long as nobody has joined."""

    def online(self, members: Sequence[Member], tick: int) -> Sequence[Member]:
        """Those who can be asked now."""

    def gather(
        self, question: Request, members: Sequence[Member], cutoff: Cutoff | None
    ) -> Iterator[ClientResult]:
        """A trip for each, the largest client first. With no `cutoff`, it waits for all."""

    def launch(self, question: Request, members: Sequence[Member]) -> None:
        """Ask, and do not wait."""

    @property
    def in_flight(self) -> set[int]:
        """The numbers of those who were launched and have not landed."""

    def land(self) -> ClientResult | None:
        """The next to end, with its state moved to the present tick. None if none is in flight."""

    def secure_sum(self, question: Request, trips: Sequence[ClientResult], count: Count) -> Sums:
        """Of the replies of these trips, which their clients mask. Raises TooFew."""

    def deliver(self, question: Request, members: Sequence[Member]) -> list[FinalPredictions]:
        """Have each client store and try its model. At real sites, nothing comes back."""

    def sweep(self) -> None:
        """A checkpoint was written, so what it does not need can go."""


class Backend(Protocol):
    """Where a run's clients are. At `real` sites, their rows are out of this process's reach."""

    @property
    def real(self) -> bool: ...

    @property
    def census(self) -> Census:
        """As the server is told it."""

    @property
    def encoding(self) -> Encoding: ...

    def transport(
        self, experiment: Experiment, store: StateStore, folder: Path, notes: dict[str, Any]
    ) -> Transport:
        """`notes` are plain data that is checkpointed with the training in `folder`."""
