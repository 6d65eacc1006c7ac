"""The coordinator's end of the wire: it posts tasks for sites, and collects their answers."""

import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from unalike.core.errors import InputError, quoted
from unalike.deploy.https import operator
from unalike.deploy.https.address import Address
from unalike.deploy.https.app import App
from unalike.deploy.https.audit_log import AuditLog
from unalike.deploy.https.authentication import Authenticator
from unalike.deploy.https.bodies import EMPTY, Body, empty_spool
from unalike.deploy.https.certificates import identity
from unalike.deploy.https.mailbox import Check, Mailbox, Refused, SiteReply
from unalike.deploy.https.payloads import Head, Payload
from unalike.deploy.https.roster import Roster, check_names, hashed
from unalike.deploy.https.server import serving
from unalike.deploy.https.site_routes import SiteRoutes

__all__ = ["Address", "Refused", "SiteReply", "TaskServer", "check_names"]


class TaskServer:
    """A server for the length of a `with` block. With no address it resumes on the stored one."""

    def __init__(
        self, folder: Path, address: Address | None, offer: dict[str, Any] | None = None
    ) -> None:
        """`offer` goes into each invite, so that a site can weigh it before it calls."""
        self._offer = offer or {}
        self.spool = folder / "spool"
        self._folder, self._own = folder, folder / "wire"
        self._address = address or Address.read(self._own / "address.json")
        self._address.check()
        self.url = self._address.url

    def __enter__(self) -> "TaskServer":
        with ExitStack() as stack:
            self._own.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(self._own / "lock", timeout=0, thread_local=False))
            except Timeout:
                raise InputError(
                    f"{self._folder} is in use by another coordinator. Stop that one first."
                ) from None
            listener, self._address = self._address.bind()
            stack.enter_context(listener)
            self.url = self._address.url
            tls = identity(self._own, self._address)
            self._address.write(self._own / "address.json")
            empty_spool(self.spool)
            self._log, self._mailbox = AuditLog(self._folder / "log.jsonl"), Mailbox()
            stack.callback(self._seal_log)
            self._roster = Roster(
                self._folder, self.url, tls.trust, self._log, self._mailbox.stir, self._offer
            )
            host, port = listener.getsockname()[:2]
            gate = Authenticator(
                self._roster, hashed(operator.appoint(self._folder, host, port, tls.fingerprint))
            )
            self.app = App(
                SiteRoutes(self._mailbox, self._roster, gate, self._log, self.spool)
            ).asgi
            stack.enter_context(serving(self.app, listener, tls.context, self._mailbox.fail))
            stack.callback(self._mailbox.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def invited(self) -> list[str]:
        """Every site that was ever invited, in that order."""
        return list(self._roster.seats)

    @property
    def active(self) -> list[str]:
        """The invited sites that are neither revoked nor dropped."""
        return self._roster.active

    def invite(self, name: str) -> Path:
        """The site's invite. It holds a new secret unless a good invite is there already."""
        return self._roster.invite(name)

    def ensure(self, names: Sequence[str]) -> None:
        """Invite those that were never invited. A revoked site stays revoked."""
        self._roster.ensure(names)

    def present(self, site: str) -> bool:
        """Whether the site is polling, was in touch lately, or has fetched a task that is open."""
        return self._mailbox.present(site)

    def post(
        self,
        site: str,
        head: Head,
        body: Body | None = None,
        *,
        most: int,
        check: Check | None = None,
    ) -> str:
        """Open a task, and return its id.

        A reply's body may have `most` bytes. `check` sees a reply before it is accepted, in a
        thread of its own and perhaps more than once, and may raise Refused.
        """
        if site not in self._roster.seats:
            raise KeyError(f"{quoted(site)} was never invited")
        return self._mailbox.post(site, Payload.of(head, body or EMPTY), most, check)

    def collect(self, timeout: float) -> list[SiteReply]:
        """The answers not yet collected, once there is one, the roster changes, or time is up.

        Raises what the server's thread met meanwhile, such as a full disk.
        """
        return self._mailbox.collect(timeout)

    def pending(self, task: str) -> bool:
        """Whether `collect` may still bring an answer to the task.

        A site can be dropped and return between two looks at `active`, without its tasks.
        """
        return self._mailbox.pending(task)

    def withdraw(self, task: str) -> None:
        """Later replies are stale. One that was accepted already is still collected."""
        self._mailbox.withdraw(task)

    def show(self, **facts: Any) -> None:
        """Set facts of the status: stage, round, rounds, waiting and score."""
        # A copy, which fails here and not in the server's thread if it is not JSON.
        facts = json.loads(json.dumps(facts, default=float), parse_constant=lambda _: None)
        with self._mailbox.lock:
            self._mailbox.facts |= facts

    def finish(self, patience: float) -> None:
        """Answer every poll with the end, and wait until each active site has heard it."""
        self._mailbox.finish(lambda: self.active, patience)

    def _seal_log(self) -> None:
        # On a full disk the fault to report is the one that ended the run.
        with suppress(OSError):
            self._log.sync()
