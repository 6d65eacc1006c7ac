"""Where the coordinator listens, where its sites call, and the files of its certificate."""

import errno
import ipaddress
import os
import re
import socket
from dataclasses import dataclass, fields, replace
from pathlib import Path
from urllib.parse import urlsplit

from unalike.core.errors import InputError, quoted
from unalike.core.files import PRIVATE, read_record, write_json
from unalike.deploy.https.invites import is_url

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

    @property
    def is_direct(self) -> bool:
        """Whether sites call the port that it listens on. If not, a proxy may answer them."""
        port = int(self.listen.rpartition(":")[2])
        return self.public_url is None or (urlsplit(self.url).port or 443) == port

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
            # By itself, [::] would leave out the sites that have only IPv4.
            both = family == socket.AF_INET6 and _is_everywhere(self.host)
            both = both and socket.has_dualstack_ipv6()
            # It sets SO_REUSEADDR, so a resume need not wait for the old connections to lapse.
            listener = socket.create_server(place, family=family, backlog=2048, dualstack_ipv6=both)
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
