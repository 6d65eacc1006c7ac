"""Who may call the coordinator and how often, and how a request is refused."""

import asyncio
import base64
import hmac
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from unalike.deploy.https import payloads
from unalike.deploy.https.invites import Roster, hash_secret

REQUESTS_A_SECOND = 2000
REQUESTS_AT_ONCE = 8
FAILURES_A_SECOND = 20
_PENALTY = 1.0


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
        name, secret = read_site(request), _read_secret(request)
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


def read_site(request: Request) -> str:
    return unquote(request.headers.get(payloads.SITE, ""))


def _read_secret(request: Request) -> str:
    scheme, _, value = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(value).decode().partition(":")[2]
        except ValueError:
            return ""
    return value.strip() if scheme.lower() == "bearer" else ""
