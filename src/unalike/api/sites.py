"""`serve` and `join`, going on with either, and the operator's commands."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from unalike.config.arguments import PythonObjects, experiment_for
from unalike.config.reading import merged
from unalike.core.errors import InputError, quoted
from unalike.data.site_dataset import SiteDataset
from unalike.data.table.names import natural
from unalike.deploy.coordinator.service import CoordinatorService
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.task_server import Address, TaskServer, check_names
from unalike.deploy.protocol.offer import Offer, SiteCode
from unalike.deploy.protocol.tasks import parsed
from unalike.deploy.site import joining, rejoining
from unalike.deploy.site import rows as site_rows
from unalike.deploy.site.consent import Consent
from unalike.deploy.site.own_keys import own_keys
from unalike.deploy.site.policy import Policy
from unalike.deploy.site.site import Site
from unalike.engine.executors.selection import repeatable
from unalike.engine.storage.directory import COORDINATOR, RunDirectory
from unalike.engine.storage.files import read_json
from unalike.reporting import write_report
from unalike.study.flow import raise_if_diverged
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
    directory = RunDirectory(Path(out))
    directory.check_free(overwrite)
    names = [own.strip() for own in clients.split(",")] if isinstance(clients, str) else [*clients]
    if not names or len(set(names)) < len(names):
        raise InputError("--clients must name each site once, as in --clients north,south.")
    check_names(names)
    files = [
        None if path is None else Path(path).expanduser().absolute()
        for path in (certificate, key, trust)
    ]
    address = Address(listen, public_url, *files)
    address.check()
    if isinstance(compare, Mapping):
        settings, compare = merged(settings, {"compare": compare}), True
    experiment, _, given = experiment_for(source, target, None, settings)
    with repeatable():
        service = CoordinatorService(experiment, compare, given.objects)
        offer = service.offer(sorted(names, key=natural))
        address.bind()[0].close()
        with directory.locked():
            directory.check_free(overwrite)
            own: dict[str, Any] = {
                "offer": offer.model_dump(),
                "sites": names,
                "notices": service.notices,
            }
            own["address"] = [listen, public_url, *(path and str(path) for path in files)]
            directory.start(service.experiment, {}, COORDINATOR, coordinator=own)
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
    data: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Take part as one site, with the data in `source`. Returns the site's `results.json`.

    With `check`, it sends nothing, and returns how the data reads and what would leave. `yes`
    agrees to that; it may be a function that is shown it. `model` is the site's private one, and
    `code` has its own copies of the files or functions that the run names. `data` has keys that say
    how this site's file is written, such as `decimal`, and where its other files are.
    """
    letter = Invite.read(Path(invite).expanduser())
    consent = _consent(letter, source, policy, share_scores, model, code, data or {})
    with repeatable():
        in_memory = None if "source" in consent.data else source
        rows = site_rows.holding(consent.experiment, letter.name, in_memory)
        shown = joining.preview(consent, rows) | {"coordinator": letter.url}
        if check:
            return shown
        if out is None:
            raise InputError("Say where this site keeps its run, with --out.")
        directory = RunDirectory(Path(out))
        again = rejoining.goes_on(directory, consent, overwrite)
        if not again:
            directory.check_free(overwrite)
        elif site_rows.has_adopted(directory):
            site_rows.prepared(directory, rows)  # Raises if the data has changed.
        if not (yes(shown) if callable(yes) else yes):
            raise InputError(
                "Nothing was sent. Read what would leave with --check, and agree to it with --yes."
            )
        with directory.locked():
            if not again:
                directory.check_free(overwrite)
                if directory.manifest.exists():
                    rejoining.check_invite(directory, letter, Progress(progress).say)
            if not again or joining.stored_consent(directory, consent.code.objects) != consent:
                joining.start(directory, consent, clear=not again)
            letter.write(directory.path / "invite.json")
            return _take_part(directory, consent, rows, Progress(progress))


def resume_part(
    directory: RunDirectory, source: Any, objects: Mapping[str, Any], progress: Progress
) -> dict[str, Any]:
    """Go on as the coordinator or the site that `directory` is of. It must be locked."""
    manifest = directory.read_manifest()
    directory.check_unchanged({})
    if manifest["kind"] == COORDINATOR:
        service = CoordinatorService(
            directory.experiment(), manifest["coordinator"]["offer"]["compare"], objects
        )
        service.notices = manifest["coordinator"]["notices"]
        return _coordinate(directory, service, progress)
    consent = joining.stored_consent(directory, objects)
    if not (directory.path / "invite.json").exists():
        raise InputError(f"{directory.path} has no invite yet. Run `unalike join` again.")
    return _take_part(directory, consent, source, progress)


def _coordinate(
    directory: RunDirectory, service: CoordinatorService, progress: Progress
) -> dict[str, Any]:
    own = directory.read_manifest()["coordinator"]
    if directory.results.exists():
        directory.tidy()
        return _reported(directory, read_json(directory.results))
    listen, public_url, *files = own["address"]
    address = Address(listen, public_url, *(Path(path) if path else None for path in files))
    known = (directory.wire / "address.json").exists()
    with TaskServer(directory.path, None if known else address, own["offer"]) as hub:
        hub.ensure(own["sites"])
        progress.say(f"Serving at {hub.url}. The invites are in {directory.path / 'invites'}.")
        found = service.carry_out(directory, hub, progress)
        hub.finish(patience=0.5)
    return _reported(directory, found)


def _take_part(
    directory: RunDirectory, consent: Consent, rows: Any, progress: Progress
) -> dict[str, Any]:
    if directory.results.exists() and not directory.work.exists():
        return _reported(directory, read_json(directory.results))
    if not isinstance(rows, SiteDataset):
        rows = site_rows.holding(directory.experiment(), consent.name, rows)
    site = Site(directory, consent, rows, progress)
    return _reported(directory, joining.take_part(directory, site, progress))


def _reported(directory: RunDirectory, found: dict[str, Any]) -> dict[str, Any]:
    if not directory.report.exists():
        settings = directory.experiment().report
        write_report(directory, settings.html, settings.tensorboard)
    raise_if_diverged(found, directory)
    return found


def _consent(
    letter: Invite,
    source: Any,
    policy: _Path | Mapping[str, Any] | None,
    share_scores: bool,
    model: Any,
    code: Sequence[Any],
    data: Mapping[str, Any],
) -> Consent:
    if not letter.offer:
        raise InputError("The invite names no run. Give one that `unalike serve` wrote.")
    offer = parsed(Offer, letter.offer)
    rules = Policy.of(policy)
    if share_scores and rules.share_scores is False:
        raise InputError("This site's policy keeps its scores. Leave out --share-scores.")
    files = [str(Path(own).expanduser().absolute()) for own in code if not callable(own)]
    for file in (file for file in files if not Path(file).is_file()):
        raise InputError(f"--code {quoted(file, 300)} is no file. Check the path.")
    given = PythonObjects({"model": model, "code": [own for own in code if callable(own)]})
    keys = own_keys(PythonObjects({"data": data}).settings["data"], offer)
    if isinstance(source, str | os.PathLike):
        keys["source"] = str(Path(source).expanduser().absolute())
    private = given.settings.get("model", {}).get("name")
    shares = share_scores or bool(rules.share_scores)
    return Consent(letter.name, offer, rules, SiteCode(files, given.objects), private, keys, shares)
