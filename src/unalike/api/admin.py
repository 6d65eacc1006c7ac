"""The operator's commands for a coordinator, and a site's `leave`."""

import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from unalike.core.errors import InputError, quoted, suggestion
from unalike.deploy.https import operator
from unalike.deploy.https.invites import Invite, hash_secret, read_roster
from unalike.deploy.https.withdrawals import LEFT, REVOKED, find_latest, record_withdrawal


def status(directory: str | os.PathLike[str], /) -> dict[str, Any]:
    """Where the run is, whom it waits for, and each site's state."""
    return operator.call(Path(directory).expanduser(), "status")


def invite(directory: str | os.PathLike[str], /, client: str) -> Path:
    """Invite one more site, or a revoked one again. Returns the invite's file."""
    folder = Path(directory).expanduser()
    operator.call(folder, "invite", client)
    return folder / "invites" / f"{client}.json"


def revoke(directory: str | os.PathLike[str], /, client: str) -> None:
    """End a site's secret, also between runs. A run goes on without it.

    The next update starts from nothing that the site's rows have touched.
    """
    folder = Path(directory).expanduser()
    if _is_served(folder) or not (roster := read_roster(folder)):
        operator.call(folder, "revoke", client)
        return
    if client not in roster:
        raise InputError(f"{quoted(client)} was never invited. {suggestion(client, roster)}")
    record_withdrawal(folder, client, REVOKED, roster[client].sha256)
    if (latest := find_latest(folder)) != folder and client in read_roster(latest):
        revoke(latest, client)


def leave(directory: str | os.PathLike[str], /) -> bool:
    """Withdraw the site whose run is in `directory`. Returns whether the coordinator was told.

    The site sends nothing from now on. Where no coordinator is up, call this again once one is, or
    have its operator `revoke` the site. The next update then retrains without it.
    """
    from unalike.deploy.https.connection import Outage
    from unalike.deploy.https.task_client import TaskClient

    folder = Path(directory).expanduser()
    if not (folder / "invite.json").is_file():
        raise InputError(
            f"{folder} holds no invite.json. Give the --out directory of `unalike join`; or ask "
            "the coordinator's operator to run `unalike revoke`."
        )
    own = Invite.read(folder / "invite.json")
    record_withdrawal(folder, own.name, LEFT, hash_secret(own.secret))
    # The site may be running, and its log has one writer.
    with TemporaryDirectory() as scratch, suppress(Outage, InputError):
        with TaskClient(own, Path(scratch), lambda _: None) as link:
            link.leave()
        return True
    return False


def _is_served(folder: Path) -> bool:
    if not (lock := folder / "wire" / "lock").exists():
        return False
    try:
        with FileLock(lock, timeout=0):
            return False
    except Timeout:
        return True


def drop(directory: str | os.PathLike[str], /, client: str) -> None:
    """Stop waiting for a site. It takes part again once it is back."""
    operator.call(Path(directory).expanduser(), "drop", client)
