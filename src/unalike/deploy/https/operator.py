"""The operator's commands. They call the running coordinator with the credential in its folder."""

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
from unalike.deploy.https.connection import Complaint

_FILE = "operator.json"
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def status(folder: Path) -> dict[str, Any]:
    return _call(folder, "GET", "/status")


def invite(folder: Path, name: str) -> Path:
    _call(folder, "POST", f"/v{payloads.VERSION}/invite", name)
    return folder / "invites" / f"{name}.json"


def revoke(folder: Path, name: str) -> None:
    """End the site's secret. A new invite gives it another."""
    _call(folder, "POST", f"/v{payloads.VERSION}/revoke", name)


def drop(folder: Path, name: str) -> None:
    """Stop waiting for the site, until it next asks for a task."""
    _call(folder, "POST", f"/v{payloads.VERSION}/drop", name)


def appoint(folder: Path, host: str, port: int, fingerprint: str) -> str:
    """Note where the coordinator listens, and return the operator's secret, old or new."""
    path = folder / _FILE
    secret = read_record(path, "secret")[0] if path.exists() else secrets.token_urlsafe(32)
    place = {"host": _LOOPBACK.get(host, host), "port": port, "fingerprint": fingerprint}
    write_record(path, place | {"secret": secret})
    return secret


def _call(folder: Path, method: str, route: str, name: str = "") -> dict[str, Any]:
    path = folder / _FILE
    if not path.exists():
        raise InputError(
            f"{folder} is not a coordinator's directory: it has no {_FILE}. "
            "Give the directory that `unalike serve` wrote."
        )
    host, port, fingerprint, secret = read_record(path, "host", "port", "fingerprint", "secret")
    # The user's own certificate need not name the local address, so it is pinned instead.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    headers = {
        "Authorization": f"Bearer {secret}",
        payloads.SITE: quote(name, safe="", errors="replace"),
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
        raise InputError(Complaint.read(response.status, content).message)
    return json.loads(content)
