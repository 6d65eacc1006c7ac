"""Which columns make up a row's outcome."""

from typing import Literal

from unalike.core.settings import Settings

OUTCOME_KEYS = ("exposure", "event", "weight")
"""The keys of `[data]` that name the columns which go with the target."""


class OutcomeColumns(Settings):
    """`name` is the target's. `seen` is the event's value, where that is no word for yes."""

    name: str
    kind: Literal["count", "survival"] | None = None
    exposure: str | None = None
    event: str | None = None
    weight: str | None = None
    seen: str | None = None

    @property
    def columns(self) -> dict[str, str]:
        """Those that go with the target, by their keys."""
        return {key: name for key in OUTCOME_KEYS if (name := getattr(self, key))}
