"""The coordinator's HTTPS server: uvicorn in a thread, around a mailbox of tasks for sites."""

import asyncio
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import uvicorn
from filelock import FileLock, Timeout
from starlette.types import ASGIApp

from unalike.core.errors import InputError
from unalike.deploy.https import operator
from unalike.deploy.https.address import Address
from unalike.deploy.https.audit_log import AuditLog
from unalike.deploy.https.callers import Authenticator
from unalike.deploy.https.checks import CheckBoard
from unalike.deploy.https.identity import Identity
from unalike.deploy.https.invites import Invite, Roster, hash_secret
from unalike.deploy.https.mailbox import Mailbox
from unalike.deploy.https.payloads import SILENCE, empty_spool
from unalike.deploy.https.routes import Routes

_GRACE = 1.0
_FILES = 8192
_SECONDS_A_REFRESH = 2.0


class TaskServer(Mailbox):
    """A server for the length of a `with` block. With no address it resumes on the stored one."""

    def __init__(
        self,
        folder: Path,
        address: Address | None,
        offer: dict[str, Any] | None = None,
        say: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`offer` goes into each invite, so that a site can weigh it before it calls.

        `say` tells the operator about the certificate, from any thread.
        """
        super().__init__()
        self._folder, self._address, self._offer = folder, address, offer or {}
        self.spool, self._say = folder / "spool", say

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
            self._identity = identity = Identity(wire, address, self._say)
            address.write(wire / "address.json")
            empty_spool(self.spool)
            log = stack.enter_context(closing(AuditLog.open(folder / "log.jsonl")))
            blank = Invite("", address.url, identity.trust, "", self._offer)
            self.url, self.roster = address.url, Roster(folder, blank, log, self.notice_change)
            self.roster.load()
            self._listening = listener.getsockname()[:2]
            secret = self._write_credential()
            self._refresh_identity()
            callers = Authenticator(self.roster, hash_secret(secret))
            checks = CheckBoard(wire, self._offer.get("run"))
            self.app = Routes(self, self.roster, callers, log, self.spool, checks).build_app()
            server = _Server(self.app, identity.context, self._refresh_identity)
            stack.enter_context(server.running(listener, self.fail))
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

    def _refresh_identity(self) -> None:
        if self._identity.refresh():
            self._write_credential()
        self.show(**self._identity.describe())

    def _write_credential(self) -> str:
        fingerprint = self._identity.certificate.fingerprint
        return operator.write_credential(self._folder, self._listening, fingerprint)


class _Server(uvicorn.Server):
    """It stops at once when told, where uvicorn's own looks ten times a second.

    It calls `refresh` every few seconds.
    """

    def __init__(self, app: ASGIApp, context: ssl.SSLContext, refresh: Callable[[], None]) -> None:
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
        self._context, self._refresh, self._ready = context, refresh, threading.Event()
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
        stopping = asyncio.wrap_future(self._stopping)
        while not (await asyncio.wait([stopping], timeout=_SECONDS_A_REFRESH))[0]:
            self._refresh()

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
