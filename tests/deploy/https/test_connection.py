"""The choice of a proxy. No connection is made."""

import os

import httpx
import pytest

from unalike.deploy.https.connection import choose_proxy

PROXY = "http://proxy.test:3128"


@pytest.fixture
def exempt(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTPS_PROXY", PROXY)
    return lambda hosts: monkeypatch.setenv("NO_PROXY", hosts)


@pytest.mark.parametrize(
    ("entry", "inside", "outside"),
    [
        ("192.0.2.0/24", "192.0.2.7", "192.0.3.7"),
        ("2001:db8::/32", "[2001:db8::7]", "192.0.2.7"),
        ("*.Example.org", "hub.example.org", "hub.badexample.org"),
        ("192.0.*", "192.0.2.7", "192.1.2.7"),
        ("", "127.8.0.1", "128.0.0.1"),
        ("", "[::1]", "[::2]"),
        ("", "LocalHost", "localhost.example.org"),
    ],
)
def test_no_proxy_takes_ranges_and_wildcards_and_loopback_needs_no_entry(
    exempt, entry, inside, outside
):
    exempt(f"other.test, {entry}")
    assert choose_proxy(f"https://{inside}:8443") is None
    assert choose_proxy(f"https://{outside}:8443") == PROXY


def test_no_proxy_reads_every_other_entry_as_httpx_does(exempt):
    hosts = ["hub.example.org", "badexample.org", "192.0.2.7", "[2001:db8::7]"]
    entries = ["*", "example.org", ".example.org", "hub.example.org:8443", "hub.example.org:1"]
    for entry in [*entries, "https://hub.example.org", "192.0.2.7", "2001:db8::7"]:
        exempt(f"other.test,{entry}")
        with httpx.Client(verify=False) as theirs:
            for url in (f"https://{host}:8443" for host in hosts):
                direct = theirs._transport_for_url(httpx.URL(url)) is theirs._transport
                assert (choose_proxy(url) is None) == direct, (entry, url)
