"""A site's end of the wire. It only ever calls out, and needs the standard library alone."""

import itertools
import math
import random
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from unalike.core.errors import InputError, quoted
from unalike.deploy.https import payloads
from unalike.deploy.https.audit_log import AuditLog, described, peer_mark
from unalike.deploy.https.bodies import EMPTY, Body, empty_spool
from unalike.deploy.https.connection import Complaint, Connection, Outage, Response
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.payloads import Arrival, Damaged, Head, Malformed, Payload, PayloadHeader

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 15.0
# Sites that are seeded alike must not all return at the same instant.
_JITTER = random.SystemRandom()


class Rejected(Exception):
    """The coordinator will not take this reply, and says why. The task stays open."""


class ReceivedTask(NamedTuple):
    id: str
    head: Head
    body: Body


def _say(text: str) -> None:
    print(text, file=sys.stderr)


class TaskClient:
    """Calls wait out any outage. InputError is for faults that waiting cannot mend, and OSError
    for this machine's own disk. Use it from one thread."""

    def __init__(self, invite: Invite, folder: Path, say: Callable[[str], None] = _say) -> None:
        self.invite = invite
        self.spool = folder / "spool"
        empty_spool(self.spool)
        self._log = AuditLog(folder / "log.jsonl")
        self._connection = Connection(invite)
        self._say = say
        self._met = self._away = False

    def next(self, patience: float = math.inf) -> ReceivedTask | None:
        """The oldest unanswered task, when there is one. None once the run has finished.

        Also None if the coordinator is still out of reach after `patience` seconds.
        """
        end = time.monotonic() + patience

        def poll(tried: int) -> ReceivedTask | str:
            return "gone" if tried and time.monotonic() > end else self._poll()

        while (outcome := self._persist(poll)) == "idle":
            end = time.monotonic() + patience
        return outcome if isinstance(outcome, ReceivedTask) else None

    def reply(self, task: ReceivedTask, head: Head, body: Body | None = None) -> bool:
        """True if the reply was accepted, now or before. False if the task is stale."""
        try:
            parcel = Payload.of(head, body or EMPTY)
        except Malformed as error:
            raise Rejected(str(error)) from None
        facts = {"task": task.id} | described(parcel.label, head)
        self._note("reply-sent", None, **facts)
        damage: list[str] = []
        response, reason = self._persist(lambda tried: self._put(task.id, parcel, tried, damage))
        event = {200: "reply-accepted", 409: "reply-stale"}.get(response.status, "reply-refused")
        self._note(event, response, **facts, reason=reason if event == "reply-refused" else None)
        if event == "reply-refused":
            raise Rejected(reason)
        return event == "reply-accepted"

    def close(self) -> None:
        """Hang up, and put the log on the disk. A later call connects again."""
        self._connection.close()
        # On a full disk the fault to report is the one that ended the work.
        with suppress(OSError):
            self._log.sync()

    def __enter__(self) -> "TaskClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _poll(self) -> ReceivedTask | str:
        # After an outage the answer is wanted at once, to tell that it is over.
        wait = 0 if self._away else payloads.LONGEST_POLL
        response, _ = self._call("GET", f"/task?wait={wait}", {}, (200, 204, 410))
        if response.status == 204:
            return "idle"
        if response.status == 410:
            self._note("finished", response)
            self.close()
            return "finished"
        task = response.headers.get(payloads.TASK.lower(), "")
        try:
            if not re.fullmatch("[0-9a-f]{32}", task):
                raise Damaged("The task has no id.")
            with Arrival(PayloadHeader.read(response.headers), self.spool) as arrival:
                while piece := response.read():
                    arrival.add(piece)
                parcel = arrival.seal()
        except (Damaged, Malformed) as error:
            raise Outage(str(error).rstrip(".")) from None
        self._note("task-received", response, task=task, **described(parcel.label, parcel.head))
        return ReceivedTask(task, parcel.head, parcel.body)

    def _put(
        self, task: str, parcel: Payload, tried: int, damage: list[str]
    ) -> tuple[Response, str]:
        verdicts = (200, 400, 409, 413, 422)
        if parcel.body.size > payloads.OFFER_ABOVE:
            offer = self._call(
                "POST", f"/tasks/{task}/offer", parcel.label.headers(), (202, *verdicts)
            )
            if offer[0].status != 202:
                return offer
        headers = parcel.headers() | {payloads.RETRIES: str(tried)}
        response, reason = self._call("PUT", f"/tasks/{task}/reply", headers, verdicts, parcel)
        if response.status == 400:
            # Damage that comes every time lies in the spooled file, not on the way.
            damage.append(reason)
            if len(damage) < 3:
                raise Outage(reason.rstrip("."))
        return response, reason

    def _call(
        self,
        method: str,
        path: str,
        headers: dict[str, str],
        expected: tuple[int, ...],
        parcel: Payload | None = None,
    ) -> tuple[Response, str]:
        """A response with an expected status, and what it says. A task is left to be read."""
        name, url = self.invite.name, self.invite.url
        headers = headers | {
            "Authorization": f"Bearer {self.invite.secret}",
            payloads.SITE: quote(name, safe=""),
            payloads.LOG: self._log.mark,
        }
        response = self._connection.request(method, f"/v{payloads.VERSION}{path}", headers, parcel)
        status, version = response.status, response.headers.get(payloads.PROTOCOL.lower())
        if version not in (None, str(payloads.VERSION)):
            raise InputError(
                f"{url} speaks version {quoted(version)} of the protocol, and this site speaks "
                f"version {payloads.VERSION}. Install the version of unalike that it runs."
            )
        self._met |= bool(version)
        if version and (method, status) == ("GET", 200):
            return response, ""
        error, message = Complaint.read(status, response.read())
        if version and status in expected:
            return response, message
        if status == 413 and parcel:
            return response, f"A proxy before {url} refuses a reply this large. Raise its limit."
        if version and error == "unauthorized":
            raise InputError(
                f"{url} does not accept the secret of {quoted(name)}: it is wrong, revoked or "
                "from another run. Ask the operator for a new invite."
            )
        # While a coordinator is down, the proxy before it may answer anything.
        if status in (408, 429) or status >= 500 or (self._met and not version):
            raise Outage(message.rstrip("."))
        raise InputError(
            f"{url} does not answer as a coordinator does ({message.rstrip('.')}). "
            "Ask the operator to check the public URL and the reverse proxy."
        )

    def _persist(self, attempt: Callable[[int], T]) -> T:
        pause = _FIRST_PAUSE
        for tried in itertools.count():
            try:
                outcome = attempt(tried)
                break
            except Outage as outage:
                self._connection.close()
                if not self._away:
                    self._say(f"Waiting for {self.invite.url} ({outage}), and trying again.")
                self._away = True
            except BaseException:
                # Half an exchange may be left on the connection.
                self.close()
                raise
            time.sleep(pause * _JITTER.uniform(0.5, 1))
            pause = min(pause * 1.5, _LONGEST_PAUSE)
        if self._away and outcome != "gone":
            self._away = False
            self._say(f"{self.invite.url} answers again.")
        return outcome

    def _note(self, event: str, response: Response | None, **facts: Any) -> None:
        peer = peer_mark(response.headers.get(payloads.LOG.lower())) if response else None
        self._log.add(event, site=self.invite.name, **facts, peer=peer)
