"""A site's update: its old invite fetches the new offer, and its own options carry over."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from unalike.config.reading import inherited, merged
from unalike.core.errors import InputError, listed, printable
from unalike.data.config.mapping import MAPPING_KEYS
from unalike.data.prepare import SiteDataset
from unalike.data.splitting.history import RowHistory
from unalike.data.table.names import heading
from unalike.deploy.https.invites import Invite, hash_secret
from unalike.deploy.https.task_client import TaskClient
from unalike.deploy.https.withdrawals import has_ended, list_records
from unalike.deploy.site.consent import Consent, Policy
from unalike.deploy.site.dataset import prepare_adopted
from unalike.deploy.site.joining import read_consent
from unalike.study.updating.budgets import check_budget
from unalike.study.updating.earlier import EarlierRun

_CHECK_PATIENCE = 10.0


def renew_invite(
    earlier: EarlierRun, given: Invite | None, waits: bool, say: Callable[[str], None]
) -> Invite:
    """The site's invite, with the offer of the coordinator's update."""
    path, before = earlier.directory.path, read_consent(earlier.directory, {})
    invite = given or Invite.read(path / "invite.json")
    if invite.name != before.name:
        raise InputError(
            f"{path} is of the site {listed([before.name])}, and the invite is for "
            f"{listed([invite.name])}. Leave out the invite, or give this site's own directory."
        )
    if has_ended(list_records(path), hash_secret(invite.secret)):
        raise InputError(
            f"The site in {path} has left. To come back, ask the operator for a new invite, and "
            "give it beside --from."
        )
    with TemporaryDirectory() as folder, TaskClient(invite, Path(folder), say) as link:
        offer = link.fetch_offer(before.offer.run, math.inf if waits else _CHECK_PATIENCE)
    if offer is None:
        raise InputError(
            f"{invite.url} offers no update yet. Try again once its operator has started one, with "
            "`unalike serve --from`."
        )
    return replace(invite, offer=offer)


def inherit_options(earlier: EarlierRun, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `draft_consent`. Each that was not given is as in the earlier run."""
    before = read_consent(earlier.directory, {})
    offered, data = before.offer.experiment.get("data", {}), dict(before.data)
    data.pop("source", None)
    for key in data.keys() & {"ignore", "confirm"}:
        data[key] = [name for name in data[key] if name not in offered.get(key, [])]
    barred = Policy.of(given["policy"]).share_scores is False
    options = {
        "source": earlier.experiment.data.source,
        "policy": before.policy.model_dump(exclude_defaults=True),
        "share_scores": before.shares_scores and not barred,
        "model": before.model,
        "code": before.code.files,
    }
    options |= {key: own for key, own in given.items() if own is not None and key != "code"}
    options["code"] = given["code"] or options["code"]
    return options | {
        "data": inherited(*(_lift(own, before.name) for own in (data, given["data"] or {})))
    }


def recall_rows(earlier: EarlierRun, consent: Consent) -> RowHistory | None:
    """The history to follow, if the earlier models have this site's rows. Raises InputError for an
    update that this site cannot take part in."""
    earlier.check(consent.experiment, compares=False)
    check_budget(earlier, consent.experiment.uplink.privacy)
    if (run := consent.offer.after.get(consent.name)) is None:
        return None
    if run != read_consent(earlier.directory, {}).offer.run:
        raise InputError(
            f"The coordinator updates another run than the one in {earlier.directory.path}. Give "
            f"--from the directory whose run.json names the run {printable(run[:32])}."
        )
    return earlier.read_history(lambda: prepare_adopted(earlier.directory))


def list_changes(earlier: EarlierRun, consent: Consent, dataset: SiteDataset) -> list[str]:
    """In words, all that the site has not agreed to before. With none, its consent stands."""
    before, file = read_consent(earlier.directory, {}), earlier.directory.history
    was, now = (dict(_flatten(_list_terms(own))) for own in (before, consent))
    changes = [
        f"{key} is {_show(now.get(key))}, and was {_show(was.get(key))}."
        for key in sorted(was.keys() | now.keys())
        if was.get(key) != now.get(key)
    ]
    if not (file.exists() and dataset.history):
        return [*changes, "The earlier run has no record of its columns to compare with."]
    known = set(map(heading, RowHistory.read(file).columns))
    if added := [name for name in dataset.history.columns if heading(name) not in known]:
        changes.append(f"The file has new columns: {listed(added, 100)}.")
    return changes


def _lift(data: Mapping[str, Any], name: str) -> dict[str, Any]:
    """With the mapping of `sites.NAME` at the top, so that a later line replaces an earlier one."""
    tables = data.get("sites")
    if not isinstance(tables, Mapping) or not isinstance(own := tables.get(name), Mapping):
        return dict(data)
    mapping = {key: value for key, value in own.items() if key in MAPPING_KEYS}
    rest = {key: value for key, value in own.items() if key not in MAPPING_KEYS}
    return merged(mapping, {**data, "sites": {**tables, name: rest}})


def _list_terms(consent: Consent) -> dict[str, Any]:
    offer = consent.offer.model_dump(exclude={"run", "after", "experiment"})
    own: dict[str, Any] = {"policy": consent.policy.model_dump(), "model": consent.model}
    own |= {"share_scores": consent.shares_scores, "min_count": consent.data.get("min_count")}
    return consent.offer.experiment | {"offer": offer, "site": own}


def _flatten(table: Mapping[str, Any], place: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{place}{key}.")
        else:
            yield f"{place}{key}", value


def _show(value: Any) -> str:
    return "not set" if value is None else printable(str(value)[:300])
