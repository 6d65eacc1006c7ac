"""A site's HTTPS connection: kept alive, verified, and through a proxy where one is set."""

import base64
import http.client
import json
import re
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from unalike.core.errors import InputError, printable
from unalike.deploy.https.bodies import PIECE
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.payloads import SILENCE, Payload

_CONNECTING = 15


class Outage(Exception):
    """A fault that may pass. It is no OSError, so that a full disk is never taken for one."""


class Complaint(NamedTuple):
    error: str
    message: str

    @classmethod
    def read(cls, status: int, content: bytes) -> "Complaint":
        try:
            record = json.loads(content)
            return cls(str(record["error"]), printable(str(record["message"])[:4000]))
        except (ValueError, KeyError, TypeError, RecursionError):
            return cls("", f"HTTP status {status}")


class Response:
    def __init__(self, raw: http.client.HTTPResponse) -> None:
        self.status = raw.status
        self.headers = {name.lower(): value for name, value in raw.getheaders()}
        self._raw = raw

    def read(self) -> bytes:
        """The next piece, which is empty at the end."""
        with _outages():
            return self._raw.read(PIECE)


class Connection:
    def __init__(self, invite: Invite) -> None:
        self._url = invite.url
        self._parts = urlsplit(invite.url)
        self._context = ssl.create_default_context(cadata=invite.certificate)
        self._context.minimum_version = ssl.TLSVersion.TLSv1_2
        # The certificate in an invite need not be a root.
        self._context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        self._open: http.client.HTTPSConnection | None = None
        self._used = 0.0

    def request(
        self, method: str, path: str, headers: dict[str, str], parcel: Payload | None = None
    ) -> Response:
        """Raises Outage for what may pass, and InputError for what will not."""
        # Firewalls forget an idle connection without a word, and a call on it would hang.
        if self._open and self._open.sock and time.monotonic() - self._used < SILENCE:
            try:
                return self._exchange(self._open, method, path, headers, parcel)
            except Outage as outage:
                # The other end may close a kept connection at any time: that is no outage yet.
                if isinstance(outage.__cause__, TimeoutError):
                    raise
        self.close()
        self._open = self._connect()
        return self._exchange(self._open, method, path, headers, parcel)

    def close(self) -> None:
        if self._open:
            self._open.close()
        self._open = None

    def _exchange(
        self,
        line: http.client.HTTPSConnection,
        method: str,
        path: str,
        headers: dict[str, str],
        parcel: Payload | None,
    ) -> Response:
        with _outages():
            line.request(method, self._parts.path.rstrip("/") + path, headers=headers)
        for piece in parcel.pieces() if parcel else ():
            with _outages():
                line.send(piece)
        with _outages():
            response = Response(line.getresponse())
        self._used = time.monotonic()
        return response

    def _connect(self) -> http.client.HTTPSConnection:
        target = self._parts.hostname or "", self._parts.port or 443
        proxy = _proxy(self._parts.netloc)
        host, port = proxy[:2] if proxy else target
        line = http.client.HTTPSConnection(host, port, timeout=_CONNECTING, context=self._context)
        if proxy:
            line.set_tunnel(*target, headers=proxy[2])
        try:
            line.connect()
        except (OSError, http.client.HTTPException) as error:
            line.close()
            raise self._diagnosis(error, bool(proxy)) from None
        line.sock.settimeout(SILENCE)
        return line

    def _diagnosis(self, error: Exception, proxied: bool) -> Exception:
        if isinstance(error, ssl.SSLCertVerificationError):
            return InputError(
                f"The certificate of {self._url} is not one that the invite trusts "
                f"({error.verify_message}), so nothing was sent. Check this machine's clock and "
                "that no proxy inspects TLS, or ask the operator for a current invite."
            )
        if isinstance(error, ssl.SSLError) and error.reason == "WRONG_VERSION_NUMBER":
            return InputError(f"{self._url} does not speak TLS. Ask the operator to check it.")
        if refusal := re.match("Tunnel connection failed: (40[1357])", str(error)):
            return InputError(
                f"The proxy refused a connection to {self._url} (HTTP status {refusal[1]}). "
                "Set HTTPS_PROXY=http://USER:PASSWORD@HOST:PORT, or have the address allowed."
            )
        return Outage(_reason(error) + ", through the proxy" * proxied)


def _proxy(netloc: str) -> tuple[str, int, dict[str, str]] | None:
    setting = getproxies().get("https")
    if not setting or proxy_bypass(netloc):
        return None
    try:
        parts = urlsplit(setting if "://" in setting else f"http://{setting}")
        if parts.scheme != "http" or not parts.hostname:
            raise ValueError
        port = parts.port or 80
    except ValueError:
        # The setting is not repeated, since it may hold a password.
        raise InputError(
            "HTTPS_PROXY is not of the form http://[USER:PASSWORD@]HOST:PORT. Mend or unset it."
        ) from None
    if parts.username is None:
        return parts.hostname, port, {}
    pair = f"{unquote(parts.username)}:{unquote(parts.password or '')}".encode()
    return parts.hostname, port, {"Proxy-Authorization": f"Basic {base64.b64encode(pair).decode()}"}


@contextmanager
def _outages() -> Iterator[None]:
    try:
        yield
    except (OSError, http.client.HTTPException) as error:
        raise Outage(_reason(error)) from error


def _reason(error: Exception) -> str:
    return printable(getattr(error, "strerror", None) or str(error) or type(error).__name__)[:200]
