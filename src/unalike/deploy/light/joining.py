"""A light site from its invite to its results."""

import json
import math
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from unalike.core.errors import InputError
from unalike.core.files import read_record, write_record
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.task_client import Rejected, TaskClient
from unalike.deploy.light import terms
from unalike.deploy.light.rows import Given, count_rows
from unalike.deploy.light.site import LightSite
from unalike.deploy.light.trainer import Brief, Trainer
from unalike.disclosure.declarations import consent_text

# A site that has its results asks this long whether its last reply came through.
_LAST_PATIENCE = 30.0
_TAKEN = ("run.json", "results.json", "log.jsonl", "encoding.json", "checkpoints", "*.safetensors")


def join(
    invite: str | os.PathLike[str],
    /,
    build: Callable[[Brief], Trainer],
    rows: Given,
    out: str | os.PathLike[str],
    *,
    methods: Collection[str] = terms.PLAIN,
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
    letter, folder = Invite.read(Path(invite).expanduser()), Path(out).expanduser()
    terms.check_offer(letter.offer, [methods] if isinstance(methods, str) else methods)
    counts = count_rows(rows, letter.offer["experiment"]["data"]["schema"])
    site = LightSite(
        letter.name, letter.offer, build, rows, counts, folder, share_scores, min_count
    )
    if not yes:
        words = "".join(f"\n- {line}" for line in consent_text(site.scope))
        raise InputError(
            f"Nothing was sent. Agree with yes=True that this goes to {letter.url}:{words}"
        )

    def say(text: str) -> None:
        if progress:
            print(text, file=sys.stderr)

    with _claimed(folder, letter):
        if site.work.exists() or not site.results.exists():
            with TaskClient(letter, folder, say) as link:
                _take_part(link, site, say)
        if not site.results.exists():
            raise InputError(
                "The run has finished without this site, which came too late or was out of reach "
                "at the end. Ask the coordinator for another run."
            )
        shutil.rmtree(site.work, ignore_errors=True)
    return json.loads(site.results.read_bytes())


def _take_part(link: TaskClient, site: LightSite, say: Callable[[str], None]) -> None:
    while task := link.next(_LAST_PATIENCE if site.results.exists() else math.inf):
        head, body = site.answer(task.head, task.body)
        try:
            accepted = link.reply(task, head, body)
        except Rejected as error:
            # A reply that is not as declared would be so in every round.
            hint = "Check the trainer's names, and which of them are buffers."
            raise InputError(f"The coordinator refused this site's reply. {error} {hint}") from None
        if accepted and task.head["kind"] == "close":
            return
        if "fault" in head:
            say(f"Round {task.head['round']} does not count here: {head['fault']}.")


@contextmanager
def _claimed(folder: Path, letter: Invite) -> Iterator[None]:
    """The directory, for this site in this run and for no other process."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("ab")
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}. Choose another directory.") from None
    with lock:
        if not _locks(lock.fileno()):
            raise InputError(f"{folder} is in use by another site. Wait, or stop it.")
        record, own = folder / "light.json", {"run": letter.offer["run"], "name": letter.name}
        if not record.exists() and not any(any(folder.glob(name)) for name in _TAKEN):
            write_record(record, own)
        if not record.exists() or read_record(record, *own) != list(own.values()):
            raise InputError(f"{folder} holds another run's or site's files. Choose another `out`.")
        yield


def _locks(descriptor: int) -> bool:
    with suppress(OSError):
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
