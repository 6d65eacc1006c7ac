"""What a resume does about damaged checkpoints.

A training keeps one checkpoint, and a result is a function of the settings and the seed. So a
training whose checkpoint is damaged goes back to its start, and ends as it would have. Other
trainings keep theirs, and no record of privacy spent is touched.
"""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from unalike.config.experiment import Experiment
from unalike.core.errors import InputError
from unalike.core.files import read_json, replace_file
from unalike.core.tensor_files import is_sound
from unalike.engine.plan import planned_rounds
from unalike.engine.server.rounds import CHECKPOINT, Checkpoint
from unalike.engine.storage.directory import RunDirectory
from unalike.engine.storage.journal import compute_crc
from unalike.engine.storage.state_store import PendingStates, StateStore

_LOG = logging.getLogger("unalike")


def recover(directory: RunDirectory, experiment: Experiment | None = None) -> None:
    """Check what an unfinished run has stored, and drop what must be made again. Hold its lock.

    A part of a run has no settings on record, and is given its `experiment`.
    """
    if directory.results.exists():
        return
    experiment = experiment or directory.experiment()
    for folder in directory.checkpoints():
        if (folder / CHECKPOINT).exists() and (file := _find_damage(folder)):
            restart(directory, folder, experiment, f"{file} is missing or damaged")
    _drop_damaged_lines(directory.trials)
    for file in (directory.work / "tuned/trials.json", directory.work / "closing/terms.json"):
        try:
            read_json(file)
        except InputError:
            file.unlink(missing_ok=True)
    # Each is written again from its checkpoint, but only if its name is free.
    for pattern in ("models/common-*", "models/part-[0-9]*/common-*", "welcome/welcome-*"):
        for file in directory.path.glob(f"{pattern}.safetensors"):
            file.unlink()
    for manifest in directory.repeats.glob("[0-9]*/run.json"):
        recover(RunDirectory(manifest.parent))


def can_restart(experiment: Experiment, done: int) -> bool:
    """Rounds stay paid for. So under privacy, what is left must cover those `done` once more."""
    return experiment.uplink.privacy is None or 2 * done <= planned_rounds(experiment)


def restart(directory: RunDirectory, folder: Path, experiment: Experiment, cause: str) -> None:
    """Take the training in `folder` back to its start, or raise InputError and change nothing."""
    states = list(folder.glob("server.[0-9]*.safetensors"))
    if not can_restart(experiment, max((int(p.name.split(".")[1]) for p in states), default=0)):
        raise InputError(
            f"{cause}, and too little of the privacy budget is left to train those rounds again. "
            "Restore the file from a backup, or start another run, which spends another budget."
        )
    if any(directory.work.glob("closing/[0-9]*.json")):
        raise InputError(
            f"{cause}, and some sites have left with their models, so it cannot be trained again. "
            "Restore the file from a backup, or start another run."
        )
    _LOG.warning("%s. That training starts again from its first round.", cause)
    # First, so that a kill leaves no checkpoint without its files.
    (folder / CHECKPOINT).unlink(missing_ok=True)
    for path in states:
        path.unlink()
    for name in ("clients", "flights"):
        with suppress(FileNotFoundError):
            shutil.rmtree(folder / name)


def _find_damage(folder: Path) -> Path | None:
    try:
        at = Checkpoint.read(folder)
    except InputError:
        return folder / CHECKPOINT
    if at.log is not None and compute_crc(folder / at.log, at.log_size) != at.log_crc:
        return (folder / at.log).resolve()
    try:
        store = StateStore.open(folder / "clients", at.store, at.own.versions, at.mirrored)
    except InputError:
        return folder / "clients"
    for file in _list_tensor_files(folder, at, store):
        # Before there were checksums, a state with no tensors was an empty file.
        if not (is_sound(file) or (at.log is None and file.exists() and not file.stat().st_size)):
            return file
    return None


def _list_tensor_files(folder: Path, at: Checkpoint, store: StateStore) -> Iterator[Path]:
    """Those that the checkpoint refers to. A kill may have torn others, which does no harm."""
    yield from (folder / f"server.{round}.safetensors" for round in {at.round, at.kept} - {0})
    for number, version in store.versions | at.own.versions:
        yield from store.files(number, version) if version else ()
    pending = PendingStates(store, folder / "flights")
    for key, flight in at.notes.get("carrier", {}).get("flights", {}).items():
        yield pending.file(int(key), flight["tick"], "reply")
        if flight["outcome"]["wrote_state"]:
            yield from pending.files(int(key), flight["tick"])


def _drop_damaged_lines(trials: Path) -> None:
    """A trial that is not on record is run again."""
    lines = trials.read_bytes().splitlines(keepends=True) if trials.exists() else []
    for count, line in enumerate(lines):
        try:
            json.loads(line)
        except ValueError:
            replace_file(trials, b"".join(lines[:count]))
            return
