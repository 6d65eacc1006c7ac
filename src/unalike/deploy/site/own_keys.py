"""The keys of `[data]` that a site sets for its own file. No coordinator can change them."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from unalike.config.experiment import Experiment
from unalike.config.reading import merged, read_file
from unalike.core.errors import InputError, listed, printable, quoted
from unalike.core.forms.form import OWN_FILES
from unalike.core.settings import validated
from unalike.data.config.mapping import SITE_KEYS
from unalike.data.config.settings import DataSettings
from unalike.data.mapping.proposals import rename_lines
from unalike.data.table.names import heading
from unalike.deploy.protocol.offer import PUBLIC, Offer
from unalike.disclosure.minimums import site_min_count
from unalike.disclosure.persons import may_identify

_FORM = (*SITE_KEYS, "sites")
_OWN = (
    *sorted((*_FORM, "confirm", "ignore", "min_count")),
    *(f"{form}.{key}" for form, key in OWN_FILES.items()),
)


def read_own_keys(path: str | os.PathLike[str]) -> dict[str, Any]:
    values = read_file(Path(path).expanduser())
    if set(values) != {"data"} or not isinstance(values["data"], dict):
        raise InputError(f"{path} should have this site's keys under [data], and nothing else.")
    return values["data"]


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


def apply_own_keys(
    offered: Experiment, name: str, tables: Mapping[str, Any], own: Mapping[str, Any]
) -> DataSettings:
    """`tables` is the invite's `data.sites`. The site's `own` keys go over that and the run's.

    Raises InputError where the run names a file of the coordinator's, and the site has none.
    """
    values = merged(offered.plain()["data"], {k: v for k, v in own.items() if k not in _FORM})
    values["min_count"] = site_min_count(offered.data.min_count, own.get("min_count"))
    for form, key in OWN_FILES.items():
        if values.get(form, {}).get(key) == PUBLIC:
            raise InputError(
                f"The run needs this site's own data.{form}.{key}. Give it with "
                f"--set data.{form}.{key}=./PATH."
            )
    before = validated(DataSettings, values, "data.").with_own_keys(name, {"sites": tables})
    keys = {key: value for key, value in own.items() if key in _FORM}
    if "labels" in keys:
        keys = merged({"labels": before.labels}, keys)
    settings = before.with_own_keys(name, keys)
    _refuse_disguises(settings, name, DataSettings().with_own_keys(name, keys))
    return settings


def _refuse_disguises(settings: DataSettings, name: str, own: DataSettings) -> None:
    """Under another name, a column that must stay at the site would be taken for an input."""
    chosen = set(map(heading, own.site_keys(name).rename or ()))
    ignored = set(map(heading, settings.ignore))
    for old, new in (settings.keys_of(name).rename or {}).items():
        if heading(old) in ignored and heading(new) not in ignored:
            raise InputError(
                f"{quoted(old)} is in data.ignore, and data.rename calls it {quoted(new)} first. "
                f"Ignore {quoted(new)} too, or use the column."
            )
        named = heading(new) in {*ignored, heading(settings.group or "")} or may_identify(new)
        if may_identify(old) and not named and heading(old) not in chosen:
            raise InputError(
                f"The run would call {quoted(old)} {quoted(new)}, so that it no longer counts as "
                f"an identifier. If it names no people, set {rename_lines(name, {old: new})} at "
                "this site."
            )


def _dotted(given: Mapping[str, Any]) -> Iterator[str]:
    for name, value in given.items():
        if name in OWN_FILES and isinstance(value, Mapping):
            yield from (f"{name}.{key}" for key in value)
        else:
            yield name
