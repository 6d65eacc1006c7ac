"""The routes for sites: hand out a task, and take in its reply."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from unalike.core.errors import printable, said
from unalike.deploy.https import payloads
from unalike.deploy.https.audit_log import AuditLog, described, peer_mark
from unalike.deploy.https.authentication import Authenticator, HttpError
from unalike.deploy.https.mailbox import Box, Mailbox, Posted, Refused
from unalike.deploy.https.payloads import (
    Arrival,
    Damaged,
    Malformed,
    Payload,
    PayloadHeader,
    oversized,
)
from unalike.deploy.https.roster import Roster


@dataclass
class SiteRoutes:
    mailbox: Mailbox
    roster: Roster
    gate: Authenticator
    log: AuditLog
    spool: Path

    async def poll(self, request: Request) -> Response:
        site = await self.gate.site(request)
        with self.gate.turn(site):
            box = self.mailbox.box(site)
            box.touch()
            self.roster.readmit(site)
            wait = _number(request.query_params.get("wait"), payloads.LONGEST_POLL)
            await self._linger(request, site, min(wait, payloads.LONGEST_POLL))
        # The secret may have been revoked meanwhile.
        await self.gate.site(request)
        box.touch()
        if self.mailbox.finished:
            if not box.told:
                self._note("finished", request, site)
            self.mailbox.tell(site)
            raise HttpError(410, "finished", "The run has finished.")
        self._refuse_if_stopping()
        if (task := self.mailbox.oldest(site)) is None:
            return Response(status_code=204)
        facts = described(task.parcel.label, task.parcel.head)
        self._note("task-sent", request, site, task=task.id, **facts)
        task.fetches += 1
        return TaskDownload(task, box, self.mailbox.fail)

    async def reply(self, request: Request) -> Response:
        """A reply, or the offer of one: its label alone, to learn whether it is worth sending."""
        site, wanted = await self.gate.site(request), request.path_params["task"]
        label = parcel = None
        with self.gate.turn(site):
            self.mailbox.box(site).touch()
            try:
                label = _label(request)
                if task := self._awaiting(site, wanted, label):
                    if request.method == "POST":
                        return JSONResponse({"outcome": "wanted"}, 202)
                    parcel = await self._receive(request, label, self.mailbox.box(site))
                    await _check(task, parcel)
                    self._accept(request, task, parcel)
                return JSONResponse({"outcome": "accepted"})
            except HttpError as denial:
                if denial.status < 500:
                    self._note(
                        "reply-stale" if denial.status == 409 else "reply-refused",
                        request,
                        site,
                        # Anything else in the id's place is the caller's text, and is not kept.
                        task=wanted if re.fullmatch("[0-9a-f]{32}", wanted) else None,
                        **described(label, parcel.head if parcel else None),
                        reason=str(denial)[:1000],
                    )
                raise

    async def _linger(self, request: Request, site: str, wait: float) -> None:
        """Until there is news for the site, or it hangs up, or `wait` seconds pass."""
        loop, news, box = asyncio.get_running_loop(), asyncio.Event(), self.mailbox.box(site)

        def wake() -> None:
            loop.call_soon_threadsafe(news.set)

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            news.set()

        with self.mailbox.lock:
            if box.tasks or self.mailbox.finished or self.mailbox.closed:
                return
            box.polls.add(wake)
        watching, timer = loop.create_task(watch()), loop.call_later(wait, news.set)
        try:
            await news.wait()
            if watching.done():
                raise ClientDisconnect
        finally:
            watching.cancel()
            timer.cancel()
            with self.mailbox.lock:
                box.polls.discard(wake)

    def _awaiting(self, site: str, wanted: str, label: PayloadHeader) -> Posted | None:
        """The open task that this reply may answer, or None if it has answered it already."""
        with self.mailbox.lock:
            if self.mailbox.repeats(site, wanted, label):
                return None
            self._refuse_if_stopping()
            task = self.mailbox.box(site).tasks.get(wanted)
        if task is None:
            raise HttpError(409, "stale", "This site has no such open task.")
        if label.head_size > payloads.HEAD_LIMIT:
            raise HttpError(
                413, "oversized", oversized("head", label.head_size, payloads.HEAD_LIMIT)
            )
        if label.size > task.most:
            raise HttpError(413, "oversized", oversized("reply", label.size, task.most))
        return task

    async def _receive(self, request: Request, label: PayloadHeader, box: Box) -> Payload:
        loop = asyncio.get_running_loop()
        try:
            if _number(request.headers.get("Content-Length"), label.length) != label.length:
                raise Damaged("Content-Length is not the size of the head and the body.")
            with Arrival(label, self.spool) as arrival:
                async with asyncio.timeout(payloads.SILENCE) as patience:
                    async for piece in request.stream():
                        arrival.add(piece)
                        box.bytes_up += len(piece)
                        box.touch()
                        patience.reschedule(loop.time() + payloads.SILENCE)
                return arrival.seal()
        except ClientDisconnect:
            raise HttpError(400, "damaged", "The upload broke off.") from None
        except TimeoutError:
            raise HttpError(408, "stalled", "The upload stalled.") from None
        except Damaged as error:
            raise HttpError(400, "damaged", str(error)) from None
        except Malformed as error:
            raise HttpError(422, "malformed", str(error)) from None

    def _accept(self, request: Request, task: Posted, parcel: Payload) -> None:
        # During the upload the task may have been withdrawn, or answered by a twin of this request.
        with self.mailbox.lock:
            if self._awaiting(task.site, task.id, parcel.label):
                facts = described(parcel.label, parcel.head)
                self._note("reply-accepted", request, task.site, task=task.id, **facts)
                self.mailbox.accept(task, parcel, _number(request.headers.get(payloads.RETRIES), 0))

    def _refuse_if_stopping(self) -> None:
        if self.mailbox.closed:
            raise HttpError(503, "stopping", "The coordinator is stopping.")

    def _note(self, event: str, request: Request, site: str, **facts: object) -> None:
        self.log.add(event, site=site, **facts, peer=peer_mark(request.headers.get(payloads.LOG)))


class TaskDownload(Response):
    """A task, sent a piece at a time and no faster than the site reads."""

    def __init__(self, task: Posted, box: Box, fail: Callable[[OSError], None]) -> None:
        super().__init__(headers=task.parcel.headers() | {payloads.TASK: task.id})
        self._parcel, self._box, self._fail = task.parcel, box, fail

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, left = Request(scope, receive), self._parcel.label.length
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        try:
            for piece in self._parcel.pieces():
                left -= len(piece)
                await send({"type": "http.response.body", "body": piece, "more_body": left > 0})
                self._box.bytes_down += len(piece)
                self._box.touch()
                if left:
                    # A fast reader never makes `send` wait, and would hold up every other site.
                    await asyncio.sleep(0)
                    if await request.is_disconnected():
                        return
        except OSError as error:
            self._fail(error)


async def _check(task: Posted, parcel: Payload) -> None:
    if task.check is None:
        return
    try:
        await asyncio.to_thread(task.check, parcel.head, parcel.body)
    except Refused as refusal:
        raise HttpError(422, "refused", printable(str(refusal))) from None
    except (OSError, MemoryError):
        raise
    except Exception as error:
        # A reply odd enough to break its check must not end the run for everyone.
        raise HttpError(422, "refused", f"The reply broke its check ({said(error)}).") from None


def _label(request: Request) -> PayloadHeader:
    try:
        return PayloadHeader.read(request.headers)
    except Damaged as error:
        raise HttpError(400, "damaged", str(error)) from None


def _number(text: str | None, default: int) -> int:
    return int(text) if text and re.fullmatch("[0-9]{1,18}", text) else default
