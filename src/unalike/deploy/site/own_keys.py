"""The keys of `[data]` that a site sets for itself: its file's form, and its other files."""

from collections.abc import Iterator, Mapping
from typing import Any

from unalike.config.experiment import Experiment
from unalike.config.reading import merged
from unalike.config.validation import validated
from unalike.core.errors import InputError, listed, printable
from unalike.core.forms.registry import OWN_FILES
from unalike.data.config.settings import DataSettings
from unalike.deploy.protocol.offer import PUBLIC, Offer
from unalike.disclosure.minimums import site_min_count

_OWN = (
    *("charset", "columns", "confirm", "dates", "decimal", "ignore", "labels", "min_count"),
    *("missing", "sheet", *(f"{form}.{key}" for form, key in OWN_FILES.items())),
)


def own_keys(given: Mapping[str, Any], offer: Offer) -> dict[str, Any]:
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


def laid_on(offered: Experiment, own: Mapping[str, Any]) -> DataSettings:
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
