"""The tables that say who takes part and when: `[schedule]`, `[clock]` and `[faults]`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from unalike.core.registry import NonNegative, Positive, Share
from unalike.core.settings import Settings

Kind = Literal["sync", "deadline", "async"]

KEYS_OF = {
    "deadline": ("deadline", "quorum", "overselect"),
    "async": ("buffer", "staleness", "max_staleness"),
}


class ScheduleSettings(Settings):
    """Without a `kind`, it is the method's own."""

    kind: Kind | None = None
    fraction: float = Field(default=1.0, gt=0, le=1)
    evaluate_every: int = Field(default=1, ge=0)
    test_every: int = Field(default=0, ge=0)
    absent: list[str] = Field(default_factory=list)
    deadline: Positive | None = None
    quorum: Share | None = None
    overselect: float | None = Field(default=None, ge=1, le=100)
    buffer: int | None = Field(default=None, ge=1)
    staleness: float | None = Field(default=None, ge=0, le=100)
    max_staleness: int | None = Field(default=None, ge=0)
    adapt: Literal["steps", "width"] | None = None
    retries: int | None = Field(default=None, ge=0, le=100)


class Spread(Settings):
    """Values from `low` to `high` among the clients, in an order that may follow their data."""

    low: NonNegative
    high: Positive
    follows: Literal["size", "label"] | None = None
    correlation: float | None = Field(default=None, ge=-1, le=1)

    @model_validator(mode="after")
    def _makes_sense(self) -> Self:
        if self.low > self.high:
            raise ValueError("low is above high. Swap them")
        if self.correlation is not None and self.follows is None:
            raise ValueError('correlation with what? Set follows to "size" or "label"')
        return self


Amount = Positive | Spread
Chance = Share | Spread


def _check_spreads(section: Settings, amounts: tuple[str, ...], chances: tuple[str, ...]) -> None:
    for key in amounts:
        if isinstance(own := getattr(section, key), Spread) and not own.low:
            raise ValueError(f"{key}.low is 0. Give it a value above 0")
    for key in chances:
        if isinstance(own := getattr(section, key), Spread) and own.high > 1:
            raise ValueError(f"{key} is a chance, and its high is above 1. Lower it")


class ClockSettings(Settings):
    speed: Amount = 1000.0
    bandwidth: Amount = 100.0
    memory: Amount | None = None
    battery: Amount | None = None
    recharge: Positive = 3600.0
    availability: Chance = 1.0
    jitter: float = Field(default=0.0, ge=0, le=3)
    trace: str | None = None

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        _check_spreads(self, ("speed", "bandwidth", "memory", "battery"), ("availability",))
        return self


class Corruption(Settings):
    kind: Literal["sign-flip", "scale", "noise", "nan", "label-flip"] = "sign-flip"
    fraction: float | None = Field(default=None, gt=0, le=1)
    clients: Annotated[list[str], Field(min_length=1)] | None = None
    factor: float | None = Field(default=None, gt=0, le=1e12)

    @model_validator(mode="after")
    def _says_who(self) -> Self:
        if (self.fraction is None) == (self.clients is None):
            raise ValueError("say who is corrupt by fraction or by clients. Set one of the two")
        if self.factor is not None and self.kind in ("nan", "label-flip"):
            raise ValueError(f'kind = "{self.kind}" has no factor. Remove it')
        return self


class FaultSettings(Settings):
    dropout: Chance | None = None
    corrupt: Corruption | None = None

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        _check_spreads(self, (), ("dropout",))
        return self
