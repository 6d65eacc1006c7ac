"""What `--from` names: the earlier run of an update."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from unalike.core.errors import InputError
from unalike.core.ledger import locate_ledger
from unalike.engine.storage.directory import COMPARISON, COORDINATOR, RUN, SITE, RunDirectory
from unalike.inference.stored import RunModels
from unalike.study.updating.earlier import EarlierRun, locate_earlier

_COMMANDS = {RUN: "run", COMPARISON: "run", COORDINATOR: "serve", SITE: "join"}


def open_earlier(
    given: str | os.PathLike[str], command: str, out: RunDirectory | None
) -> EarlierRun:
    """For an update by `command` into `out`. "run" stands for `compare` too."""
    directory = RunDirectory.locate(given)
    directory.experiment()
    directory.check_federated("update")
    if (its := _COMMANDS[directory.read_manifest()["kind"]]) != command:
        raise InputError(f"The run in {directory.path} is updated by `unalike {its} --from`.")
    # A site that was out of reach at the end has no model, and still knows what it trained on.
    if command != "join":
        directory.check_finished()
    if out and out.path.resolve().is_relative_to(directory.path.resolve()):
        raise InputError(
            f"An update never changes the earlier run, which is in {directory.path}. Choose an "
            "--out outside it."
        )
    return _load(directory, locate_ledger(directory.path), {})


def with_code(earlier: EarlierRun, objects: Mapping[str, Any]) -> EarlierRun:
    """Whose models may be built by these objects from Python."""
    return replace(earlier, load=_load(earlier.directory, earlier.ledger, objects).load)


def reopen_earlier(update: RunDirectory, objects: Mapping[str, Any]) -> EarlierRun | None:
    """That of an unfinished update. None for any other run."""
    found = locate_earlier(update)
    return _load(*found, objects) if found else None


def link_earlier(earlier: EarlierRun | None, update: RunDirectory, shared: bool) -> dict[str, Any]:
    """For the update's manifest. The ledger is made only if anything is to be `shared`."""
    if earlier is None:
        return {}
    try:
        if shared:
            earlier.ledger.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"{earlier.ledger} cannot be made: {error.strerror}. It is where a run and its updates "
            "note the privacy spent and who has left. Allow writing there."
        ) from None
    return {"update": earlier.describe(update)}


def _load(directory: RunDirectory, ledger: Path, objects: Mapping[str, Any]) -> EarlierRun:
    models = RunModels(directory)
    models.given.objects.update(objects)
    return EarlierRun(directory, ledger, models.load)
