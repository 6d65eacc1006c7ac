"""The base of every table in the experiment file."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict


def _as_text(value: object) -> object:
    """`positive = 1` and `missing = [-9]` name cells, which are text."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | Path) else value


Text = Annotated[str, BeforeValidator(_as_text)]


class Settings(BaseModel):
    """Settings that cannot change, and that refuse unknown keys and values of another type."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
