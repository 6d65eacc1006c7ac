"""The coordinator's HTTPS server: uvicorn in a thread, around a mailbox of tasks for sites.

`Address` says where it listens and where its sites call. It shows them the user's certificate, or
one from an authority of its own.
"""

import asyncio
import errno
import ipaddress
import os
import re
import secrets
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import uvicorn
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from filelock import FileLock, Timeout
from starlette.types import ASGIApp

from unalike.core.errors import InputError, quoted
from unalike.core.files import PRIVATE, damaged, read_record, replace_file, write_json
from unalike.deploy.https import operator
from unalike.deploy.https.audit_log import AuditLog
from unalike.deploy.https.checks import CheckBoard
from unalike.deploy.https.invites import Invite, Roster, hash_secret, is_trust, is_url
from unalike.deploy.https.mailbox import Mailbox
from unalike.deploy.https.payloads import SILENCE, empty_spool
from unalike.deploy.https.routes import Authenticator, Routes

_Authority = tuple[x509.Certificate, ec.EllipticCurvePrivateKey]

_GRACE = 1.0
_FILES = 8192
_PEM = serialization.Encoding.PEM
_PEM_CERTIFICATE = re.compile(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", re.DOTALL)
_REMEDIES = {
    errno.EADDRINUSE: "Stop the program that has the port, or give --listen another.",
    errno.EACCES: "Give --listen a port above 1023.",
}


@dataclass(frozen=True)
class Address:
    listen: str = "127.0.0.1:8443"
    public_url: str | None = None
    certificate: Path | None = None
    key: Path | None = None
    trust: Path | None = None

    @classmethod
    def read(cls, path: Path) -> "Address":
        listen, public_url, *files = read_record(path, *(field.name for field in fields(cls)))
        return cls(listen, public_url, *(Path(name) if name else None for name in files))

    def write(self, path: Path) -> None:
        # Absolute, as a resume may start elsewhere. Links stay links: a renewal repoints them.
        files = {"certificate": self.certificate, "key": self.key, "trust": self.trust}
        names = {key: file and str(Path(file).absolute()) for key, file in files.items()}
        where = {"format": 1, "listen": self.listen, "public_url": self.public_url}
        write_json(path, where | names, mode=PRIVATE)

    @property
    def host(self) -> str:
        return self.listen.rpartition(":")[0].strip("[]")

    @property
    def url(self) -> str:
        return (self.public_url or f"https://{self.listen}").rstrip("/")

    @property
    def hosts(self) -> list[str]:
        """The names under which the coordinator may be called."""
        hosts = [urlsplit(self.url).hostname or "", self.host, "localhost", "127.0.0.1", "::1"]
        return [host for host in dict.fromkeys(hosts) if not _is_everywhere(host)]

    def check(self) -> None:
        shape = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+):([0-9]{1,5})", self.listen)
        if not shape or int(shape[2]) > 65535 or not is_url(f"https://{shape[1]}"):
            raise InputError(
                f"--listen is {quoted(self.listen)}. Give HOST:PORT, such as 127.0.0.1:8443."
            )
        if self.public_url is None and _is_everywhere(self.host):
            raise InputError(
                f"--listen {self.listen} means every address of this machine, and so gives the "
                f"sites none to call. Add --public-url https://HOST:{shape[2]}."
            )
        if self.public_url is not None and (
            not is_url(self.public_url) or _is_everywhere(urlsplit(self.public_url).hostname or "")
        ):
            raise InputError(
                "--public-url must be https://HOST[:PORT][/PATH] in ASCII, with a host that the "
                "sites can reach, and with no password or query."
            )
        if (self.certificate is None) != (self.key is None):
            raise InputError("--certificate and --key go together. Give both, or neither.")

    def bind(self) -> tuple[socket.socket, "Address"]:
        """A listening socket, and this address with the port that it got."""
        host, _, port = self.listen.rpartition(":")
        try:
            found = socket.getaddrinfo(self.host, int(port), type=socket.SOCK_STREAM)
            family, _, _, _, place = min(found, key=lambda way: way[0] != socket.AF_INET)
            # It sets SO_REUSEADDR, so a resume need not wait for the old connections to lapse.
            listener = socket.create_server(place, family=family, backlog=2048)
        except OSError as error:
            code = error.errno or 0
            reason = os.strerror(code) if code > 0 else error.strerror
            remedy = _REMEDIES.get(code, "Give --listen an address of this machine.")
            raise InputError(f"Cannot listen on {self.listen}: {reason}. {remedy}") from None
        # Accepted connections inherit this. Without it each response waits 40 ms for an ACK.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener, replace(self, listen=f"{host}:{listener.getsockname()[1]}")


def _is_everywhere(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return bool(re.fullmatch("[0.]+", host))


class TaskServer(Mailbox):
    """A server for the length of a `with` block. With no address it resumes on the stored one."""

    def __init__(
        self, folder: Path, address: Address | None, offer: dict[str, Any] | None = None
    ) -> None:
        """`offer` goes into each invite, so that a site can weigh it before it calls."""
        super().__init__()
        self._folder, self._address, self._offer = folder, address, offer or {}
        self.spool = folder / "spool"

    def __enter__(self) -> Self:
        folder, wire = self._folder, self._folder / "wire"
        address = self._address or Address.read(wire / "address.json")
        address.check()
        wire.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(wire / "lock", timeout=0, thread_local=False))
            except Timeout:
                message = f"{folder} is in use by another coordinator. Stop that one first."
                raise InputError(message) from None
            listener, address = address.bind()
            stack.enter_context(listener)
            context, fingerprint, trust = _load_identity(wire, address)
            address.write(wire / "address.json")
            empty_spool(self.spool)
            log = stack.enter_context(closing(AuditLog.open(folder / "log.jsonl")))
            blank = Invite("", address.url, trust, "", self._offer)
            self.url, self.roster = address.url, Roster(folder, blank, log, self.notice_change)
            self.roster.load()
            secret = operator.write_credential(folder, listener.getsockname()[:2], fingerprint)
            callers = Authenticator(self.roster, hash_secret(secret))
            checks = CheckBoard(wire, self._offer.get("run"))
            self.app = Routes(self, self.roster, callers, log, self.spool, checks).build_app()
            stack.enter_context(_Server(self.app, context).running(listener, self.fail))
            stack.callback(self.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def active(self) -> list[str]:
        """The invited sites that are neither revoked nor dropped."""
        return [name for name, entry in self.roster.sites.items() if entry.state == "active"]

    def finish(self, patience: float) -> None:
        """Answer every poll with the end, and wait until each active site has heard it."""
        with self.lock:
            self.finished = True
            self._wake(*self._queues)
            self._wait(lambda: all(self._queues[site].knows_end for site in self.active), patience)


class _Server(uvicorn.Server):
    """It stops at once when told, where uvicorn's own looks ten times a second."""

    def __init__(self, app: ASGIApp, context: ssl.SSLContext) -> None:
        config = uvicorn.Config(
            app,
            http="h11",
            ws="none",
            lifespan="off",
            log_config=None,
            # It reports a download that a site broke off as an error.
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=SILENCE + 15,
        )
        super().__init__(config)
        self._context, self._ready = context, threading.Event()
        self._stopping: Future[None] = Future()

    @contextmanager
    def running(
        self, listener: socket.socket, fail: Callable[[BaseException], None]
    ) -> Iterator[None]:
        """Serve in a thread for the length of the block. `fail` is told if the server dies."""

        def run() -> None:
            try:
                asyncio.run(self.serve([listener]))
            except BaseException as error:
                fail(error)
            finally:
                self._ready.set()

        self.config.load()
        self.config.ssl = self._context
        _allow_files()
        thread = threading.Thread(target=run, name="unalike-hub", daemon=True)
        thread.start()
        try:
            self._ready.wait()
            yield
        finally:
            self._stopping.cancel()
            thread.join(5 * _GRACE)

    async def main_loop(self) -> None:
        self._ready.set()
        await asyncio.wait([asyncio.wrap_future(self._stopping)])

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # uvicorn's own waits for each site to return the TLS farewell, which one at work won't.
        for server in self.servers:
            server.close()
        for _ in range(2):
            if self.server_state.tasks:
                await asyncio.wait(self.server_state.tasks, timeout=_GRACE)
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await asyncio.sleep(0)


def _allow_files() -> None:
    """Each site takes a socket and a spooled file, and the usual limit is 1,024 in all."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _FILES if hard == resource.RLIM_INFINITY else min(_FILES, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _load_identity(folder: Path, address: Address) -> tuple[ssl.SSLContext, str, str | None]:
    """The server's context, the SHA-256 of its certificate, and what the invites are to trust.

    They come from the user's files, or else from an authority of its own, kept in `folder`.
    """
    trust = _read_certificates(address.trust, "--trust") if address.trust else None
    if address.certificate and address.key:
        chain, key = address.certificate, address.key
    else:
        authority = _load_authority(folder)
        trust = trust or authority[0].public_bytes(_PEM).decode()
        # Sites trust the authority, so this one is made anew: it never lapses or lacks a host.
        chain = key = folder / "server.key"
        replace_file(key, _issue(authority, address.hosts), mode=PRIVATE)
    served = x509.load_pem_x509_certificate(_read_certificates(chain, "--certificate").encode())
    if served.not_valid_after_utc < datetime.now(UTC):
        raise InputError(f"{chain} expired on {served.not_valid_after_utc:%Y-%m-%d}. Renew it.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        # Given no password, OpenSSL would stop to ask for one.
        context.load_cert_chain(chain, key, password="")
    except OSError:
        raise InputError(
            f"{key} cannot be read as the key of {chain}. "
            "Give --key the matching private key, in PEM and without a password."
        ) from None
    return context, served.fingerprint(hashes.SHA256()).hex(), trust


def _read_certificates(path: Path, option: str) -> str:
    """The certificates alone, so that a key in the same file never reaches an invite."""
    try:
        blocks = _PEM_CERTIFICATE.findall(Path(path).read_text("latin-1"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give {option} a certificate in PEM.") from None
    if not is_trust(pem := "".join(f"{block}\n" for block in blocks)):
        raise InputError(f"{path}: no certificate in it. Give {option} a certificate in PEM.")
    return pem


def _load_authority(folder: Path) -> _Authority:
    # One file holds both halves, so that no kill can part them.
    path, public = folder / "authority.key", folder / "authority.pem"
    if not path.exists() and not public.exists():
        replace_file(path, _issue(None, []), mode=PRIVATE)
    try:
        signer = serialization.load_pem_private_key(path.read_bytes(), None)
        authority = x509.load_pem_x509_certificate(path.read_bytes())
    except (FileNotFoundError, ValueError):
        raise damaged(path) from None
    if not isinstance(signer, ec.EllipticCurvePrivateKey):
        raise damaged(path)
    if not public.exists():
        replace_file(public, authority.public_bytes(_PEM), mode=0o644)
    return authority, signer


def _issue(authority: _Authority | None, hosts: list[str]) -> bytes:
    """A new key and its certificate, in PEM: a server's, or with no `authority` an authority's."""
    key, now, signs = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC), not authority
    name = f"unalike authority {secrets.token_hex(4)}" if signs else "unalike coordinator"
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    issuer, signer = (authority[0].subject, authority[1]) if authority else (subject, key)
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs,
        crl_sign=signs,
        encipher_only=False,
        decipher_only=False,
    )
    draft = (
        x509.CertificateBuilder()
        .issuer_name(issuer)
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # A site's clock may be behind.
        .not_valid_before(now - timedelta(days=2))
        .not_valid_after(now + timedelta(days=3650 if signs else 820))
        .add_extension(x509.BasicConstraints(signs, 0 if signs else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )
    if authority:
        for extension in (
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.SubjectAlternativeName(map(_encode_host, hosts)),
        ):
            draft = draft.add_extension(extension, critical=False)
    pem = key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return pem + draft.sign(signer, hashes.SHA256()).public_bytes(_PEM)


def _encode_host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
