"""The record of sites that have left or were revoked, at a site and at the coordinator.

Each is noted in the run's directory and in its ledger, with the hash of the secret that has ended.
"""

import os
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from unalike.core.files import read_json, read_record, write_record
from unalike.core.ledger import locate_ledger

LEFT, REVOKED = "left", "revoked"
_FILE, _LATEST = "withdrawals.json", "latest.json"


class Withdrawal(NamedTuple):
    site: str
    how: str
    sha256: str
    time: str


def record_withdrawal(folder: Path, site: str, how: str, sha256: str) -> None:
    """Once for each secret."""
    entry = Withdrawal(site, how, sha256, datetime.now(UTC).isoformat(timespec="seconds"))
    (folder / "wire").mkdir(exist_ok=True)
    for path in filter(lambda own: own.parent.exists(), list_records(folder)):
        with FileLock(path.with_name(f".{_FILE}.lock")):
            known = read_withdrawals([path])
            if all(own.sha256 != sha256 for own in known):
                write_record(path, {"withdrawals": [own._asdict() for own in (*known, entry)]})


def list_records(folder: Path) -> list[Path]:
    """The directory's own, and then its ledger's. Neither need exist."""
    own = [folder / "wire" / _FILE]
    # A light site has no ledger.
    real = (folder / "run.json").exists() and "kind" in read_json(folder / "run.json")
    return [*own, locate_ledger(folder) / _FILE] if real else own


def read_withdrawals(records: list[Path]) -> list[Withdrawal]:
    found = (read_record(path, "withdrawals")[0] for path in records if path.exists())
    return [Withdrawal(**entry) for entries in found for entry in entries]


def note_latest(ledger: Path, coordinator: Path) -> None:
    """So that a `revoke` on an earlier run reaches the update that is being served.

    The path is relative, so that it follows a move, and a copy never reaches the original.
    """
    ledger.mkdir(parents=True, exist_ok=True)
    place = str(coordinator.resolve())
    with suppress(ValueError):  # It is on another drive.
        place = os.path.relpath(place, ledger.resolve())
    write_record(ledger / _LATEST, {"directory": place})


def find_latest(folder: Path) -> Path:
    files = (own.with_name(_LATEST) for own in list_records(folder)[1:])
    found = (own.parent / read_record(own, "directory")[0] for own in files if own.exists())
    return next(found, folder).resolve()


def has_ended(records: list[Path], sha256: str) -> bool:
    return any(own.sha256 == sha256 for own in read_withdrawals(records))
