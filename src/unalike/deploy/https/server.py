"""uvicorn in a thread of its own, which leaves signals to the main one."""

import asyncio
import socket
import ssl
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import uvicorn
from starlette.types import ASGIApp

from unalike.deploy.https.payloads import SILENCE

_GRACE = 1.0
_FILES = 8192


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.ready = threading.Event()
        self.stop: Callable[[], object] = lambda: None

    async def main_loop(self) -> None:
        loop, stopping = asyncio.get_running_loop(), asyncio.Event()
        self.stop = lambda: loop.call_soon_threadsafe(stopping.set)
        self.ready.set()
        await stopping.wait()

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


@contextmanager
def serving(
    app: ASGIApp,
    listener: socket.socket,
    context: ssl.SSLContext,
    fail: Callable[[BaseException], None],
) -> Iterator[None]:
    """Serve `app` for the length of the block. `fail` is told if the server dies."""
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
    config.load()
    config.ssl = context
    server = _Server(config)
    _allow_files()

    def run() -> None:
        try:
            asyncio.run(server.serve([listener]))
        except BaseException as error:
            fail(error)
        finally:
            server.ready.set()

    thread = threading.Thread(target=run, name="unalike-hub", daemon=True)
    thread.start()
    try:
        server.ready.wait()
        yield
    finally:
        server.ready.wait()
        # The loop is closed already if the server died.
        with suppress(RuntimeError):
            server.stop()
        thread.join(5 * _GRACE)


def _allow_files() -> None:
    """Each site takes a socket and a spooled file, and the usual limit is 1,024 in all."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _FILES if hard == resource.RLIM_INFINITY else min(_FILES, hard)
        if 0 <= soft < wanted:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
