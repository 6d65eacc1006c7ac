"""The ledger: what a run and all its updates share, kept outside them since they never change.

It is a folder beside the first run, with the privacy spent and the sites that have withdrawn. Two
updates that start from one run so know of each other.
"""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from unalike.core.files import read_json

LEDGERS = "unalike-ledger"


def locate_ledger(folder: Path) -> Path:
    """That of the run in `folder`. It need not exist yet."""
    manifest = read_json(folder / "run.json")
    if "update" in manifest:
        return follow_path(folder, manifest, "ledger")
    if real := manifest.get("coordinator") or manifest.get("site"):
        identity = f"{real['offer']['run']} {real.get('name', '')}".encode()
    else:
        identity = (folder / "results.json").read_bytes()
    return folder.resolve().parent / LEDGERS / hashlib.sha256(identity).hexdigest()[:16]


def follow_path(folder: Path, manifest: Mapping[str, Any], key: str) -> Path:
    """A path in an update's manifest: where it was, unless it has moved along with the update."""
    path = Path(manifest["update"][key])
    try:
        beside = os.path.relpath(path, manifest["update"]["here"])
    except ValueError:  # It was on another drive.
        return path
    moved = Path(os.path.normpath(folder.resolve() / beside))
    return moved if moved.exists() or not path.exists() else path
