"""Real hubs, links and proxies on loopback. Not a conftest, so these tests can run without one."""

import hashlib
import http.client
import json
import select
import socket
import ssl
import threading
import time
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from urllib.parse import quote, urlsplit

import pytest

from unalike.deploy.https import audit_log
from unalike.deploy.https.address import Address
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.task_client import TaskClient
from unalike.deploy.https.task_server import TaskServer

ANY_PORT = Address("127.0.0.1:0")


class Rig:
    def __init__(self, root, hub):
        self.root, self.folder, self.hub = root, root / "hub", hub
        self.said, self.links = [], []
        hub.roster.ensure(["a", "b"])
        hub.collect(0)
        self.invites = {name: Invite.read(hub.roster.invite(name)) for name in "ab"}

    def link(self, site="a"):
        invite = self.invites[site] if isinstance(site, str) else site
        self.links.append(TaskClient(invite, self.root / invite.name, self.said.append).__enter__())
        return self.links[-1]

    def connect(self):
        context = ssl.create_default_context(cadata=self.invites["a"].certificate)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        address = urlsplit(self.hub.url).netloc
        return closing(http.client.HTTPSConnection(address, timeout=10, context=context))

    def call(self, method, path, headers=(), content=None):
        with self.connect() as line:
            line.request(method, path, content, dict(headers))
            response = line.getresponse()
            return response.status, response.read().decode()

    def site(self, name="a"):
        return {"Authorization": f"Bearer {self.invites[name].secret}", "Unalike-Site": quote(name)}

    def operator(self):
        secret = json.loads((self.folder / "operator.json").read_text())["secret"]
        return {"Authorization": f"Bearer {secret}"}

    def events(self, side="hub"):
        return [entry["event"] for entry in audit_log.verify(self.root / side / "log.jsonl")]


@pytest.fixture(name="rig")
def running(tmp_path, monkeypatch):
    for name in ("https_proxy", "HTTPS_PROXY", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with TaskServer(tmp_path / "hub", ANY_PORT) as hub:
        rig = Rig(tmp_path, hub)
        yield rig
        for link in rig.links:
            link.__exit__()


def label(head, body):
    """The headers of a reply, written from the documentation and not by the code under test."""
    return {
        "Unalike-Head-Size": str(len(head)),
        "Unalike-Head-Sha256": hashlib.sha256(head).hexdigest(),
        "Unalike-Body-Size": str(len(body)),
        "Unalike-Body-Sha256": hashlib.sha256(body).hexdigest(),
        "Content-Length": str(len(head) + len(body)),
    }


def aside(job, *arguments):
    """A future of `job`, in a thread that cannot keep a failed test from ending."""
    future = Future()

    def run():
        try:
            future.set_result(job(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def until(holds, seconds=10):
    end = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < end, "it never came true"
        time.sleep(0.005)


@contextmanager
def listening(serve):
    """The port of a server that gives each connection to `serve`, one at a time."""

    def run():
        while True:
            with listener.accept()[0] as connection, suppress(OSError):
                serve(connection)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        aside(run)
        try:
            yield listener.getsockname()[1]
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


class Proxy:
    """A CONNECT proxy to one hub. `cut` bytes on, it breaks the connection, once."""

    def __init__(self, hub, credential=None):
        self.port, self.credential = urlsplit(hub.url).port, credential
        self.requests, self.cut = [], None

    def __call__(self, near):
        request = b""
        while not request.endswith(b"\r\n\r\n") and (byte := near.recv(1)):
            request += byte
        self.requests.append(request)
        if self.credential and b"Proxy-Authorization: Basic " + self.credential not in request:
            near.sendall(b"HTTP/1.1 407 Who\r\n\r\n")
            return
        with socket.create_connection(("127.0.0.1", self.port)) as far:
            near.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                source = select.select([near, far], [], [])[0][0]
                if not (piece := source.recv(1 << 16)):
                    return
                if self.cut is not None:
                    self.cut -= len(piece)
                    if self.cut < 0:
                        self.cut = None
                        return
                (far if source is near else near).sendall(piece)
