"""A site from its invite to its results: what it is given, what it keeps of that, and its loop."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from unalike.core.errors import InputError
from unalike.core.task import Task
from unalike.data.encoding.declared import declared
from unalike.data.rows import SPLITS
from unalike.data.site_dataset import SiteDataset
from unalike.deploy.https.bodies import Body
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.task_client import Rejected, TaskClient
from unalike.deploy.protocol.offer import Offer, SiteCode
from unalike.deploy.protocol.tasks import parsed
from unalike.deploy.site.consent import Consent
from unalike.deploy.site.policy import Policy
from unalike.deploy.site.site import Site
from unalike.engine.storage.directory import SITE, RunDirectory
from unalike.engine.storage.files import read_json
from unalike.study.progress import Progress

# A site that has its results asks this long whether its last reply came through.
_LAST_PATIENCE = 30.0


def preview(consent: Consent, rows: SiteDataset) -> dict[str, Any]:
    """How the site's file reads by itself, and what would leave. Nothing is sent."""
    settings, notices, task = consent.experiment.data, list[str](), None
    values: dict[str, list[str]] = {}
    try:
        if settings.schema:
            encoding = declared(settings)
        else:
            encoding, notices, values = rows.preview()
    except InputError as error:
        # The methods' channels are the same for any table.
        task = None if consent.model or settings.form else Task((8,), 2)
        notices.append(
            f"By itself this data would not do, though the other sites' may help. {error}"
        )
    else:
        notices, task = [*rows.prepared(encoding).notices, *notices], encoding.task
    return {
        "site": consent.name,
        "rows": dict(zip(SPLITS, rows.counts)),
        "people": dict(zip(SPLITS, rows.people)),
        "notices": list(dict.fromkeys(notices)),
        "leaves": list(consent.words(task)),
        "values": values,
    }


def start(directory: RunDirectory, consent: Consent, clear: bool = True) -> None:
    """Without `clear`, only what the site agrees to is replaced."""
    own = {
        "name": consent.name,
        "offer": consent.offer.model_dump(),
        "policy": consent.policy.model_dump(exclude_none=True),
        "code": consent.code.files,
        "model": consent.model,
        "data": dict(consent.data),
        "shares_scores": consent.shares_scores,
    }
    write = directory.start if clear else directory.write_manifest
    write(consent.experiment, {}, SITE, site=own)


def stored_consent(directory: RunDirectory, objects: Mapping[str, Any]) -> Consent:
    own = directory.read_manifest()["site"]
    offer, policy = parsed(Offer, own["offer"]), Policy.model_validate(own["policy"])
    code = SiteCode(own["code"], objects)
    return Consent(
        own["name"], offer, policy, code, own["model"], own["data"], own["shares_scores"]
    )


def take_part(directory: RunDirectory, site: Site, progress: Progress) -> dict[str, Any]:
    """Answer tasks until the last has been accepted. Returns the site's results."""
    with TaskClient(
        Invite.read(directory.path / "invite.json"), directory.path, progress.say
    ) as link:
        while task := link.next(_LAST_PATIENCE if directory.results.exists() else float("inf")):
            head, content = site.answer(task.head, task.body.read())
            try:
                accepted = link.reply(task, head, Body.of([content], link.spool))
            except Rejected as error:
                if task.head["kind"] != "work" or head.get("fault"):
                    raise InputError(
                        f"The coordinator refused this site's reply. {error}"
                    ) from None
                progress.notice(f"The coordinator refused a reply. {error}")
                with suppress(Rejected):
                    fault = {"fault": f"its reply was refused ({error})"[:500]}
                    link.reply(task, site.gate.release(task.head, fault))
            else:
                if accepted and task.head["kind"] == "close":
                    directory.tidy()
                    break
    if not directory.results.exists():
        raise InputError(
            "The run has finished without this site, which came too late or was out of reach at "
            "the end. Ask the coordinator for another run."
        )
    return read_json(directory.results)
