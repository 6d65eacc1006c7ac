"""The tables of the experiment file that say how results are compared, judged and shown."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from unalike.core.section import Section


class CompareSettings(Section):
    methods: Annotated[list[str], Field(min_length=1)] | None = None
    seeds: int = Field(default=1, ge=1, le=1000)
    cross_fit: bool | Literal["auto"] = "auto"
    trials: int = Field(default=6, ge=1, le=10_000)
    budget: float | None = Field(default=None, gt=0)
    grid: dict[str, Any] = Field(default_factory=dict)
    sweep: dict[str, Any] = Field(default_factory=dict)
    blend: bool = True
    newcomers: int | list[str] | None = Field(
        default=None, description="Clients to hold out and then onboard: how many, or their names."
    )
    newcomer_rows: int | None = Field(
        default=None, ge=2, description="The rows that a held-out client learns from. Default: 20."
    )

    @field_validator("newcomers", mode="before")
    @classmethod
    def _a_count_or_names(cls, given: object) -> object:
        if given is None or (type(given) is int and given > 0):
            return given
        if isinstance(given, list) and given and all(type(own) in (str, int) for own in given):
            return [str(own) for own in given]
        raise ValueError('give a number of clients, or their names in a list, such as ["CA"].')

    @model_validator(mode="after")
    def _rows_are_newcomers(self) -> Self:
        if self.newcomer_rows and not self.newcomers:
            raise ValueError("newcomer_rows is for held-out clients. Set compare.newcomers too")
        return self


class GateSettings(Section):
    worst: float | None = None
    spread: float | None = Field(default=None, ge=0)
    loss: float | None = None


class ReportSettings(Section):
    html: bool = True
    tensorboard: bool = False
    contributions: bool | None = None
    groups: dict[str, Annotated[list[str], Field(min_length=1)]] = Field(default_factory=dict)
