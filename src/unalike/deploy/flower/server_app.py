"""The coordinator as a Flower `ServerApp`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flwr.serverapp import ServerApp

from unalike.config.reading import experiment_for, merged
from unalike.core.errors import InputError
from unalike.deploy.coordinator.service import CoordinatorService, list_sites
from unalike.deploy.flower.queue import FlowerQueue
from unalike.deploy.https.audit_log import AuditLog
from unalike.deploy.https.payloads import empty_spool
from unalike.deploy.outcome import report_outcome
from unalike.engine.executors.selection import repeatable
from unalike.engine.storage.directory import COORDINATOR, RunDirectory
from unalike.study.progress import Progress

_LAST_PATIENCE = 60.0


def server_app(
    source: str | os.PathLike[str] | None,
    /,
    out: str | os.PathLike[str],
    *,
    clients: Sequence[str],
    compare: bool | Mapping[str, Any] = False,
    progress: bool = True,
    **settings: Any,
) -> Any:
    """An app that coordinates the nodes named `clients`, as `unalike.serve` does its sites.

    Where `out` holds this run already, the app goes on with it.
    """
    names = list_sites(clients, '`clients` must name each site once, as in ["north", "south"].')
    if isinstance(compare, Mapping):
        settings, compare = merged(settings, {"compare": compare}), True

    # Nodes import the same module, and have neither the experiment file nor `out`.
    def main(grid: Any, _: Any) -> None:
        experiment, _, given = experiment_for(source, None, None, settings)
        directory, said = RunDirectory(Path(out)), Progress(progress)
        if directory.manifest.exists():
            # The sites have agreed to what the run began with, whatever the defaults are now.
            began = directory.experiment()
            if experiment.trees == "auto":
                experiment = experiment.but(trees=began.trees)
            if experiment.uplink.secure == "auto":
                experiment = experiment.but(uplink={"secure": began.uplink.secure})
        with repeatable(), directory.locked():
            service = CoordinatorService.of(experiment, compare, given.objects)
            offer = _start_or_check(directory, service, names)
            if not directory.results.exists():
                empty_spool(spool := directory.path / "spool")
                log = AuditLog.open(directory.path / "log.jsonl")
                queue = FlowerQueue(grid, spool, log, names, offer, service.waits_for_all(), said)
                service.run(directory, queue, said)
                queue.finish(_LAST_PATIENCE)
            report_outcome(directory)

    app = ServerApp()
    app.main()(main)
    return app


def _start_or_check(
    directory: RunDirectory, service: CoordinatorService, names: list[str]
) -> dict[str, Any]:
    if not directory.manifest.exists():
        directory.check_free(False)
        own = service.plan(names) | {"runtime": "flower"}
        directory.start(service.experiment, {}, COORDINATOR, coordinator=own)
    manifest = directory.read_manifest()
    own = manifest.get("coordinator", {})
    same = own.get("runtime") == "flower" and own["offer"]["compare"] == service.compare
    if not same or directory.experiment() != service.experiment:
        raise InputError(f"{directory.path} holds another run. Choose another `out`.")
    return own["offer"]
