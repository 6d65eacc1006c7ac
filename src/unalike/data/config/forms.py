"""The `[data.periods]` table of the experiment file.

The `[data.windows]` table of the experiment file.

The `[data.text]` table of the experiment file.

The `[data.ratings]` table of the experiment file.

The `[data.modalities]` table of the experiment file.

The `[data.graph]` table of the experiment file.
"""

from datetime import UTC, date, datetime
from itertools import pairwise
from typing import Self

from pydantic import Field, field_validator, model_validator

from unalike.core.errors import quoted
from unalike.core.settings import Settings
from unalike.data.config.schema import Text
from unalike.data.table.names import heading


class GraphKeys(Settings):
    edges: Text | None = Field(default=None, description="A file, folder or glob of edges.")
    node: Text = Field(default="node", description="The column that names each node.")
    ends: list[Text] = Field(
        default=["source", "target"],
        min_length=2,
        max_length=2,
        description="The columns that name an edge's two nodes.",
    )
    features: list[Text] | None = Field(
        default=None, min_length=1, description="The nodes' inputs. Default: all other columns."
    )
    communities: int | None = Field(
        default=None, ge=1, description="Deal the graph's communities to this many clients."
    )
    since: Text | None = Field(default=None, description="The column of an edge's first round.")
    until: Text | None = Field(default=None, description="The column of an edge's last round.")
    rewire: float | dict[str, float] = Field(
        default=0.0, description="The share of edges that move at random each round; or by client."
    )

    @field_validator("rewire", mode="before")
    @classmethod
    def _shares(cls, rewire: object) -> object:
        for share in rewire.values() if isinstance(rewire, dict) else [rewire]:
            if isinstance(share, bool) or not isinstance(share, int | float) or not 0 <= share <= 1:
                raise ValueError("give a share from 0 to 1, or some by client, as in { a = 0.05 }.")
        return rewire

    @property
    def rewires(self) -> bool:
        return any(self.rewire.values()) if isinstance(self.rewire, dict) else self.rewire > 0

    @property
    def changes(self) -> bool:
        """Whether the edges differ between rounds."""
        return bool(self.rewires or self.since or self.until)


class ModalityKeys(Settings):
    channels: dict[str, list[Text]] = Field(description="The columns of each modality.")

    @field_validator("channels")
    @classmethod
    def _apart(cls, channels: dict[str, list[str]]) -> dict[str, list[str]]:
        if len(channels) < 2 or not all(channels.values()):
            raise ValueError(
                'give two modalities or more, each with columns, as in { heart = ["pulse"], '
                'motion = ["x", "y"] }.'
            )
        seen = set()
        for column in (column for columns in channels.values() for column in columns):
            if heading(column) in seen:
                raise ValueError(f"{quoted(column)} comes twice. Give each column one modality.")
            seen.add(heading(column))
        return channels


MOST_PLACES = 2**24 - 1
"""Up to here, float32 holds every whole number."""


class RatingKeys(Settings):
    item: Text = Field(description="The column that names the item.")
    user: Text | None = Field(
        default=None, description="The column that names the user. Default: a client is one user."
    )
    catalogue: Text | None = Field(
        default=None,
        description="A public table with the column of items. Default: those that were rated.",
    )
    users: int | None = Field(
        default=None,
        ge=1,
        le=MOST_PLACES,
        description="A public bound on the users of one client. Default: all clients' users.",
    )


class TextKeys(Settings):
    column: Text = Field(description="The column of text.")
    encoder: Text = Field(
        description='A name on the Hugging Face Hub, or a folder, such as "./encoder".'
    )
    tokens: int = Field(default=128, ge=4, le=8192, description="Longer texts are cut to this.")


class WindowKeys(Settings):
    length: int = Field(ge=2, le=1_000_000, description="The rows in a window.")
    stride: int | None = Field(
        default=None,
        ge=1,
        description="The rows from one training window to the next. Default: length.",
    )
    time: Text | None = Field(
        default=None, description="The column that puts the rows in order. Default: data.time."
    )
    series: Text | None = Field(
        default=None, description="A column, such as the machine, where a client has many series."
    )
    channels: list[Text] | None = Field(
        default=None, min_length=1, description="The columns of inputs. Default: all others."
    )
    pause: float = Field(
        default=5.0, gt=1, description="No window spans a step this many times the usual one."
    )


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
