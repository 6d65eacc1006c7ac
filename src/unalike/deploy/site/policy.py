"""What no coordinator can change: a site's policy, and its own keys of `[data]`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from unalike.config.experiment import Experiment
from unalike.config.reading import merged, read_file
from unalike.core.errors import InputError, listed, printable, quoted
from unalike.core.forms.registry import OWN_FILES
from unalike.core.settings import Settings, validated
from unalike.data.config.settings import DataSettings
from unalike.deploy.protocol.offer import PUBLIC, Offer
from unalike.disclosure.minimums import site_min_count

_REMEDY = "Ask the coordinator to change the run, or change the policy."
_OWN = (
    *("charset", "columns", "confirm", "dates", "decimal", "ignore", "labels", "min_count"),
    *("missing", "sheet", *(f"{form}.{key}" for form, key in OWN_FILES.items())),
)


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
            return validated(cls, given or {}, "policy.")._checked()
        values = read_file(Path(given).expanduser())
        if not values:
            raise InputError(
                f"{given} sets nothing, and so would allow everything. Put the site's rules in "
                "it, or leave out --policy."
            )
        try:
            return validated(cls, values)._checked()
        except InputError as error:
            raise InputError(f"{given}: {error}") from None

    def _checked(self) -> "Policy":
        if "least" in self.model_fields_set and not self.secure:
            raise InputError("least counts the sites of a secure sum. Add secure = true.")
        return self

    def apply(self, experiment: Experiment, masked: bool) -> Experiment:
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


def check_own_keys(given: Mapping[str, Any], offer: Offer) -> dict[str, Any]:
    """`given`, checked. What it ignores or confirms is added to the run's lists."""
    offered = offer.experiment.get("data", {})
    for key in sorted(set(_dotted(given)).difference(_OWN)):
        validated(DataSettings, dict.fromkeys(given.keys() - DataSettings.model_fields), "data.")
        raise InputError(
            f"data.{printable(key)} is the same for all sites, and the coordinator sets it. A site "
            f"may set {listed(_OWN, 20)}."
        )
    for form in sorted(given.keys() & OWN_FILES.keys() - offered.keys()):
        raise InputError(f"The run has no data.{form}. Leave out data.{form}.{OWN_FILES[form]}.")
    lists = {key: given.get(key, []) for key in ("ignore", "confirm")}
    own = validated(DataSettings, lists, "data.")
    added = {key: [*offered.get(key, []), *getattr(own, key)] for key in lists}
    return {**given, **{key: names for key, names in added.items() if names or key == "ignore"}}


def apply_own_keys(offered: Experiment, own: Mapping[str, Any]) -> DataSettings:
    """Raises InputError where the run names a file of the coordinator's, and the site has none."""
    values = merged(offered.plain()["data"], own)
    values["min_count"] = site_min_count(offered.data.min_count, own.get("min_count"))
    for form, key in OWN_FILES.items():
        if values.get(form, {}).get(key) == PUBLIC:
            raise InputError(
                f"The run needs this site's own data.{form}.{key}. Give it with "
                f"--set data.{form}.{key}=./PATH."
            )
    return validated(DataSettings, values, "data.")


def _dotted(given: Mapping[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        if name in OWN_FILES and isinstance(value, Mapping):
            yield from (f"{name}.{key}" for key in value)
        else:
            yield name
