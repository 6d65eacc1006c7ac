"""The `[uplink]` and `[downlink]` tables: what is done to messages on their way."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from unalike.core.registry import Positive
from unalike.core.settings import Settings

Kept = Annotated[float, Field(gt=0, le=1)]
Rule = Literal["mean", "median", "trimmed-mean", "krum", "multi-krum", "geometric-median"]
Clip = Positive | Literal["adaptive"]


class Compression(Settings):
    """The stages run in this order, whichever are set."""

    rank: int | None = Field(default=None, ge=1)
    random_k: Kept | None = None
    top_k: Kept | None = None
    bits: int | None = Field(default=None, ge=1, le=8)

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.rank or self.random_k or self.top_k or self.bits):
            raise ValueError("it names no stage. Set top_k, random_k, bits or rank, or remove it")
        return self


class UplinkCompression(Compression):
    feedback: bool = True

    @property
    def adds(self) -> bool:
        """Whether the sum of clients' encodings is the encoding of their sum."""
        return not (self.rank or self.top_k or self.bits)


class Screen(Settings):
    norm: float | None = Field(default=None, gt=1)
    cosine: float | None = Field(default=None, gt=-1, lt=1)

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if self.norm is None and self.cosine is None:
            raise ValueError("it names no test. Set norm or cosine, or remove it")
        return self


class Robust(Settings):
    rule: Rule = "mean"
    fraction: float = Field(default=0.2, gt=0, lt=0.5)
    clip: Clip | None = None
    screen: Screen | None = None

    @field_validator("screen", mode="before")
    @classmethod
    def _true_is_by_norm(cls, screen: object) -> object:
        return ({"norm": 3.0} if screen else None) if isinstance(screen, bool) else screen

    @model_validator(mode="after")
    def _does_something(self) -> Self:
        if self.rule == "mean" and self.clip is None and self.screen is None:
            raise ValueError("it guards against nothing. Set rule, clip or screen, or remove it")
        return self


class Privacy(Settings):
    level: Literal["client", "record"]
    epsilon: float = Field(gt=0, le=1e4)
    delta: float = Field(default=1e-5, gt=0, lt=0.1)
    clip: Clip | None = None

    @model_validator(mode="after")
    def _records_have_a_fixed_clip(self) -> Self:
        if self.level == "record" and self.clip == "adaptive":
            raise ValueError('clip = "adaptive" is for level = "client". Give a number, such as 1')
        return self


class UplinkSettings(Settings):
    """A training settles `secure = "auto"` before it starts. It stays "auto" only in a simulation
    of sites that would mask, which gets their sums without spending time on masks.
    """

    compress: UplinkCompression | None = None
    robust: Robust | None = None
    privacy: Privacy | None = None
    secure: bool | Literal["auto"] = "auto"
    least: int | None = Field(default=None, ge=3)

    @model_validator(mode="after")
    def _least_has_a_use(self) -> Self:
        if self.least is not None and self.secure is not True:
            raise ValueError("least is the fewest clients in a secure sum. Set secure = true")
        return self

    @property
    def fewest(self) -> int:
        """Of two, either could take its own reply from the sum and read the other's."""
        return self.least or 3

    @property
    def level(self) -> str | None:
        return self.privacy.level if self.privacy else None


class DownlinkSettings(Settings):
    compress: Compression | None = None
