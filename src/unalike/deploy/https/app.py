"""Every route, the operator's among them, and the one form that all refusals take."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from unalike.core.errors import InputError
from unalike.deploy.https import payloads, status
from unalike.deploy.https.authentication import HttpError, named
from unalike.deploy.https.site_routes import SiteRoutes

Endpoint = Callable[[Request], Awaitable[Response]]

_POLICY = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


class App:
    def __init__(self, exchange: SiteRoutes) -> None:
        self._exchange = exchange
        self._responses: Counter[int] = Counter()
        roster, prefix = exchange.roster, f"/v{payloads.VERSION}"
        routes: list[tuple[str, str, Endpoint]] = [
            ("GET", f"{prefix}/task", exchange.poll),
            ("POST", f"{prefix}/tasks/{{task}}/offer", exchange.reply),
            ("PUT", f"{prefix}/tasks/{{task}}/reply", exchange.reply),
            ("POST", f"{prefix}/invite", self._command(roster.invite)),
            ("POST", f"{prefix}/revoke", self._command(roster.revoke)),
            ("POST", f"{prefix}/drop", self._command(roster.drop)),
            ("GET", "/health", self._health),
            ("GET", "/status", self._status),
            ("GET", "/metrics", self._metrics),
        ]
        self.asgi = Starlette(
            routes=[Route(path, self._guarded(to), methods=[verb]) for verb, path, to in routes],
            exception_handlers={HTTPException: self._astray},
        )
        # Behind a reverse proxy, a redirect would name the wrong host.
        self.asgi.router.redirect_slashes = False

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok", "protocol": payloads.VERSION})

    async def _status(self, request: Request) -> Response:
        state = await self._survey(request)
        if "text/html" in request.headers.get("Accept", ""):
            return HTMLResponse(status.page(state), headers=_POLICY)
        return JSONResponse(state)

    async def _metrics(self, request: Request) -> Response:
        figures = status.metrics(await self._survey(request), self._responses)
        return Response(figures, media_type="text/plain; version=0.0.4")

    async def _survey(self, request: Request) -> status.Status:
        await self._exchange.gate.operator(request)
        return status.survey(self._exchange.mailbox, self._exchange.roster)

    def _command(self, act: Callable[[str], object]) -> Endpoint:
        # The name comes in a header, which a form on another web page cannot set.
        async def endpoint(request: Request) -> Response:
            await self._exchange.gate.operator(request)
            try:
                await asyncio.to_thread(act, named(request))
            except InputError as error:
                raise HttpError(422, "name", str(error)) from None
            return JSONResponse({"outcome": "done"})

        return endpoint

    def _guarded(self, endpoint: Endpoint) -> Endpoint:
        async def guarded(request: Request) -> Response:
            try:
                return self._stamped(request, await endpoint(request))
            except ClientDisconnect:
                return Response(status_code=204)
            except HttpError as denial:
                return self._denied(request, denial)
            except (OSError, MemoryError) as error:
                self._exchange.mailbox.fail(error)
                reason = getattr(error, "strerror", None) or type(error).__name__
                return self._denied(
                    request,
                    HttpError(507, "storage", f"The coordinator cannot store it: {reason}."),
                )
            except Exception as error:
                # Sites try again for ever, so a fault that stayed in this thread would be a hang.
                self._exchange.mailbox.fail(error)
                return self._denied(
                    request, HttpError(503, "fault", "The coordinator met a fault.")
                )

        return guarded

    async def _astray(self, request: Request, error: Exception) -> Response:
        asked = re.match("/v([0-9]{1,9})/", request.scope["path"])
        if asked and int(asked[1]) != payloads.VERSION:
            message = (
                f"This coordinator speaks version {payloads.VERSION} of the protocol, not "
                f"version {asked[1]}. Install the same version of unalike on both sides."
            )
            return self._denied(request, HttpError(404, "version", message))
        code = error.status_code if isinstance(error, HTTPException) else 404
        return self._denied(request, HttpError(code, "route", "There is no such route."))

    def _denied(self, request: Request, denial: HttpError) -> Response:
        response = JSONResponse({"error": denial.error, "message": str(denial)}, denial.status)
        if denial.status == 401:
            response.headers["WWW-Authenticate"] = 'Basic realm="unalike", charset="UTF-8"'
        if denial.status in (429, 503, 507):
            response.headers["Retry-After"] = "1"
        # The rest of a small upload is read and dropped, so that its sender gets to hear why.
        length = request.headers.get("Content-Length", "0")
        small = length.isdecimal() and int(length) <= payloads.HEAD_LIMIT + payloads.OFFER_ABOVE
        unbounded = not small or "Transfer-Encoding" in request.headers
        if denial.status == 408 or (unbounded and denial.status in (401, 404, 405, 409, 413, 429)):
            response.headers["Connection"] = "close"
        return self._stamped(request, response)

    def _stamped(self, request: Request, response: Response) -> Response:
        self._responses[response.status_code] += 1
        response.headers[payloads.PROTOCOL] = str(payloads.VERSION)
        response.headers["Cache-Control"] = "no-store"
        if request.scope.get("site"):
            response.headers[payloads.LOG] = self._exchange.log.mark
        return response
