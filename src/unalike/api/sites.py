"""`serve` and `join`, and going on with either."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from unalike.config.reading import experiment_for, merged
from unalike.core.errors import InputError
from unalike.deploy.coordinator.service import CoordinatorService, list_sites
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.task_server import Address, TaskServer
from unalike.deploy.outcome import report_outcome
from unalike.deploy.site import joining
from unalike.deploy.site.checking import check_site
from unalike.deploy.site.consent import Consent
from unalike.deploy.site.own_keys import read_own_keys
from unalike.engine.executors.selection import repeatable
from unalike.engine.storage.directory import COORDINATOR, RunDirectory
from unalike.study.progress import Progress

_Path = str | os.PathLike[str]


def serve(
    source: _Path | None,
    /,
    out: _Path,
    *,
    clients: str | Sequence[str],
    listen: str = "127.0.0.1:8443",
    public_url: str | None = None,
    certificate: _Path | None = None,
    key: _Path | None = None,
    trust: _Path | None = None,
    compare: bool | Mapping[str, Any] = False,
    target: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Coordinate real sites until the run is over. Returns the coordinator's `results.json`.

    `source` is an experiment file, whose `data.source` is ignored, or None. Each of `clients` gets
    an invite in `out/invites`. `compare` is True, or the keys of `[compare]`, for a comparison.
    `settings` are as for `run`.
    """
    directory = RunDirectory.locate(out)
    directory.check_free(overwrite)
    names = list_sites(clients, "--clients must name each site once, as in --clients north,south.")
    files = [
        None if f is None else Path(f).expanduser().absolute() for f in (certificate, key, trust)
    ]
    address = Address(listen, public_url, *files)
    address.check()
    if isinstance(compare, Mapping):
        settings, compare = merged(settings, {"compare": compare}), True
    experiment, _, given = experiment_for(source, target, None, settings)
    with repeatable():
        service = CoordinatorService.of(experiment, compare, given.objects)
        record = service.plan(names)
        record["address"] = [listen, public_url, *(path and str(path) for path in files)]
        address.bind()[0].close()
        with directory.locked():
            directory.check_free(overwrite)
            directory.start(service.experiment, {}, COORDINATOR, coordinator=record)
            return _coordinate(directory, service, Progress(progress))


def join(
    invite: _Path,
    /,
    source: Any,
    out: _Path | None = None,
    *,
    yes: bool | Callable[[dict[str, Any]], bool] = False,
    check: bool = False,
    policy: _Path | Mapping[str, Any] | None = None,
    share_scores: bool = False,
    model: Any = None,
    code: Sequence[Any] = (),
    data: _Path | Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Take part as one site, with the data in `source`. Returns the site's `results.json`.

    With `check`, it does not join. It returns how the data reads and what would leave, or raises
    InputError for a file that would stop the run. `yes` agrees to what would leave, or with `check`
    to telling the coordinator; it may be a function that is shown it. `model` is the site's private
    one, and `code` has its own copies of the files or functions that the run names. `data` has keys
    that say how this site's file is written, such as `rename` or `decimal`, and where its other
    files are. It may also be a TOML file that has them under `[data]`.
    """
    invitation = Invite.read(Path(invite).expanduser())
    data = read_own_keys(data) if isinstance(data, str | os.PathLike) else data
    consent = joining.draft_consent(invitation, source, policy, share_scores, model, code, data)
    with repeatable():
        in_memory = None if "source" in consent.data else source
        if check:
            return check_site(
                invitation, consent, in_memory, yes if callable(yes) else lambda _: yes
            )
        dataset = joining.read_dataset(consent.experiment, invitation.name, in_memory)
        shown = joining.preview(consent, dataset) | {"coordinator": invitation.url}
        if out is None:
            raise InputError("Say where this site keeps its run, with --out.")
        directory = RunDirectory.locate(out)
        again = joining.has_joined(directory, consent, overwrite)
        if not again:
            directory.check_free(overwrite)
        elif joining.has_adopted(directory):
            joining.prepare_adopted(directory, dataset)  # Raises if the data has changed.
        if not (yes(shown) if callable(yes) else yes):
            raise InputError(
                "Nothing was sent. Read what would leave with --check, and agree to it with --yes."
            )
        with directory.locked():
            if not again:
                directory.check_free(overwrite)
                if directory.manifest.exists():
                    joining.check_invite(directory, invitation, Progress(progress).say)
            if not again or joining.read_consent(directory, consent.code.objects) != consent:
                joining.write_consent(directory, consent, clear=not again)
            invitation.write(directory.path / "invite.json")
            return _take_part(directory, consent, dataset, Progress(progress))


def resume_part(
    directory: RunDirectory, source: Any, objects: Mapping[str, Any], progress: Progress
) -> dict[str, Any]:
    """Go on as the coordinator or the site that `directory` is of. It must be locked."""
    manifest = directory.read_manifest()
    directory.check_unchanged({})
    if manifest["kind"] == COORDINATOR:
        compare = manifest["coordinator"]["offer"]["compare"]
        service = CoordinatorService.of(directory.experiment(), compare, objects)
        return _coordinate(directory, service, progress)
    if not (directory.path / "invite.json").exists():
        raise InputError(f"{directory.path} has no invite yet. Run `unalike join` again.")
    return _take_part(directory, joining.read_consent(directory, objects), source, progress)


def _coordinate(
    directory: RunDirectory, service: CoordinatorService, progress: Progress
) -> dict[str, Any]:
    if directory.results.exists():
        directory.tidy()
        return report_outcome(directory)
    record = directory.read_manifest()["coordinator"]
    listen, public_url, *files = record["address"]
    address = Address(listen, public_url, *(Path(path) if path else None for path in files))
    known = (directory.wire / "address.json").exists()
    with TaskServer(directory.path, None if known else address, record["offer"]) as server:
        server.roster.ensure(record["sites"])
        progress.say(f"Serving at {server.url}. The invites are in {directory.path / 'invites'}.")
        service.run(directory, server, progress)
        server.finish(patience=0.5)
    return report_outcome(directory)


def _take_part(
    directory: RunDirectory, consent: Consent, source: Any, progress: Progress
) -> dict[str, Any]:
    if directory.work.exists() or not directory.results.exists():
        site = joining.open_site(directory, consent, source, progress)
        if site.take_part(Invite.read(directory.path / "invite.json")):
            directory.tidy()
    return report_outcome(directory)
