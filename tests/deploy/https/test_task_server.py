import errno
import gc
import os
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
import tracemalloc
from dataclasses import replace
from pathlib import Path

import pytest
from deploy.https.rig import ANY_PORT, aside, running, until  # noqa: F401

from unalike.api import admin
from unalike.core.errors import InputError
from unalike.core.files import read_record
from unalike.deploy.https import audit_log
from unalike.deploy.https.address import Address
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.mailbox import Refused
from unalike.deploy.https.payloads import PIECE, Body, BodyWriter
from unalike.deploy.https.task_client import Rejected
from unalike.deploy.https.task_server import TaskServer


def test_a_task_and_its_reply_cross_whole_and_both_logs_agree(rig):
    link = rig.link()
    for size in (0, 10, PIECE, PIECE + 1, 1_100_000):
        content = os.urandom(size)
        head = {"op": "fit", "round": size, "sends": {"update": 3}, "other": "é"}
        posted = rig.hub.post("a", head, Body.of([content], rig.hub.spool), most=size)
        task = link.next()
        assert (task.id, task.head, task.body.read()) == (posted, head, content)
        assert link.reply(task, head, Body.of([content[::-1]], link.spool))
        (answer,) = rig.hub.collect(5)
        assert (answer.task, answer.site, answer.head, answer.retries) == (posted, "a", head, 0)
        assert answer.body.read() == content[::-1]
    ours, theirs = rig.folder / "log.jsonl", rig.root / "a" / "log.jsonl"
    for entry in (audit_log.verify(ours, theirs)[-1], audit_log.verify(theirs, ours)[-1]):
        assert (entry["event"], entry["sends"]) == ("reply-accepted", {"update": 3})
        assert entry["body_sha256"] == answer.body.sha256
        assert "peer" in entry and "other" not in entry
    assert rig.events("a")[:3] == ["task-received", "reply-sent", "reply-accepted"]


def test_the_oldest_task_is_served_until_it_is_answered_and_only_once_accepted(rig):
    first, second = (rig.hub.post("a", {}, most=0) for _ in range(2))
    link = rig.link()
    assert link.next().id == first
    task = link.next()
    assert task.id == first
    assert link.reply(task, {"x": 1}) and link.reply(task, {"x": 1})
    assert not link.reply(task, {"x": 2})
    assert [(answer.head, answer.retries) for answer in rig.hub.collect(5)] == [({"x": 1}, 2)]
    assert link.reply(task, {"x": 1}) and rig.hub.collect(0) == []
    assert link.next().id == second


def test_a_task_that_is_withdrawn_during_its_check_is_stale(rig):
    posted = rig.hub.post("a", {}, most=0, check=lambda *_: rig.hub.withdraw(posted))
    link = rig.link()
    assert not link.reply(link.next(), {})
    assert rig.hub.collect(0) == [] and not rig.hub.pending(posted)


def test_a_refused_reply_leaves_the_task_open(rig):
    def check(head, body):
        assert threading.current_thread().name != "unalike-hub"
        if head["rows"] < 0:
            raise Refused("No negative rows.")

    rig.hub.post("a", {}, most=3, check=check)
    link = rig.link()
    task = link.next()
    for head, size, reason in [
        ({"rows": -1}, 0, "No negative rows"),
        ({}, 0, "KeyError"),
        ({"rows": float("nan")}, 0, "null"),
        ({"rows": 1}, 4, "4 bytes, and at most 3"),
        ({"rows": 1}, 900_000, "at most 3"),
        ({"rows": 1}, 3_000_000, "at most 3"),
    ]:
        with pytest.raises(Rejected, match=reason):
            link.reply(task, head, Body.of([bytes(size)], link.spool))
    assert rig.hub.collect(0) == [] and rig.said == []
    assert link.reply(task, {"rows": 1})


def test_spooled_files_go_without_waiting_for_the_cycle_collector(rig):
    def check(head, body):
        if not head:
            raise Refused("No.")

    link = rig.link()
    rig.hub.post("a", {}, Body.of([bytes(10**5)], rig.hub.spool), most=10**5, check=check)
    gc.disable()
    try:
        task = link.next()
        with pytest.raises(Rejected):
            link.reply(task, {}, task.body)
        assert link.reply(task, {"x": 1}, task.body) and rig.hub.collect(5)
        until(lambda: not list(rig.hub.spool.iterdir()), 2)
    finally:
        gc.enable()


def test_a_dropped_site_loses_its_tasks_and_returns_by_polling(rig):
    link, posted = rig.link(), rig.hub.post("a", {}, most=0)
    assert not rig.hub.present("a")
    task, collecting = link.next(), aside(rig.hub.collect, 30)
    assert rig.hub.present("a")
    admin.drop(rig.folder, "a")
    assert collecting.result(5) == [] and not rig.hub.pending(posted)
    assert not link.reply(task, {}) and rig.hub.active == ["b"]
    polling = aside(link.next)
    until(lambda: rig.hub.active == ["a", "b"])
    posted = rig.hub.post("a", {}, most=0)
    assert polling.result(5).id == posted


def test_revoking_ends_a_poll_and_a_new_invite_has_a_new_secret(rig):
    polling = aside(rig.link().next)
    until(lambda: rig.hub.present("a"))
    admin.revoke(rig.folder, "a")
    with pytest.raises(InputError, match="new invite"):
        polling.result(5)
    rig.hub.roster.ensure(["a"])
    assert (list(rig.hub.roster.sites), rig.hub.active) == (["a", "b"], ["b"])
    invite = Invite.read(admin.invite(rig.folder, "a"))
    posted = rig.hub.post("a", {}, most=0)
    assert rig.call("GET", "/v1/task", rig.site())[0] == 401
    assert rig.link(invite).next().id == posted and rig.hub.active == ["a", "b"]


def test_finishing_waits_for_every_active_site_and_no_other(rig):
    finishing = aside(rig.hub.finish, 30)
    assert aside(rig.link().next).result(5) is None
    time.sleep(0.05)
    assert not finishing.done()
    admin.drop(rig.folder, "b")
    finishing.result(5)


def test_a_site_outlasts_a_restart_and_its_old_reply_is_stale(rig):
    link = rig.link()
    rig.hub.post("a", {}, most=0)
    task = link.next()
    admin.drop(rig.folder, "b")
    rig.hub.__exit__()
    with pytest.raises(InputError, match=r"not running.*unalike resume"):
        admin.status(rig.folder)
    (rig.hub.spool / "left.body").touch()
    replying = aside(link.reply, task, {})
    until(lambda: rig.said)
    with TaskServer(rig.folder, None) as hub:
        assert (hub.url, list(hub.roster.sites), hub.active) == (rig.hub.url, ["a", "b"], ["a"])
        assert replying.result(10) is False and list(hub.spool.iterdir()) == []
    assert ["Waiting" in line for line in rig.said] == [True, False]


def test_a_full_disk_is_raised_in_the_engine_and_the_site_tries_again(rig, monkeypatch):
    def full(filling):
        monkeypatch.undo()
        raise OSError(errno.ENOSPC, "No space left on device")

    link = rig.link()
    rig.hub.post("a", {}, most=10**6)
    task, body = link.next(), Body.of([bytes(10**5)], link.spool)
    monkeypatch.setattr(BodyWriter, "seal", full)
    assert link.reply(task, {}, body) and "No space" in rig.said[0]
    with pytest.raises(OSError, match="No space"):
        rig.hub.collect(5)
    (answer,) = rig.hub.collect(5)
    assert answer.retries == 1 and list(rig.hub.spool.iterdir()) == [answer.body.path]


def test_a_folder_or_a_port_that_is_in_use_is_refused(rig, tmp_path):
    with pytest.raises(InputError, match="another coordinator"), TaskServer(rig.folder, ANY_PORT):
        pass
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = Address(f"127.0.0.1:{taken.getsockname()[1]}")
        with (
            pytest.raises(InputError, match="--listen another"),
            TaskServer(tmp_path / "x", address),
        ):
            pass


@pytest.mark.parametrize(
    ("address", "remedy"),
    [
        (Address("0.0.0.0:8443"), "Add --public-url"),
        (Address("[::]:8443"), "Add --public-url"),
        (Address("8443"), "HOST:PORT"),
        (Address("localhost:70000"), "HOST:PORT"),
        (Address(public_url="http://example.org"), "must be https"),
        (Address(public_url="https://me:word@example.org"), "no password"),
        (Address(key="key.pem"), "go together"),
    ],
)
def test_a_bad_address_is_refused_before_anything_listens(tmp_path, address, remedy):
    with pytest.raises(InputError, match=remedy), TaskServer(tmp_path, address):
        pass
    assert not list(tmp_path.iterdir())


def test_a_new_public_url_reaches_the_invites_and_the_certificate(rig):
    rig.hub.__exit__()
    with TaskServer(rig.folder, replace(ANY_PORT, public_url="https://hub.example/fl/")) as hub:
        invite = Invite.read(hub.roster.invite("a"))
        assert invite == replace(rig.invites["a"], url="https://hub.example/fl")
        context = ssl.create_default_context(cadata=invite.certificate)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        place = "127.0.0.1", read_record(rig.folder / "operator.json", "port")[0]
        for host in ("hub.example", "localhost"):
            context.wrap_socket(socket.create_connection(place), server_hostname=host).close()
        with pytest.raises(ssl.SSLCertVerificationError):
            context.wrap_socket(socket.create_connection(place), server_hostname="other.example")


def test_the_users_certificate_is_served_and_its_key_stays_out_of_invites(rig, tmp_path):
    both, signer = rig.folder / "wire" / "server.key", rig.folder / "wire" / "authority.key"
    address = replace(ANY_PORT, certificate=both, key=both)
    with TaskServer(tmp_path / "public", address) as hub:
        assert Invite.read(hub.roster.invite("a")).certificate is None
        assert admin.status(tmp_path / "public")["sites"][0]["name"] == "a"
    with TaskServer(tmp_path / "private", replace(address, trust=signer)) as hub:
        invite = Invite.read(hub.roster.invite("c"))
        posted = hub.post("c", {}, most=0)
        assert "PRIVATE" not in invite.certificate and rig.link(invite).next().id == posted
    for change, fault in [
        ({"key": signer}, "matching private key"),
        ({"certificate": tmp_path / "absent.pem"}, "Give --certificate"),
        ({"trust": rig.folder / "log.jsonl"}, "Give --trust"),
    ]:
        with (
            pytest.raises(InputError, match=fault),
            TaskServer(tmp_path / "x", replace(address, **change)),
        ):
            pass


@pytest.mark.filterwarnings("error::cryptography.utils.CryptographyDeprecationWarning")
def test_the_systems_bundle_of_roots_is_trusted_whole(tmp_path):
    if not (bundle := ssl.get_default_verify_paths().cafile):
        pytest.skip("This system has no bundle of roots.")
    with TaskServer(tmp_path, replace(ANY_PORT, trust=bundle)) as hub:
        trusted = Invite.read(hub.roster.invite("a")).certificate
    assert trusted.count(ssl.PEM_HEADER) == Path(bundle).read_text().count(ssl.PEM_HEADER) > 1


@pytest.mark.slow
def test_listening_on_every_ipv6_address_takes_ipv4_too():
    # In a network namespace, where every address is loopback.
    alone = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("No network namespace can be made here.")
    if not socket.has_dualstack_ipv6():
        pytest.skip("This system has no IPv6.")
    program = """
import socket
from unalike.deploy.https.address import Address
listener, _ = Address("[::]:8443").bind()
for host in ("127.0.0.1", "::1"):
    socket.create_connection((host, 8443), timeout=10).close()
"""
    subprocess.run([*alone, sys.executable, "-c", program], check=True)


def test_the_operators_secret_is_not_sent_to_a_stranger_on_the_port(rig, tmp_path):
    rig.hub.__exit__()
    with (
        TaskServer(tmp_path / "other", replace(ANY_PORT, listen=rig.hub.url[8:])),
        pytest.raises(InputError, match="another program has port"),
    ):
        admin.status(rig.folder)


@pytest.mark.slow
def test_a_large_body_is_never_held_in_memory(rig):
    link, size = rig.link(), 64 << 20
    tracemalloc.start()
    try:
        body = Body.of((bytes(1 << 20) for _ in range(64)), rig.hub.spool)
        rig.hub.post("a", {}, body, most=size)
        task = link.next()
        assert link.reply(task, {}, task.body)
        assert tracemalloc.get_traced_memory()[1] < size / 8
    finally:
        tracemalloc.stop()
    assert rig.hub.collect(5)[0].body.sha256 == body.sha256


@pytest.mark.exhaustive
@pytest.mark.slow
def test_500_sites_poll_at_once(rig):
    def work(link):
        while task := link.next():
            assert link.reply(task, {"name": link.invite.name}, task.body)

    hub, names = rig.hub, [f"site {number}" for number in range(500)]
    hub.roster.ensure(names)
    admin.drop(rig.folder, "a")
    admin.drop(rig.folder, "b")
    sites = [aside(work, rig.link(Invite.read(hub.roster.invite(name)))) for name in names]
    until(lambda: all(map(hub.present, names)), 120)
    body = Body.of([bytes(1000)], hub.spool)
    for _ in range(2):
        posted, answered = {hub.post(name, {}, body, most=1000): name for name in names}, {}
        end = time.monotonic() + 120
        while len(answered) < 500 and time.monotonic() < end:
            answered |= {answer.task: answer.head["name"] for answer in hub.collect(5)}
        assert answered == posted
    hub.finish(60)
    assert [site.result(60) for site in sites] == [None] * 500
