"""A site's own rules, which no coordinator can change."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from unalike.config.experiment import Experiment
from unalike.config.reading import read_file
from unalike.config.validation import validated
from unalike.core.errors import InputError, listed, quoted
from unalike.core.settings import Settings

_REMEDY = "Ask the coordinator to change the run, or change the policy."


class BudgetLimit(Settings):
    level: Literal["client", "record"]
    epsilon: float = Field(gt=0)
    delta: float = Field(default=1e-5, gt=0, lt=0.1)


class Policy(Settings):
    """What is not set is allowed, except that scores leave only with `share_scores`."""

    methods: list[str] | None = None
    uploads: list[str] | None = None
    secure: bool = False
    least: int = Field(default=3, ge=3)
    privacy: BudgetLimit | None = None
    share_scores: bool | None = None

    @classmethod
    def of(cls, given: str | os.PathLike[str] | Mapping[str, Any] | None) -> "Policy":
        """From a TOML file, or its keys."""
        if given is None or isinstance(given, Mapping):
            return validated(cls, given or {}, "policy.")._meant()
        values = read_file(Path(given).expanduser())
        if not values:
            raise InputError(
                f"{given} sets nothing, and so would allow everything. Put the site's rules in "
                "it, or leave out --policy."
            )
        try:
            return validated(cls, values)._meant()
        except InputError as error:
            raise InputError(f"{given}: {error}") from None

    def _meant(self) -> "Policy":
        if "least" in self.model_fields_set and not self.secure:
            raise InputError("least counts the sites of a secure sum. Add secure = true.")
        return self

    def applied(self, experiment: Experiment, masked: bool) -> Experiment:
        """The experiment with what this site can tighten by itself. It refuses the rest.

        `masked` is whether every sum of the run is.
        """
        uplink, own = experiment.uplink, self.privacy
        if self.secure and not (masked and uplink.fewest >= self.least):
            raise InputError(
                f"This site's policy requires a secure sum of at least {self.least} sites, which "
                f"the run does not have. {_REMEDY}"
            )
        if own is None:
            return experiment
        given = uplink.privacy
        if given and given.level == own.level == "record":
            lower = {
                key: min(getattr(given, key), getattr(own, key)) for key in ("epsilon", "delta")
            }
            return experiment.but(uplink={"privacy": given.model_copy(update=lower)})
        if (
            given
            and given.level == own.level
            and given.epsilon <= own.epsilon
            and given.delta <= own.delta
        ):
            return experiment
        raise InputError(
            f"This site's policy requires privacy at the level {quoted(own.level)}, with epsilon "
            f"{own.epsilon:g} and delta {own.delta:g} at most, which the run does not have. "
            + _REMEDY
        )

    def check_method(self, name: str) -> None:
        if self.methods is not None and name not in self.methods:
            raise InputError(
                f"The run may use the method {quoted(name)}, and this site's policy allows only "
                f"{listed(self.methods)}. {_REMEDY}"
            )

    def check_uploads(self, names: list[str]) -> None:
        if self.uploads is not None and (barred := [n for n in names if n not in self.uploads]):
            raise InputError(
                f"The run would have this site send {listed(barred)}, and its policy's uploads are "
                f"only {listed(self.uploads)}. {_REMEDY}"
            )
