"""`serve` and `join`, and going on with either."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from unalike.api.updates import link_earlier, open_earlier, reopen_earlier
from unalike.config.reading import experiment_for, merged
from unalike.core.errors import InputError
from unalike.data.prepare import SiteDataset
from unalike.deploy.coordinator import updating as coordinating
from unalike.deploy.coordinator.service import CoordinatorService, list_sites
from unalike.deploy.https.address import Address
from unalike.deploy.https.identity import check_certificate
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.task_server import TaskServer
from unalike.deploy.outcome import report_outcome
from unalike.deploy.site import joining, updating
from unalike.deploy.site.checking import check_site
from unalike.deploy.site.consent import Consent
from unalike.deploy.site.dataset import has_adopted, prepare_adopted, read_dataset
from unalike.deploy.site.own_keys import read_own_keys
from unalike.engine.executors.selection import repeatable
from unalike.engine.storage.directory import COORDINATOR, RunDirectory
from unalike.study.progress import Progress
from unalike.study.updating.budgets import check_budget
from unalike.study.updating.earlier import without_clients

_Path = str | os.PathLike[str]


def serve(
    source: _Path | None,
    /,
    out: _Path,
    *,
    clients: str | Sequence[str] | None = None,
    earlier: _Path | None = None,
    listen: str | None = None,
    public_url: str | None = None,
    certificate: _Path | None = None,
    key: _Path | None = None,
    trust: _Path | None = None,
    compare: bool | Mapping[str, Any] | None = None,
    target: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
    **settings: Any,
) -> dict[str, Any]:
    """Coordinate real sites until the run is over. Returns the coordinator's `results.json`.

    `source` is an experiment file, whose `data.source` is ignored, or None. Each of `clients` gets
    an invite in `out/invites`. `compare` is True, or the keys of `[compare]`, for a comparison.
    `settings` are as for `run`. It listens on 127.0.0.1:8443 unless told otherwise.

    With `earlier`, a finished coordinator's directory, this is an update of that run. Whatever is
    not given is as it was there, and only a new site gets an invite.
    """
    directory = RunDirectory.locate(out)
    before = None if earlier is None else open_earlier(earlier, "serve", directory)
    directory.check_free(overwrite)
    if before:
        clients = list(coordinating.list_members(before)) if clients is None else clients
        offered = before.directory.read_manifest()["coordinator"]["offer"]
        compare = offered["compare"] if compare is None else compare
    refusal = "--clients must name each site once, as in --clients north,south."
    names = list_sites(clients or [], refusal)
    files = [
        None if f is None else Path(f).expanduser().absolute() for f in (certificate, key, trust)
    ]
    address = Address(listen or Address.listen, public_url, *files)
    if before:
        address = coordinating.inherit_address(before, replace(address, listen=listen or ""))
    address.check()
    check_certificate(address, invited=before is not None)
    if isinstance(compare, Mapping):
        settings, compare = merged(settings, {"compare": compare}), True
    defaults = before.list_defaults() if before else None
    experiment, _, given = experiment_for(source, target, None, settings, defaults)
    with repeatable():
        service = CoordinatorService.of(experiment, bool(compare), given.objects)
        if before:
            before.check(service.experiment, compares=False)
            check_budget(before, experiment.uplink.privacy)
            settled = without_clients(service.experiment, {*before.lineage.sites} - {*names})
            service = replace(service, experiment=settled, earlier=before)
        record = service.plan(names)
        if before:
            record["offer"]["after"] = coordinating.list_last_runs(before, names)
        record["address"] = [own and str(own) for own in vars(address).values()]
        address.bind()[0].close()
        with directory.locked():
            directory.check_free(overwrite)
            link = link_earlier(before, directory, shared=True)
            directory.start(service.experiment, {}, COORDINATOR, coordinator=record, **link)
            return _coordinate(directory, service, Progress(progress))


def join(
    invite: _Path | None,
    /,
    source: Any,
    out: _Path | None = None,
    *,
    earlier: _Path | None = None,
    yes: bool | Callable[[dict[str, Any]], bool] = False,
    check: bool = False,
    policy: _Path | Mapping[str, Any] | None = None,
    share_scores: bool | None = None,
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

    With `earlier`, this site's directory of the last run, it joins the coordinator's update. It
    needs no `invite`, and whatever is not given is as it was there. Nor does it need a `yes`,
    unless the offer has changed: then `changes` says how.
    """
    invitation = None if invite is None else Invite.read(Path(invite).expanduser())
    data = read_own_keys(data) if isinstance(data, str | os.PathLike) else data
    options = {"source": source, "policy": policy, "share_scores": share_scores}
    options |= {"model": model, "code": code, "data": data}
    place = None if out is None else RunDirectory.locate(out)
    before = None if earlier is None else open_earlier(earlier, "join", place)
    if before:
        options = updating.inherit_options(before, options)
        waits = place is not None and not check
        invitation = updating.renew_invite(before, invitation, waits, Progress(progress).say)
    if invitation is None:
        raise InputError("Give the coordinator's invite; or for an update, --from.")
    consent = joining.draft_consent(invitation, **options)
    history = updating.recall_rows(before, consent) if before else None

    def recall(drawn: SiteDataset) -> tuple[SiteDataset, dict[str, Any]]:
        own = drawn.following(history)
        return own, {"changes": updating.list_changes(before, consent, own)} if before else {}

    with repeatable():
        in_memory = None if "source" in consent.data else source
        if check:
            return check_site(
                invitation, consent, in_memory, yes if callable(yes) else lambda _: yes, recall
            )
        dataset, shown = recall(read_dataset(consent.experiment, consent.name, in_memory))
        shown |= joining.preview(consent, dataset) | {"coordinator": invitation.url}
        if out is None:
            raise InputError("Say where this site keeps its run, with --out.")
        directory = RunDirectory.locate(out)
        again = joining.has_joined(directory, consent, overwrite)
        if not again:
            directory.check_free(overwrite)
        elif has_adopted(directory):
            prepare_adopted(directory, dataset)  # Raises if the data has changed.
        if not (yes(shown) if callable(yes) else yes or shown.get("changes") == []):
            raise InputError(
                "Nothing was sent. Read what would leave with --check, and agree to it with --yes."
            )
        with directory.locked():
            if not again:
                directory.check_free(overwrite)
                if directory.manifest.exists():
                    joining.check_invite(directory, invitation, Progress(progress).say)
            if not again or joining.read_consent(directory, consent.code.objects) != consent:
                link = link_earlier(before, directory, shared=True)
                joining.write_consent(directory, consent, clear=not again, **link)
            if history and not (directory.path / "invite.json").exists():
                history.write(directory.earlier_history)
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
        earlier = reopen_earlier(directory, objects)
        return _coordinate(directory, replace(service, earlier=earlier), progress)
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
    if service.earlier:
        coordinating.inherit_identity(service.earlier, directory, record["sites"])
    first = None if (directory.wire / "address.json").exists() else address
    with TaskServer(directory.path, first, record["offer"], progress.say) as server:
        server.roster.ensure(record["sites"])
        progress.say(f"Serving at {server.url}. The invites are in {directory.path / 'invites'}.")
        service.run(directory, server, progress)
        server.finish(patience=0.5)
    return report_outcome(directory)


def _take_part(
    directory: RunDirectory, consent: Consent, source: Any, progress: Progress
) -> dict[str, Any]:
    if directory.work.exists() or not directory.results.exists():
        earlier = reopen_earlier(directory, consent.code.objects)
        site = joining.open_site(directory, consent, source, progress, earlier)
        if site.take_part(Invite.read(directory.path / "invite.json")):
            directory.tidy()
    return report_outcome(directory)
