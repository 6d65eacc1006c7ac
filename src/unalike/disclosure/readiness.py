"""What a site's check may tell the coordinator, and what several sites' checks show together.

A report is made of column names and of the fixed words below, so it can hold no cell.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, field_validator

from unalike.core.errors import quoted

Kind = Literal["number", "yes-no", "1 or 2", "date", "category", "empty", "any"]
"""How a column reads. `any` is one that is confirmed, or that gives no answer."""

PROBLEMS = {
    "file": "Its file cannot be used as it is. The message at the site says why.",
    "lacks": "It has no column {column}.",
    "cells": "Its {column} has cells that cannot be read as that column's.",
    "units": "Its {column} seems to be in other units.",
    "values": "Its {column} seems to have other words or codes.",
    "constant": "Its {column} is the same in every training row.",
    "empty": "Its {column} is empty.",
}
MOST_COLUMNS = 2000
_NUMERIC = {"number", "yes-no", "1 or 2"}


class Finding(BaseModel):
    """One that `fails` would stop the run."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: str
    column: str | None = None
    fails: bool

    @field_validator("kind")
    @classmethod
    def _declared(cls, kind: str) -> str:
        if kind not in PROBLEMS:
            raise ValueError("it is no kind of problem")
        return kind

    @property
    def words(self) -> str:
        return PROBLEMS[self.kind].format(column=quoted(self.column))


class CheckReport(BaseModel):
    """`columns` has the inputs and the target, each by its `heading`."""

    model_config = ConfigDict(frozen=True)

    columns: dict[str, Kind] = Field(default_factory=dict, max_length=MOST_COLUMNS)
    findings: list[Finding] = Field(default_factory=list, max_length=MOST_COLUMNS)


class UsualColumn(NamedTuple):
    """A column that most other sites have. `sites` of them read it as this `kind`."""

    kind: Kind
    sites: int


def find_usual(reports: Mapping[str, CheckReport], site: str) -> dict[str, UsualColumn]:
    """The columns of over half of the other sites, and the kind that over half of those have."""
    others = [own.columns for name, own in reports.items() if name != site and own.columns]
    kinds: dict[str, Counter[Kind]] = {}
    for columns in others:
        for name, kind in columns.items():
            kinds.setdefault(name, Counter())[kind] += 1
    usual = {}
    for name, counts in kinds.items():
        if 2 * counts.total() > len(others):
            kind, sites = counts.most_common(1)[0]
            # Where one site has more values, two at another are no coding of yes and no.
            if kind in _NUMERIC and counts["number"]:
                kind, sites = "number", sum(counts[own] for own in counts if own in _NUMERIC)
            usual[name] = UsualColumn(kind if 2 * sites > counts.total() else "any", sites)
    return usual


def compare_columns(
    columns: Mapping[str, Kind], usual: Mapping[str, UsualColumn]
) -> Iterator[Finding]:
    """Against one other site, either may be the odd one. So it takes two to fail a site."""
    for name, (kind, sites) in usual.items() if columns else ():
        if name not in columns:
            yield Finding(kind="lacks", column=name, fails=False)
        elif _conflict({kind, columns[name]}):
            yield Finding(kind="values", column=name, fails=sites > 1)


def _conflict(kinds: set[str]) -> bool:
    if len(kinds) == 1 or kinds & {"any", "empty"}:
        return False
    return "number" not in kinds or not kinds <= _NUMERIC
