"""`join` into a directory that holds a run. Nothing goes until the new one is known to work."""

from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from unalike.core.errors import InputError, quoted
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.task_client import TaskClient
from unalike.deploy.site import joining, rows
from unalike.deploy.site.consent import Consent
from unalike.engine.storage.directory import SITE, RunDirectory


def goes_on(directory: RunDirectory, consent: Consent, overwrite: bool = False) -> bool:
    """Whether the directory is this site's in this run. Raises InputError if it cannot go on.

    The coordinator counts on its key and states, so `overwrite` never clears such a directory. It
    only allows other options, until the encoding is agreed.
    """
    if not directory.manifest.exists() or (manifest := directory.read_manifest())["kind"] != SITE:
        return False
    site = manifest["site"]
    if (site["offer"]["run"], site["name"]) != (consent.offer.run, consent.name):
        return False
    adopted = rows.has_adopted(directory)
    same = joining.stored_consent(directory, consent.code.objects) == consent
    if not same and (adopted or not overwrite):
        other = "" if adopted or consent.flower else " To change them, pass --overwrite."
        raise InputError(
            f"This site joined from {directory.path} with other options. Give the same ones, or "
            f"go on with `unalike resume`.{other}"
        )
    return True


def check_invite(directory: RunDirectory, invite: Invite, say: Callable[[str], None]) -> None:
    """Wait for the coordinator, and raise InputError unless it takes this site as a new one.

    No task is answered, so the site's own log is given the same one next.
    """
    kept = f"{directory.path} is as it was."
    with TemporaryDirectory() as folder, TaskClient(invite, Path(folder), say) as link:
        try:
            task = link.next()
        except InputError as error:
            raise InputError(f"{error} {kept}") from None
    if task is None:
        raise InputError(f"That invite's run has finished. Ask for another invite. {kept}")
    if task.head.get("kind") != "hello":
        raise InputError(
            f"{quoted(invite.name)} has joined that run from another directory. Go on there with "
            f"`unalike resume`, or ask for an invite under a new name. {kept}"
        )
