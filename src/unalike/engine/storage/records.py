"""The records that outlive a run: its chained log, and the privacy that it spent."""

import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path

from unalike.core.errors import InputError
from unalike.core.files import sync_folder
from unalike.engine.storage.files import flush, read_json, write_json

CHAIN = ("log.jsonl", "log.head")
EARLIER = "earlier"

_SPENDS = ("checkpoints/*/spend.json", "checkpoints/*/spend/[0-9]*.json")
_SPEND_OPENING = re.compile(rb'\{"format": \d+, "releases": |\{\s*"privacy": \{')


def set_aside(run: Path, chained: bool) -> None:
    """Copy the records of a run that is to be cleared to `earlier/N`, with its manifest.

    A site's own record of spend is under `privacy/`, by run, and stays there.
    """
    files = [path for pattern in (*CHAIN * chained, *_SPENDS) for path in run.glob(pattern)]
    privacy = None
    with suppress(InputError, AttributeError):
        privacy = read_json(run / "results.json").get("privacy")
    if not (files or privacy):
        return
    folder = next(own for n in count(1) if not (own := run / EARLIER / str(n)).exists())
    folder.mkdir(parents=True)
    if privacy:
        write_json(folder / "privacy.json", {"privacy": privacy})
    for path in (run / "run.json", *files):
        # Under its own name, the manifest would make the folder look like a run.
        copy = folder / ("manifest.json" if path.name == "run.json" else path.relative_to(run))
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(path, copy)
    flush(path for path in folder.rglob("*") if path.is_file())
    for own in (*filter(Path.is_dir, folder.rglob("*")), folder, folder.parent, run):
        sync_folder(own)


def is_record(file: Path) -> bool:
    """Whether the file is one of these records, of whatever run."""
    file = file.resolve()
    if file.name in CHAIN:
        return all(file.with_name(name).exists() for name in CHAIN)
    with file.open("rb") as opened:
        return bool(_SPEND_OPENING.match(opened.read(64)))
