"""The base of every table in the experiment file."""

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """Settings that cannot change, and that refuse unknown keys and values of another type."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)
