"""The `[data.periods]` table of the experiment file."""

from datetime import UTC, date, datetime
from itertools import pairwise
from typing import Self

from pydantic import Field, field_validator, model_validator

from unalike.core.errors import quoted
from unalike.core.settings import Settings, Text


class PeriodKeys(Settings):
    """All of it is public, so every site and the coordinator count the same periods."""

    column: Text | None = Field(
        default=None, description="The column that places a row in time. Default: data.time."
    )
    starts: list[int | float | str] = Field(
        min_length=2, description="The number or date at which each period starts."
    )
    rounds: int = Field(ge=1, description="The rounds that each period lasts.")
    memory: int = Field(
        default=200, ge=0, description="The rows that a client keeps, to test against and replay."
    )
    false_alarms: float = Field(
        default=1e-4, ge=0, le=0.1, description="The chance of an alarm in a period with no change."
    )

    @field_validator("starts", mode="before")
    @classmethod
    def _numbers_or_dates(cls, starts: object) -> object:
        if not isinstance(starts, list):
            return starts
        starts = [own.isoformat() if isinstance(own, date) else own for own in starts]
        if {type(own) for own in starts} != {str} and not all(
            type(own) is not bool and isinstance(own, int | float) for own in starts
        ):
            raise ValueError("give numbers alone, such as [1, 2, 3], or dates alone.")
        if any(early >= late for early, late in pairwise(map(_value, starts))):
            raise ValueError("give them in order, each later than the one before.")
        return starts

    @model_validator(mode="after")
    def _a_rate_within_reach(self) -> Self:
        if 0 < self.false_alarms < 1e-6:
            raise ValueError("false_alarms below 1e-6 takes too long to test. Raise it, or give 0.")
        return self

    @property
    def dated(self) -> bool:
        return isinstance(self.starts[0], str)

    @property
    def edges(self) -> list[float]:
        """`starts` as a table's cells hold them: dates are days since 1970."""
        return list(map(_value, self.starts))

    @property
    def all_rounds(self) -> int:
        return self.rounds * len(self.starts)

    def at(self, round: int) -> int:
        """The period of that round, counted from 0."""
        return min(max(round - 1, 0) // self.rounds, len(self.starts) - 1)


def _value(start: float | str) -> float:
    if not isinstance(start, str):
        return start
    try:
        moment = datetime.fromisoformat(start)
    except ValueError:
        raise ValueError(
            f"{quoted(start)} is not a date. Write dates like 2024-01-31, and numbers unquoted."
        ) from None
    # A little early, so that a row at the very start is not rounded to before it.
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86400 - 1e-9
