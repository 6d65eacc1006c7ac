"""The operator's commands, for a coordinator that is running."""

import os
from pathlib import Path
from typing import Any

from unalike.deploy.https import operator


def status(directory: str | os.PathLike[str], /) -> dict[str, Any]:
    """Where the run is, whom it waits for, and each site's state."""
    return operator.call(Path(directory).expanduser(), "status")


def invite(directory: str | os.PathLike[str], /, client: str) -> Path:
    """Invite one more site, or a revoked one again. Returns the invite's file."""
    folder = Path(directory).expanduser()
    operator.call(folder, "invite", client)
    return folder / "invites" / f"{client}.json"


def revoke(directory: str | os.PathLike[str], /, client: str) -> None:
    """End a site's secret. The run goes on without it."""
    operator.call(Path(directory).expanduser(), "revoke", client)


def drop(directory: str | os.PathLike[str], /, client: str) -> None:
    """Stop waiting for a site. It takes part again once it is back."""
    operator.call(Path(directory).expanduser(), "drop", client)
