"""How the operator's commands reach a running coordinator, with the credential in its folder."""

import hashlib
import http.client
import json
import secrets
import ssl
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import quote

from unalike.core.errors import InputError
from unalike.core.files import read_record, write_record
from unalike.deploy.https import payloads

_FILE = "operator.json"
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def write_credential(folder: Path, listening: tuple[str, int], fingerprint: str) -> str:
    """Note where the coordinator listens, and return the operator's secret, old or new."""
    path, (host, port) = folder / _FILE, listening
    secret = read_record(path, "secret")[0] if path.exists() else secrets.token_urlsafe(32)
    place = {"host": _LOOPBACK.get(host, host), "port": port, "fingerprint": fingerprint}
    write_record(path, place | {"secret": secret})
    return secret


def call(folder: Path, command: str, site: str = "") -> dict[str, Any]:
    """Ask for the `status`, or `invite`, `revoke` or `drop` a site."""
    versioned = "POST", f"/v{payloads.VERSION}/{command}"
    method, route = ("GET", "/status") if command == "status" else versioned
    path = folder / _FILE
    if not path.exists():
        raise InputError(
            f"{folder} is not a coordinator's directory: it has no {_FILE}. "
            "Give the directory that `unalike serve` wrote."
        )
    host, port, fingerprint, secret = read_record(path, "host", "port", "fingerprint", "secret")
    # The user's own certificate need not name the local address, so it is pinned instead.
    # Unlike httpx, `http.client` shows the certificate before anything is sent.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    headers = {
        "Authorization": f"Bearer {secret}",
        payloads.SITE: quote(site, safe="", errors="replace"),
    }
    absent = f"The coordinator of {folder} is not running"
    remedy = f"If the run is unfinished, start it with `unalike resume {folder}`."
    try:
        with closing(http.client.HTTPSConnection(host, port, timeout=30, context=context)) as line:
            line.connect()
            if hashlib.sha256(line.sock.getpeercert(True) or b"").hexdigest() != fingerprint:
                raise InputError(f"{absent}: another program has port {port}. {remedy}")
            line.request(method, route, headers=headers)
            response = line.getresponse()
            content = response.read()
    except (OSError, http.client.HTTPException):
        raise InputError(f"{absent}, or does not answer on {host}:{port}. {remedy}") from None
    if response.status != 200:
        raise InputError(payloads.read_error(response.status, content)[1])
    return json.loads(content)
