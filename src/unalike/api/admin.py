"""The operator's commands, for a coordinator that is running."""

import os
from pathlib import Path
from typing import Any

from unalike.deploy.https import operator


def status(directory: str | os.PathLike[str], /) -> dict[str, Any]:
    """Where the run is, whom it waits for, and each site's state."""
    return operator.status(Path(directory).expanduser())


def invite(directory: str | os.PathLike[str], /, client: str) -> Path:
    """Invite one more site, or a revoked one again. Returns the invite's file."""
    return operator.invite(Path(directory).expanduser(), client)


def revoke(directory: str | os.PathLike[str], /, client: str) -> None:
    """End a site's secret. The run goes on without it."""
    operator.revoke(Path(directory).expanduser(), client)


def drop(directory: str | os.PathLike[str], /, client: str) -> None:
    """Stop waiting for a site. It takes part again once it is back."""
    operator.drop(Path(directory).expanduser(), client)
