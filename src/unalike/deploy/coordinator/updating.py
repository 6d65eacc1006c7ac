"""A coordinator's update: the same address and secrets, and nothing of a withdrawn site."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from unalike.core.errors import InputError
from unalike.core.files import PRIVATE, read_json, replace_file, write_json, write_record
from unalike.core.results import Lineage
from unalike.deploy.coordinator.dispatcher import TaskDispatcher
from unalike.deploy.coordinator.enrolment import Enrolment, enrol
from unalike.deploy.https.address import Address
from unalike.deploy.https.invites import RosterEntry, read_roster
from unalike.deploy.https.withdrawals import (
    REVOKED,
    list_records,
    note_latest,
    read_withdrawals,
)
from unalike.deploy.protocol.offer import Offer
from unalike.engine.storage.directory import RunDirectory
from unalike.study.updating.earlier import EarlierRun
from unalike.study.updating.update import OMITTED, Update

_IDENTITY = ("operator.json", "wire/authority.key", "wire/authority.pem")


def inherit_address(earlier: EarlierRun, given: Address) -> Address:
    """The earlier one, but for the fields that are given. Port 0 stands for the earlier port."""
    path = earlier.directory.wire / "address.json"
    if not path.exists():
        raise InputError(
            f"{earlier.directory.path} was not served over HTTPS, so it has no invites."
        )
    before = Address.read(path)
    if given.listen.endswith(":0"):
        given = replace(given, listen=given.listen[:-1] + before.listen.rpartition(":")[2])
    address = replace(before, **{key: own for key, own in vars(given).items() if own})
    if address.url != before.url:
        raise InputError(
            f"The sites' invites name {before.url}, and this update would be at {address.url}. "
            f"Leave out --listen and --public-url, or give --public-url {before.url}."
        )
    return address


def list_members(earlier: EarlierRun) -> dict[str, RosterEntry]:
    """The earlier run's sites whose secrets still hold."""
    ended = {own.sha256 for own in read_withdrawals(list_records(earlier.directory.path))}
    return {
        name: entry._replace(state="active")
        for name, entry in read_roster(earlier.directory.path).items()
        if entry.state != REVOKED and entry.sha256 not in ended
    }


def find_gone(earlier: EarlierRun, sites: Sequence[str], update: Path | None) -> dict[str, str]:
    """How each site has withdrawn whose rows the earlier models hold. `sites` are invited now.

    A new invite does not undo a withdrawal.
    """
    own, *shared = list_records(earlier.directory.path)
    roster = read_roster(earlier.directory.path)
    current = {entry.sha256 for entry in roster.values()}
    found = [entry for entry in read_withdrawals(shared) if entry.sha256 in current]
    found += read_withdrawals([own, *(list_records(update)[:1] if update else [])])
    how = {name: OMITTED for name in earlier.lineage.sites if name not in sites}
    how |= {name: REVOKED for name, entry in roster.items() if entry.state == REVOKED}
    how |= {entry.site: entry.how for entry in found}
    return {name: how[name] for name in earlier.lineage.sites if name in how}


def list_last_runs(earlier: EarlierRun, sites: Sequence[str]) -> dict[str, str]:
    """For each site with rows in the earlier models, the last run that it was in."""
    if find_gone(earlier, sites, None):
        return {}
    offer, results = earlier.directory.read_manifest()["coordinator"]["offer"], earlier.results
    assert results is not None
    afresh = results.update is None or results.update.afresh
    return ({} if afresh else offer["after"]) | dict.fromkeys(results.clients, offer["run"])


def inherit_identity(earlier: EarlierRun, update: RunDirectory, sites: Sequence[str]) -> None:
    """The certificates' authority and the hashes of the secrets. The roster comes last."""
    note_latest(earlier.ledger, update.path)
    if (roster := update.wire / "roster.json").exists():
        return
    update.wire.mkdir(exist_ok=True)
    for name in _IDENTITY:
        if (source := earlier.directory.path / name).exists():
            mode = 0o644 if name.endswith(".pem") else PRIVATE
            replace_file(update.path / name, source.read_bytes(), mode=mode)
    members = {name: own._asdict() for name, own in list_members(earlier).items() if name in sites}
    write_record(roster, {"sites": members})


def enrol_update(
    dispatcher: TaskDispatcher, directory: RunDirectory, earlier: EarlierRun, offer: Offer
) -> tuple[Enrolment, Update]:
    """Where a site withdraws before the training starts, the others begin again from nothing."""
    settled, record = directory.wire / "update.json", directory.wire / "sites.json"
    sites = directory.read_manifest()["coordinator"]["sites"]

    def enrol_after(gone: dict[str, str]) -> Enrolment:
        dispatcher.greeting = {"run": offer.run, "afresh": bool(gone)}
        return enrol(dispatcher, record, offer.masks_statistics)

    while not settled.exists():
        record.unlink(missing_ok=True)
        enrol_after(before := find_gone(earlier, sites, directory.path))
        if bool(gone := find_gone(earlier, sites, directory.path)) == bool(before):
            write_json(settled, gone)
    gone = read_json(settled)
    return enrol_after(gone), Update(earlier, bool(gone), gone)


def trace_lineage(directory: RunDirectory, enrolment: Enrolment, update: Update | None) -> Lineage:
    """As things stand. A site that only helped to agree the encoding has left its mark too."""
    sites = list(dict.fromkeys([*enrolment.census().names, *enrolment.record.surveyed]))
    first = Lineage(update=0, sites=sites, withdrawn={}, earlier=[])
    lineage, roster = update.trace(sites) if update else first, read_roster(directory.path)
    ended = {entry.sha256 for entry in roster.values() if entry.state == REVOKED}
    found = read_withdrawals(list_records(directory.path)[:1])
    now = {own.site: own.how for own in found if own.sha256 in ended and own.site in lineage.sites}
    return lineage.but(withdrawn=lineage.withdrawn | now)
