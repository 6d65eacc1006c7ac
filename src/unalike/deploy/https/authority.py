"""The coordinator's own certificate authority, for an operator who brings no certificate."""

import ipaddress
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from unalike.core.files import PRIVATE, damaged, replace_file

_Authority = tuple[x509.Certificate, ec.EllipticCurvePrivateKey]
_PEM = serialization.Encoding.PEM


def renew_own(folder: Path, hosts: list[str]) -> tuple[Path, str]:
    """A file with a new key and certificate for `hosts`, and their authority's certificate."""
    authority, path = _load_authority(folder), folder / "server.key"
    replace_file(path, _issue(authority, hosts), mode=PRIVATE)
    return path, authority[0].public_bytes(_PEM).decode()


def _load_authority(folder: Path) -> _Authority:
    """That in `folder`, which is made if there is none."""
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
        replace_file(public, authority.public_bytes(_PEM), mode=0o644)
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
