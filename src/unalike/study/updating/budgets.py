"""One privacy budget for a run and all its updates. Each update pays into their ledger."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from unalike.aggregation.privacy import PrivacyBudget, Release, epsilon_of, join_releases
from unalike.config.experiment import Privacy
from unalike.core.errors import InputError
from unalike.data.table.names import canonical
from unalike.engine.client.record_privacy import budget_file
from unalike.engine.storage.directory import SITE
from unalike.study.updating.earlier import EarlierRun

COHORT = ""
"""Whose budget it is under privacy for clients. Under privacy for records, each client has one."""

# With less of the budget left, the noise would drown whatever an update could learn.
_LEAST_LEFT = 0.05


def check_budget(earlier: EarlierRun, privacy: Privacy | None) -> None:
    """Refuse an update for which nothing is left, here or after other updates of that run."""
    if privacy is None:
        return
    known = {_file(earlier, name): own for name, own in _read_releases(earlier, privacy).items()}
    # Of its sites' own budgets, a coordinator knows only the most that any has spent.
    told = (earlier.results.privacy if earlier.results else None) or {}
    spent = 0.0 if known else told.get("epsilon", 0.0)
    for path in {*known, *earlier.ledger.glob("spend-*.json")}:
        paid = PrivacyBudget(path, privacy.epsilon, privacy.delta).releases
        spent = max(spent, epsilon_of(join_releases(paid, known.get(path, [])), privacy.delta))
    if spent > (1 - _LEAST_LEFT) * privacy.epsilon:
        raise InputError(
            f"The run in {earlier.directory.path}, with those before it and their updates, has "
            f"spent epsilon {spent:.3g}, and {privacy.epsilon:g} is allowed for all together. To "
            "train more, raise uplink.privacy.epsilon, and that in any site's policy."
        )


def carry_budgets(earlier: EarlierRun, privacy: Privacy, files: Mapping[str, Path]) -> None:
    """Start these records of spend, by whose they are, from all that was spent so far."""
    known = {canonical(name): own for name, own in _read_releases(earlier, privacy).items()}
    terms = privacy.epsilon, privacy.delta
    # Also for a client that is gone, since it may come back.
    for name in known.keys() | set(map(canonical, files)):
        PrivacyBudget.open(_file(earlier, name), *terms).include(known.get(name, []))
    for name, path in files.items():
        PrivacyBudget.open(path, *terms).carry_on(_file(earlier, name))


def _file(earlier: EarlierRun, name: str) -> Path:
    mark = hashlib.sha256(canonical(name).encode()).hexdigest()[:16]
    return earlier.ledger / f"spend-{mark}.json"


def _read_releases(earlier: EarlierRun, privacy: Privacy) -> dict[str, list[Release]]:
    """As the earlier run has them. A site's record is fuller than its results, after a crash."""
    manifest = earlier.directory.read_manifest()
    entry = (earlier.results.privacy if earlier.results else None) or {}
    entries = {COHORT: entry} if privacy.level == "client" else entry.get("clients", {})
    found = {
        name: [Release(**release) for release in own.get("releases", [])]
        for name, own in entries.items()
    }
    if entry.get("amplified") and "update" not in manifest:
        # Its credit for sampling was bought with a share of delta, which grows with epsilon.
        found = {name: [own._replace(rate=1.0) for own in found[name]] for name in found}
    if manifest["kind"] == SITE and privacy.level == "record":
        name, run = manifest["site"]["name"], manifest["site"]["offer"]["run"]
        path = budget_file(earlier.directory.budgets / run, 0)
        paid = PrivacyBudget(path, privacy.epsilon, privacy.delta).releases
        found[name] = join_releases(paid, found.get(name, []))
    return found
