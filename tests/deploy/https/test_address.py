import socket
import ssl
from dataclasses import replace
from pathlib import Path

import pytest
from deploy.https.rig import ANY_PORT, running  # noqa: F401

from unalike.api import admin
from unalike.core.errors import InputError
from unalike.core.files import read_record
from unalike.deploy.https.invites import Invite
from unalike.deploy.https.task_server import TaskServer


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


def test_the_operators_secret_is_not_sent_to_a_stranger_on_the_port(rig, tmp_path):
    rig.hub.__exit__()
    with (
        TaskServer(tmp_path / "other", replace(ANY_PORT, listen=rig.hub.url[8:])),
        pytest.raises(InputError, match="another program has port"),
    ):
        admin.status(rig.folder)
