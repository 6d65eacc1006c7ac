"""The coordinator's HTTP routes, for sites and for the operator, and who may call them."""

import asyncio
import base64
import hmac
import re
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import jinja2
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from unalike.core.errors import InputError, printable, said
from unalike.deploy.https import payloads
from unalike.deploy.https.audit_log import AuditLog, describe_payload, parse_mark
from unalike.deploy.https.checks import CheckBoard, parse_report
from unalike.deploy.https.invites import Roster, hash_secret
from unalike.deploy.https.mailbox import Mailbox, OpenTask, Refused, SiteQueue
from unalike.deploy.https.payloads import Damaged, Malformed, Payload, PayloadHeader, PayloadReader
from unalike.deploy.https.withdrawals import LEFT

Endpoint = Callable[..., Awaitable[Response]]

REQUESTS_A_SECOND = 2000
REQUESTS_AT_ONCE = 8
FAILURES_A_SECOND = 20
_PENALTY = 1.0
_POLICY = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta http-equiv="refresh" content="5">
<meta name="viewport" content="width=device-width"><title>unalike coordinator</title>
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui }
body { margin: 2rem } table { border-collapse: collapse; margin-bottom: 2rem }
th, td { padding: .2rem 1.5rem .2rem 0; text-align: left; border-bottom: 1px solid #8884 }
</style>
<h1>unalike coordinator</h1>
<table>{% for key, value in status.items() if key != "sites" %}
<tr><th>{{ key | capitalize }}</th><td>{{ value }}</td></tr>{% endfor %}
</table>
<table><tr><th>Site</th><th>State</th><th>Present</th><th>Open tasks</th><th>Silent for (s)</th>
<th>Bytes up</th><th>Bytes down</th><th>Check</th></tr>{% for site in status.sites %}
<tr>{% for value in site.values() %}<td>{{ value }}</td>{% endfor %}</tr>{% endfor %}
</table>
</html>
"""


class HttpError(Exception):
    """Ends a request with a status, a word for programs and a message for people."""

    def __init__(self, status: int, error: str, message: str) -> None:
        super().__init__(message)
        self.status, self.error = status, error

    def answer(self, request: Request) -> Response:
        response = JSONResponse({"error": self.error, "message": str(self)}, self.status)
        if self.status == 401:
            response.headers["WWW-Authenticate"] = 'Basic realm="unalike", charset="UTF-8"'
        if self.status in (429, 503, 507):
            response.headers["Retry-After"] = "1"
        # The rest of a small upload is read and dropped, so that its sender gets to hear why.
        length = request.headers.get("Content-Length", "0")
        small = length.isdecimal() and int(length) <= payloads.HEAD_LIMIT + payloads.OFFER_ABOVE
        unbounded = not small or "Transfer-Encoding" in request.headers
        if self.status == 408 or (unbounded and self.status in (401, 404, 405, 409, 413, 429)):
            response.headers["Connection"] = "close"
        return response


class RateLimit:
    """`rate` events a second, of which one second's worth can be saved up."""

    def __init__(self, rate: float) -> None:
        self._rate = self._left = rate
        self._at = time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left, self._at = min(self._rate, self._left + (now - self._at) * self._rate), now
        allowed = self._left >= 1
        self._left -= allowed
        return allowed


class Authenticator:
    """Who is calling, and whether they call too often."""

    def __init__(self, roster: Roster, operator_sha256: str) -> None:
        self._roster, self._operator = roster, operator_sha256
        self._rates: dict[str, RateLimit] = defaultdict(lambda: RateLimit(REQUESTS_A_SECOND))
        self._under_way: Counter[str] = Counter()
        self._failures = RateLimit(FAILURES_A_SECOND)

    async def admit_site(self, request: Request) -> str:
        """The name of the site that is calling."""
        name, secret = _read_site(request), _read_secret(request)
        if not self._roster.admits(name, secret):
            raise await self._penalise(secret)
        request.scope["site"] = name
        return name

    async def admit_operator(self, request: Request) -> None:
        if not hmac.compare_digest(hash_secret(secret := _read_secret(request)), self._operator):
            raise await self._penalise(secret)

    @contextmanager
    def limit(self, site: str) -> Iterator[None]:
        if self._under_way[site] >= REQUESTS_AT_ONCE or not self._rates[site].take():
            raise HttpError(429, "busy", "This site makes too many requests.")
        self._under_way[site] += 1
        try:
            yield
        finally:
            self._under_way[site] -= 1

    async def _penalise(self, secret: str) -> HttpError:
        # Only wrong secrets are slowed, never an address, so no caller can lock another out.
        # A browser first calls with no secret, and needs its 401 to ask for one.
        if not secret or self._failures.take():
            return HttpError(401, "unauthorized", "The secret is missing, wrong or revoked.")
        await asyncio.sleep(_PENALTY)
        return HttpError(429, "unauthorized", "The secret is wrong, as too many have been lately.")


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
        queue.touch()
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
            page = jinja2.Template(_PAGE, autoescape=True, finalize=_format_cell)
            return HTMLResponse(page.render(status=status), headers=_POLICY)
        return JSONResponse(status)

    async def _metrics(self, request: Request) -> Response:
        await self.callers.admit_operator(request)
        collector = _StatusCollector(self.mailbox.describe(self.roster.sites), self._responses)
        return Response(generate_latest(collector), media_type="text/plain; version=0.0.4")

    async def _command(self, act: Callable[[str], object], request: Request) -> Response:
        # The name comes in a header, which a form on another web page cannot set.
        await self.callers.admit_operator(request)
        try:
            await asyncio.to_thread(act, _read_site(request))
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


def _read_site(request: Request) -> str:
    return unquote(request.headers.get(payloads.SITE, ""))


def _read_secret(request: Request) -> str:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).decode().partition(":")[2]
        except ValueError:
            return ""
    return value.strip() if scheme.lower() == "bearer" else ""


@dataclass
class _StatusCollector:
    """What Prometheus scrapes. `responses` are counted by their HTTP status."""

    status: dict[str, Any]
    responses: Counter[int]

    def collect(self) -> Iterator[Metric]:
        for key, meaning in (
            ("round", "The round in progress."),
            ("rounds", "The rounds planned."),
            ("score", "The best validation score of the training so far."),
            ("finished", "1 once the run has finished."),
        ):
            if isinstance(self.status[key], int | float):
                yield GaugeMetricFamily(f"unalike_{key}", meaning, self.status[key])
        waiting = set(self.status["waiting"] or ())
        sites = [
            site | {"active": site["state"] == "active", "awaited": site["name"] in waiting}
            for site in self.status["sites"]
        ]
        for kind, key, meaning in (
            (GaugeMetricFamily, "active", "1 unless the site is dropped or revoked."),
            (GaugeMetricFamily, "present", "1 if the site is in touch or at work."),
            (GaugeMetricFamily, "awaited", "1 if the run is waiting for the site."),
            (GaugeMetricFamily, "tasks", "Open tasks."),
            (CounterMetricFamily, "bytes_up", "Bytes of replies received."),
            (CounterMetricFamily, "bytes_down", "Bytes of tasks sent."),
        ):
            family = kind(f"unalike_site_{key}", meaning, labels=["site"])
            for site in sites:
                family.add_metric([site["name"]], site[key])
            yield family
        counts = CounterMetricFamily("unalike_responses", "HTTP responses.", labels=["status"])
        for code, count in sorted(self.responses.items()):
            counts.add_metric([str(code)], count)
        yield counts


def _format_cell(value: Any) -> str:
    if isinstance(value, dict):
        verdict = "Ready." if value["ready"] else "Not ready."
        return " ".join([verdict, *value["problems"], *value["warnings"]])
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)
