"""A light site from its invite to its results."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from unalike.core.errors import InputError
from unalike.core.files import read_record, write_record
from unalike.deploy.https.invites import Invite
from unalike.deploy.light import consent
from unalike.deploy.light.client import LightClient
from unalike.deploy.light.rows import Given
from unalike.deploy.light.trainer import Brief, Trainer
from unalike.deploy.site.handler import Site
from unalike.disclosure.declarations import consent_text

_TAKEN = ("run.json", "results.json", "log.jsonl", "encoding.json", "checkpoints", "*.safetensors")


def join(
    invite: str | os.PathLike[str],
    /,
    build: Callable[[Brief], Trainer],
    rows: Given,
    out: str | os.PathLike[str],
    *,
    methods: Collection[str] = consent.PLAIN,
    yes: bool = False,
    share_scores: bool = False,
    min_count: int | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Take part as one site, and return its `results.json`. The same call goes on after a stop.

    `rows` has inputs and targets for "train", and for any of "validation" and "test". `build` makes
    a trainer for each training, and `methods` are those that it can do. Without `yes`, nothing is
    sent, and the error says what would be. No figure that leaves rests on fewer people than
    `min_count`, which is by default the run's `data.min_count`, and at least 5.
    """
    invitation, folder = Invite.read(Path(invite).expanduser()), Path(out).expanduser()
    consent.check_offer(invitation.offer, [methods] if isinstance(methods, str) else methods)
    scope = consent.make_scope(invitation.offer, min_count, share_scores)
    client = LightClient(
        invitation.name, invitation.offer["experiment"], scope, build, rows, folder
    )
    if not yes:
        words = "".join(f"\n- {line}" for line in consent_text(scope))
        raise InputError(
            f"Nothing was sent. Agree with yes=True that this goes to {invitation.url}:{words}"
        )

    def say(text: str) -> None:
        if progress:
            print(text, file=sys.stderr)

    results = folder / "results.json"
    with _claimed(folder, invitation):
        if client.work.exists() or not results.exists():
            # A reply that is not as declared would be so in every round.
            hint = "Check the trainer's names, and which of them are buffers."
            Site(client, folder, say).take_part(invitation, hint)
        shutil.rmtree(client.work, ignore_errors=True)
    return json.loads(results.read_bytes())


@contextmanager
def _claimed(folder: Path, invitation: Invite) -> Iterator[None]:
    """The directory, for this site in this run and for no other process."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / ".lock", timeout=0))
        except Timeout:
            raise InputError(f"{folder} is in use by another site. Wait, or stop it.") from None
        except OSError as error:
            raise InputError(f"{folder}: {error.strerror}. Choose another directory.") from None
        record, own = (
            folder / "light.json",
            {"run": invitation.offer["run"], "name": invitation.name},
        )
        if not record.exists() and not any(any(folder.glob(name)) for name in _TAKEN):
            write_record(record, own)
        if not record.exists() or read_record(record, *own) != list(own.values()):
            raise InputError(f"{folder} holds another run's or site's files. Choose another `out`.")
        yield
