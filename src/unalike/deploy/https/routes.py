"""The coordinator's HTTP routes, for sites and for the operator."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from unalike.core.errors import InputError, printable, said
from unalike.deploy.https import payloads
from unalike.deploy.https.audit_log import AuditLog, describe_payload, parse_mark
from unalike.deploy.https.callers import Authenticator, HttpError, read_site
from unalike.deploy.https.checks import CheckBoard, parse_report
from unalike.deploy.https.invites import Roster
from unalike.deploy.https.mailbox import Mailbox, OpenTask, Refused, SiteQueue
from unalike.deploy.https.payloads import Damaged, Malformed, Payload, PayloadHeader, PayloadReader
from unalike.deploy.https.status import render_metrics, render_page
from unalike.deploy.https.withdrawals import LEFT

Endpoint = Callable[..., Awaitable[Response]]


@dataclass
class Routes:
    mailbox: Mailbox
    roster: Roster
    callers: Authenticator
    log: AuditLog
    spool: Path
    checks: CheckBoard
    _responses: Counter[int] = field(default_factory=Counter)

    def build_app(self) -> Starlette:
        prefix = f"/v{payloads.VERSION}"
        routes: list[tuple[str, str, Endpoint]] = [
            ("GET", f"{prefix}/task", self._poll),
            ("POST", f"{prefix}/tasks/{{task}}/offer", self._reply),
            ("PUT", f"{prefix}/tasks/{{task}}/reply", self._reply),
            ("GET", f"{prefix}/check", self._check),
            ("PUT", f"{prefix}/check", self._check),
            ("GET", f"{prefix}/offer", self._offer),
            ("POST", f"{prefix}/leave", self._leave),
            ("POST", f"{prefix}/invite", partial(self._command, self.roster.invite)),
            ("POST", f"{prefix}/revoke", partial(self._command, self.roster.revoke)),
            ("POST", f"{prefix}/drop", partial(self._command, self.roster.drop)),
            ("GET", "/health", self._health),
            ("GET", "/status", self._status),
            ("GET", "/metrics", self._metrics),
        ]
        app = Starlette(
            routes=[Route(p, partial(self._respond, to), methods=[verb]) for verb, p, to in routes],
            exception_handlers={HTTPException: partial(self._respond, _refuse_route)},
        )
        # Behind a reverse proxy, a redirect would name the wrong host.
        app.router.redirect_slashes = False
        return app

    async def _poll(self, request: Request) -> Response:
        """Hand the site its oldest task, as soon as it has one."""
        site = await self.callers.admit_site(request)
        queue = self.mailbox.queue(site)
        with self.callers.limit(site):
            queue.touch()
            self.roster.readmit(site)
            wait = _parse_count(request.query_params.get("wait"), payloads.LONGEST_POLL)
            await self._await_news(request, queue, min(wait, payloads.LONGEST_POLL))
        # The secret may have been revoked meanwhile.
        await self.callers.admit_site(request)
        queue.touch(heard=False)
        with self.mailbox.lock:
            if self.mailbox.finished:
                if not queue.knows_end:
                    self._note("finished", request, site)
                queue.knows_end = True
                self.mailbox.lock.notify_all()
                raise HttpError(410, "finished", "The run has finished.")
            self._refuse_if_stopping()
            if (task := next(iter(queue.tasks.values()), None)) is None:
                return Response(status_code=204)
        facts = describe_payload(task.payload.header, task.payload.head)
        self._note("task-sent", request, site, task=task.id, **facts)
        task.fetches += 1
        headers = task.payload.headers() | {payloads.TASK: task.id}
        if task.payload.body.path:
            return StreamingResponse(self._stream(task.payload, queue), headers=headers)
        # Streaming starts two more tasks, which cost a small payload more than its bytes do.
        queue.bytes_down += task.payload.header.length
        return Response(b"".join(task.payload.pieces()), headers=headers)

    async def _await_news(self, request: Request, queue: SiteQueue, wait: float) -> None:
        """Until there is news for the site, or it hangs up, or `wait` seconds pass."""
        with self.mailbox.lock:
            if queue.tasks or self.mailbox.finished or self.mailbox.closed:
                return
            hang_up = asyncio.create_task(_await_hang_up(request))
            wake = partial(asyncio.get_running_loop().call_soon_threadsafe, hang_up.cancel)
            queue.polls.add(wake)
        try:
            await asyncio.wait([hang_up], timeout=wait)
            if hang_up.done() and not hang_up.cancelled():
                raise ClientDisconnect
        finally:
            hang_up.cancel()
            with self.mailbox.lock:
                queue.polls.discard(wake)

    async def _stream(self, payload: Payload, queue: SiteQueue) -> AsyncIterator[bytes]:
        try:
            for piece in payload.pieces():
                yield piece
                queue.bytes_down += len(piece)
                queue.touch()
                # A fast reader never makes the sender wait, and would hold up every other site.
                await asyncio.sleep(0)
        except OSError as error:
            self.mailbox.fail(error)

    async def _reply(self, request: Request) -> Response:
        """A reply, or the offer of one: its header alone, to learn whether it is worth sending."""
        site, wanted = await self.callers.admit_site(request), request.path_params["task"]
        queue, facts = self.mailbox.queue(site), {}
        with self.callers.limit(site):
            queue.touch()
            try:
                with _refusing_damage():
                    header = PayloadHeader.read(request.headers)
                facts = describe_payload(header)
                if task := self._find_task(site, wanted, header):
                    if request.method == "POST":
                        return JSONResponse({"outcome": "wanted"}, 202)
                    payload = await self._receive(request, header, queue)
                    facts = describe_payload(header, payload.head)
                    await _run_check(task, payload)
                    # Meanwhile it may have been withdrawn, or answered by a twin of this request.
                    with self.mailbox.lock:
                        if self._find_task(site, wanted, header):
                            self._note("reply-accepted", request, site, task=wanted, **facts)
                            retries = _parse_count(request.headers.get(payloads.RETRIES), 0)
                            self.mailbox.accept(task, payload, retries)
                return JSONResponse({"outcome": "accepted"})
            except HttpError as refusal:
                if refusal.status < 500:
                    event = "reply-stale" if refusal.status == 409 else "reply-refused"
                    # Anything else in the id's place is the caller's text, and is not kept.
                    kept = wanted if re.fullmatch("[0-9a-f]{32}", wanted) else None
                    self._note(event, request, site, task=kept, **facts, reason=str(refusal)[:1000])
                raise

    def _find_task(self, site: str, wanted: str, header: PayloadHeader) -> OpenTask | None:
        """The open task that this reply may answer, or None if it has answered it already."""
        with self.mailbox.lock:
            if self.mailbox.count_repeat(site, wanted, header):
                return None
            self._refuse_if_stopping()
            task = self.mailbox.queue(site).tasks.get(wanted)
        if task is None:
            raise HttpError(409, "stale", "This site has no such open task.")
        limits = ("head", header.head_size, payloads.HEAD_LIMIT), ("reply", header.size, task.most)
        for part, size, most in limits:
            if size > most:
                raise HttpError(413, "oversized", payloads.describe_excess(part, size, most))
        return task

    async def _receive(self, request: Request, header: PayloadHeader, queue: SiteQueue) -> Payload:
        loop = asyncio.get_running_loop()
        with _refusing_damage(), PayloadReader(header, self.spool) as reader:
            if _parse_count(request.headers.get("Content-Length"), header.length) != header.length:
                raise Damaged("Content-Length is not the size of the head and the body.")
            async with asyncio.timeout(payloads.SILENCE) as patience:
                async for piece in request.stream():
                    reader.add(piece)
                    queue.bytes_up += len(piece)
                    queue.touch()
                    patience.reschedule(loop.time() + payloads.SILENCE)
            return reader.finish()

    def _refuse_if_stopping(self) -> None:
        if self.mailbox.closed:
            raise HttpError(503, "stopping", "The coordinator is stopping.")

    def _note(self, event: str, request: Request, site: str, **facts: object) -> None:
        self.log.add(event, site=site, **facts, peer=parse_mark(request.headers.get(payloads.LOG)))

    async def _check(self, request: Request) -> Response:
        """What the run expects of a site's file, or the site's report. It is not yet in touch."""
        site, content = await self.callers.admit_site(request), b""
        with self.callers.limit(site), _refusing_damage():
            if request.method != "PUT":
                return JSONResponse(self.checks.expect(site, self.roster.sites))
            async with asyncio.timeout(payloads.SILENCE):
                async for piece in request.stream():
                    if len(content := content + piece) > payloads.HEAD_LIMIT:
                        raise HttpError(413, "oversized", "The report is too large.")
            report = parse_report(content)
        # A check keeps no log at the site, so there is no line of the site's to record.
        self.log.add("checked", site=site, kind="check", size=len(content))
        self.checks.add(site, report)
        return JSONResponse({"outcome": "accepted"})

    async def _offer(self, request: Request) -> Response:
        """What the run asks, for a site whose invite is of an earlier run."""
        site = await self.callers.admit_site(request)
        with self.callers.limit(site):
            return JSONResponse({"offer": self.roster.offer_to(site)})

    async def _leave(self, request: Request) -> Response:
        await asyncio.to_thread(self.roster.revoke, await self.callers.admit_site(request), LEFT)
        return JSONResponse({"outcome": "done"})

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok", "protocol": payloads.VERSION})

    async def _status(self, request: Request) -> Response:
        await self.callers.admit_operator(request)
        status = self.mailbox.describe(self.roster.sites)
        for own in status["sites"]:
            seen = self.mailbox.queue(own["name"]).seen
            own["check"] = self.checks.describe(own["name"], self.roster.sites, seen)
        if "text/html" in request.headers.get("Accept", ""):
            return render_page(status)
        return JSONResponse(status)

    async def _metrics(self, request: Request) -> Response:
        await self.callers.admit_operator(request)
        return render_metrics(self.mailbox.describe(self.roster.sites), self._responses)

    async def _command(self, act: Callable[[str], object], request: Request) -> Response:
        # The name comes in a header, which a form on another web page cannot set.
        await self.callers.admit_operator(request)
        try:
            await asyncio.to_thread(act, read_site(request))
        except InputError as error:
            raise HttpError(422, "name", str(error)) from None
        return JSONResponse({"outcome": "done"})

    async def _respond(self, endpoint: Endpoint, request: Request, *more: object) -> Response:
        try:
            response = await endpoint(request, *more)
        except ClientDisconnect:
            return Response(status_code=204)
        except HttpError as refusal:
            response = refusal.answer(request)
        except Exception as error:
            # Sites try again for ever, so a fault that stayed in this thread would be a hang.
            self.mailbox.fail(error)
            fault = HttpError(503, "fault", "The coordinator met a fault.")
            if isinstance(error, OSError | MemoryError):
                reason = getattr(error, "strerror", None) or type(error).__name__
                fault = HttpError(507, "storage", f"The coordinator cannot store it: {reason}.")
            response = fault.answer(request)
        self._responses[response.status_code] += 1
        response.headers[payloads.PROTOCOL] = str(payloads.VERSION)
        response.headers["Cache-Control"] = "no-store"
        if request.scope.get("site"):
            response.headers[payloads.LOG] = self.log.mark
        return response


async def _refuse_route(request: Request, error: HTTPException) -> Response:
    asked = re.match("/v([0-9]{1,9})/", request.scope["path"])
    if asked and int(asked[1]) != payloads.VERSION:
        message = (
            f"This coordinator speaks version {payloads.VERSION} of the protocol, not "
            f"version {asked[1]}. Install the same version of unalike on both sides."
        )
        raise HttpError(404, "version", message)
    raise HttpError(error.status_code, "route", "There is no such route.")


async def _await_hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


async def _run_check(task: OpenTask, payload: Payload) -> None:
    if task.check is None:
        return
    try:
        await asyncio.to_thread(task.check, payload.head, payload.body)
    except Refused as refusal:
        raise HttpError(422, "refused", printable(str(refusal))) from None
    except (OSError, MemoryError):
        raise
    except Exception as error:
        # A reply odd enough to break its check must not end the run for everyone.
        raise HttpError(422, "refused", f"The reply broke its check ({said(error)}).") from None


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except ClientDisconnect:
        raise HttpError(400, "damaged", "The upload broke off.") from None
    except TimeoutError:
        raise HttpError(408, "stalled", "The upload stalled.") from None
    except Damaged as error:
        raise HttpError(400, "damaged", str(error)) from None
    except Malformed as error:
        raise HttpError(422, "malformed", str(error)) from None


def _parse_count(text: str | None, default: int) -> int:
    return int(text) if text and re.fullmatch("[0-9]{1,18}", text) else default
