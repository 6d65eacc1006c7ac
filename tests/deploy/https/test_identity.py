"""Certificates as a consortium's IT makes them: with the `openssl` command."""

import shutil
import socket
import ssl
import subprocess
import time
from contextlib import contextmanager
from dataclasses import replace
from urllib.parse import urlsplit

import pytest
from deploy.https.rig import ANY_PORT, Rig, aside, until

import unalike
from unalike.api import admin
from unalike.core.errors import InputError
from unalike.deploy.https import connection, identity, task_server
from unalike.deploy.https.identity import Identity, check_certificate
from unalike.deploy.https.task_server import TaskServer
from unalike.deploy.https.trust import make_site_context

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="It needs openssl.")

MENDED = "-addext keyUsage=critical,keyCertSign,cRLSign"


class InHouse:
    """An authority, and the files of an `address` whose certificate it signs."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        files = {"certificate": "hub.pem", "key": "hub.key", "trust": "ca.pem"}
        self.address = replace(ANY_PORT, **{key: folder / own for key, own in files.items()})
        self.make_key("ca.key")
        self.make_key("hub.key")

    def run(self, command):
        words = ["openssl", *command.split()]
        subprocess.run(words, cwd=self.folder, check=True, capture_output=True)

    def make_key(self, name):
        self.run(f"genpkey -algorithm EC -pkeyopt ec_paramgen_curve:P-256 -out {name}")

    def found(self, options=f"{MENDED} -days 900"):
        self.run(f"req -x509 -key ca.key -subj /CN=consortium -out ca.pem {options}")
        return self

    def sign(self, days=90, names="IP:127.0.0.1", options=""):
        (self.folder / "hub.ext").write_text(
            f"subjectAltName={names}\nauthorityKeyIdentifier=keyid"
        )
        self.run("req -new -key hub.key -subj /CN=hub -out hub.csr")
        own = f"-extfile hub.ext -days {days} -out hub.pem {options}"
        self.run(f"x509 -req -in hub.csr -CA ca.pem -CAkey ca.key -CAcreateserial {own}")
        return self.address


@pytest.fixture
def house(tmp_path):
    return InHouse(tmp_path / "house")


@pytest.fixture
def serving(tmp_path, monkeypatch):
    monkeypatch.setattr(task_server, "_SECONDS_A_REFRESH", 0.02)

    @contextmanager
    def serving(address):
        told = []
        with TaskServer(tmp_path / "hub", address, say=told.append) as hub:
            rig = Rig(tmp_path, hub)
            yield rig, told
            for link in rig.links:
                link.__exit__()

    return serving


def test_serve_refuses_an_authority_that_fails_strict_checking_and_its_remedy_works(
    house, tmp_path, serving, monkeypatch
):
    monkeypatch.setattr("unalike.api.sites._coordinate", lambda *_: pytest.fail("It served."))
    address = house.found("").sign()
    with pytest.raises(InputError, match=r"Python 3\.13.*key usage") as refusal:
        unalike.serve(None, tmp_path / "hub", clients="a,b", target="y", **vars(address))
    assert MENDED in str(refusal.value) and not (tmp_path / "hub").exists()
    house.found(MENDED)
    check_certificate(address, invited=False)
    with serving(address) as (rig, told):
        assert rig.call("GET", "/health")[0] == 200 and told == []


def test_a_strict_site_is_told_the_true_cause_and_not_to_check_its_clock(
    house, serving, monkeypatch
):
    def strict(trust):
        (context := make_site_context(trust)).verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    address = house.found("").sign()
    check_certificate(address, invited=True)
    monkeypatch.setattr(connection, "make_site_context", strict)
    with serving(address) as (rig, told), pytest.raises(InputError, match=MENDED) as refusal:
        aside(rig.link().next).result(10)
    assert "clock" not in str(refusal.value) and MENDED in told[0]


def test_serve_refuses_another_host_another_authority_and_an_expired_certificate(house, tmp_path):
    address, other = house.found().sign(names="DNS:hub.test"), InHouse(tmp_path / "other").found()
    named = replace(address, listen="127.0.0.1:8443", public_url="https://hub.test:8443")
    check_certificate(named, invited=False)
    for trust in (address.trust, None):
        with pytest.raises(InputError, match=r"127\.0\.0\.1 in its subjectAltName"):
            check_certificate(replace(address, trust=trust), invited=False)
    with pytest.raises(InputError, match="Give --trust the authority that signed"):
        check_certificate(replace(named, trust=other.address.trust), invited=False)
    # On another port a proxy may answer, with a certificate of its own.
    proxied = replace(named, public_url="https://hub.test", trust=other.address.trust)
    check_certificate(proxied, invited=False)
    with pytest.raises(InputError, match=r"has expired\. Renew it"):
        check_certificate(house.sign(days=-1), invited=True)


@pytest.mark.filterwarnings("error")
def test_certificates_with_serial_zero_are_left_to_ssl(house, tmp_path):
    address = house.found(f"{MENDED} -set_serial 0").sign(options="-set_serial 0")
    assert Identity(tmp_path, address, print).trust == address.trust.read_text()


@pytest.mark.parametrize(
    ("authority", "own", "words"),
    [(900, 10, "hub.pem expires on"), (10, 90, "The authority that the invites trust expires")],
)
def test_the_operator_is_warned_of_an_expiry_ahead_and_each_day(
    house, serving, monkeypatch, authority, own, words
):
    with serving(house.found(f"{MENDED} -days {authority}").sign(own)) as (rig, told):
        status = admin.status(rig.folder)
        assert status["certificate_days"] == pytest.approx(10, abs=0.01)
        assert words in status["warnings"][0] and told == [f"Warning: {status['warnings'][0]}"]
        assert "unalike_certificate_days " in rig.call("GET", "/metrics", rig.operator())[1]
        monkeypatch.setattr(identity, "_count_days", lambda at: (at - time.time()) / 86400 - 1)
        until(lambda: len(told) == 2)
        assert "within 10 days" in told[0] and "within 9 days" in told[1]


def test_sites_wait_out_an_expired_certificate_which_is_renewed_without_a_restart(
    house, tmp_path, serving
):
    address, lapsed = house.found().sign(days=-1), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    lapsed.load_cert_chain(address.certificate, address.key)
    with serving(house.sign()) as (rig, told):
        # As it is once its time has run out.
        own = rig.hub._identity
        own.certificate = replace(own.certificate, context=lapsed, expires=time.time() - 1)
        posted, polling = rig.hub.post("a", {}, most=0), aside(rig.link().next)
        until(lambda: rig.said and told)
        assert "has expired" in rig.said[0] and "expired on" in told[0] and not polling.done()
        house.make_key("hub.key")
        house.sign(days=200)
        assert polling.result(30).id == posted
        assert admin.status(rig.folder)["certificate_days"] == pytest.approx(200, abs=0.01)
        assert admin.status(rig.folder)["warnings"] == []


def test_a_renewal_that_sites_would_refuse_is_not_served(house, serving):
    def warns_of(words):
        until(lambda: any("still served" in own and words in own for own in told))
        assert rig.call("GET", "/health")[0] == 200

    with serving(house.found().sign()) as (rig, told):
        house.make_key("hub.key")
        warns_of("matching private key")
        house.sign(names="DNS:other.test")
        warns_of("subjectAltName")


def test_its_own_certificate_is_renewed_before_it_expires(serving):
    def shown():
        with socket.create_connection(("127.0.0.1", urlsplit(rig.hub.url).port)) as plain:
            context = make_site_context(rig.invites["a"].certificate)
            with context.wrap_socket(plain, server_hostname="127.0.0.1") as line:
                return line.getpeercert(True)

    with serving(ANY_PORT) as (rig, told):
        first, own = shown(), rig.hub._identity
        own.certificate = replace(own.certificate, expires=time.time() + 40 * 86400)
        until(lambda: told)
        assert shown() != first and admin.status(rig.folder)["certificate_days"] > 800
