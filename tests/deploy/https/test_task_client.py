import base64
import errno
import os
import random
import ssl
import subprocess
import sys
from dataclasses import replace

import pytest
from deploy.https.rig import ANY_PORT, Proxy, aside, label, listening, running  # noqa: F401

from unalike.core.errors import InputError
from unalike.deploy.https import connection
from unalike.deploy.https.authority import renew_own
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.payloads import Body, BodyWriter
from unalike.deploy.https.task_client import Rejected
from unalike.deploy.https.task_server import TaskServer


def answering(certificate, status, headers, content):
    """What gives a connection this response: over TLS, if there is a `certificate`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if certificate:
        context.load_cert_chain(certificate)

    def serve(plain):
        with context.wrap_socket(plain, server_side=True) if certificate else plain as line:
            lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            line.recv(1 << 16)
            line.sendall(f"HTTP/1.1 {status} X\r\n{lines}\r\n".encode() + content)

    return serve


def scripted(rig, *responses):
    """A server with the hub's certificate that gives these responses, one a connection."""
    script = (answering(rig.folder / "wire" / "server.key", *own) for own in responses)
    return listening(lambda plain: next(script)(plain))


def at(rig, port):
    return rig.link(replace(rig.invites["a"], url=f"https://127.0.0.1:{port}"))


def test_a_coordinator_with_another_certificate_is_refused(rig, tmp_path):
    with TaskServer(tmp_path / "other", ANY_PORT) as other:
        link = rig.link(replace(Invite.read(other.roster.invite("a")), url=rig.hub.url))
    with pytest.raises(InputError, match="not one that the invite trusts"):
        aside(link.next).result(5)


@pytest.fixture
def remote(monkeypatch):
    """The coordinator counts as being on another machine."""
    monkeypatch.setattr(connection, "_LOOPBACK", ())


def test_a_transfer_that_a_proxy_breaks_is_made_again(rig, remote, monkeypatch):
    proxy, content = Proxy(rig.hub, base64.b64encode(b"me:p@ss")), os.urandom(400_000)
    rig.hub.post("a", {}, Body.of([content], rig.hub.spool), most=len(content))
    with listening(proxy) as port:
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@127.0.0.1:{port}")
        with rig.link() as link:
            proxy.cut = 200_000
            task = link.next()
            proxy.cut = 200_000
            assert link.reply(task, {}, task.body)
    assert rig.hub.collect(5)[0].body.read() == content
    assert [request.split()[1].decode() for request in proxy.requests] == [rig.hub.url[8:]] * 3
    assert list(link.spool.iterdir()) == [task.body.path]


def test_a_proxy_that_refuses_is_named_and_no_proxy_goes_round_it(rig, remote, monkeypatch):
    posted = rig.hub.post("a", {}, most=0)
    with listening(Proxy(rig.hub, b"needed")) as port:
        monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{port}")
        with pytest.raises(InputError, match=r"407.*HTTPS_PROXY"):
            aside(rig.link().next).result(5)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert rig.link().next().id == posted


def test_a_proxy_setting_that_cannot_be_used_is_refused_without_its_password(
    rig, remote, monkeypatch
):
    monkeypatch.setenv("HTTPS_PROXY", "ftp://me:hunter2@127.0.0.1:1")
    with pytest.raises(InputError, match="HTTPS_PROXY") as caught:
        rig.link().next()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "setting", ["NO_PROXY=localhost,fd00::/8", "ALL_PROXY=socks5://127.0.0.1:1", "HTTP_PROXY=x://y"]
)
def test_proxy_settings_for_other_programs_do_not_stop_a_site(rig, remote, monkeypatch, setting):
    posted = rig.hub.post("a", {}, most=0)
    monkeypatch.setenv(*setting.split("="))
    assert rig.link().next().id == posted


def test_loopback_never_goes_through_the_proxy(rig, monkeypatch):
    posted, proxy = rig.hub.post("a", {}, most=0), Proxy(rig.hub)
    with listening(proxy) as port:
        monkeypatch.setenv("HTTPS_PROXY", f"127.0.0.1:{port}")
        assert rig.link().next().id == posted and proxy.requests == []


@pytest.mark.parametrize("portal", ["redirect", "own certificate", "no TLS"])
@pytest.mark.parametrize("restarted", [False, True])
def test_a_site_waits_out_a_captive_portal(rig, tmp_path, portal, restarted):
    headers = {"Unalike-Protocol": 1, "Unalike-Task": "0" * 32, "Connection": "close"}
    task = answering(rig.folder / "wire" / "server.key", 200, headers | label(b"{}", b""), b"{}")
    obstacle, words = {
        "redirect": (answering(rig.folder / "wire" / "server.key", 302, {}, b""), "302"),
        "own certificate": (
            answering(renew_own(tmp_path, ["127.0.0.1"])[0], 200, {}, b""),
            "sign-in",
        ),
        "no TLS": (answering(None, 302, {}, b""), "sign-in"),
    }[portal]
    script = iter([task, obstacle, task])
    with listening(lambda plain: next(script)(plain)) as port:
        (link := at(rig, port)).next()
        if restarted:
            link.__exit__()
            link = at(rig, port)
        assert aside(link.next).result(10).id == "0" * 32
    assert words in rig.said[0] and "answers again" in rig.said[1]


def test_a_port_without_tls_is_named(rig):
    def serve(plain):
        plain.recv(1 << 16)
        plain.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with listening(serve) as port, pytest.raises(InputError, match="does not speak TLS"):
        aside(at(rig, port).next).result(5)


def test_patience_ends_an_outage_and_waiting_draws_nothing_from_random(rig):
    state = random.getstate()
    with listening(lambda plain: None) as port:
        assert aside(at(rig, port).next, 0.1).result(5) is None
    assert len(rig.said) == 1 and random.getstate() == state


def test_a_bad_gateway_and_a_damaged_task_are_one_outage(rig):
    headers = {"Unalike-Protocol": 1, "Unalike-Task": "0" * 32} | label(b"{}", b"abc")
    script = (502, {}, b"<html>"), (200, headers, b"{}abd"), (200, headers, b"{}abc")
    with scripted(rig, *script) as port:
        assert aside(at(rig, port).next).result(5).body.read() == b"abc"
    assert len(rig.said) == 2 and "502" in rig.said[0]


@pytest.mark.parametrize(
    ("response", "fault"),
    [
        ((404, {"Unalike-Protocol": 2}, b""), 'version "2" of the protocol'),
        ((200, {}, b"It works!"), "does not answer as a coordinator"),
    ],
)
def test_what_is_not_our_coordinator_is_not_waited_for(rig, response, fault):
    with scripted(rig, response) as port, pytest.raises(InputError, match=fault):
        aside(at(rig, port).next).result(5)


def test_faults_of_the_sites_own_disk_are_not_waited_out(rig, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    rig.hub.post("a", {"x": 1}, most=10**6)
    link = rig.link()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(BodyWriter, "add", full)
        aside(link.next).result(5)
    body = Body.of([bytes(10**5)], link.spool)
    body.path.write_bytes(b"x" * 10**5)
    with pytest.raises(Rejected, match="SHA-256"):
        aside(link.reply, link.next(), {}, body).result(5)


def test_a_reply_that_cannot_be_logged_is_not_sent(rig):
    rig.hub.post("a", {}, most=0)
    link, log = rig.link(), rig.root / "a" / "log.jsonl"
    task = link.next()
    log.unlink()
    log.mkdir()
    with pytest.raises(IsADirectoryError):
        link.reply(task, {})
    assert rig.hub.collect(0) == []


@pytest.mark.slow
def test_the_site_and_the_operator_load_no_library_of_the_coordinators():
    program = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import unalike.deploy.https.task_client, unalike.deploy.https.operator
"""
    absent = "torch numpy pydantic starlette uvicorn cryptography jinja2 prometheus_client"
    subprocess.run([sys.executable, "-c", program, *absent.split()], check=True)
