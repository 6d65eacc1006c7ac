"""Where the coordinator listens, where its sites call, and the certificate that it shows them."""

import errno
import ipaddress
import os
import re
import secrets
import socket
import ssl
from dataclasses import dataclass, fields, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from unalike.core.errors import InputError, quoted
from unalike.core.files import PRIVATE, damaged, read_record, replace_file, write_json
from unalike.deploy.https.invites import is_trust, is_url

_Authority = tuple[x509.Certificate, ec.EllipticCurvePrivateKey]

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


def load_identity(folder: Path, address: Address) -> tuple[ssl.SSLContext, str, str | None]:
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
        replace_file(public, authority.public_bytes(_PEM))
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
