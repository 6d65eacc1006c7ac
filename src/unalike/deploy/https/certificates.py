"""The coordinator's TLS identity: from an authority of its own, or from the user's files."""

import ipaddress
import secrets
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from unalike.core.errors import InputError
from unalike.core.files import damaged, replace_file
from unalike.deploy.https.address import Address

Key = ec.EllipticCurvePrivateKey


class Identity(NamedTuple):
    context: ssl.SSLContext
    fingerprint: str  # SHA-256 of the certificate that is served
    trust: str | None  # what the invites carry


def identity(folder: Path, address: Address) -> Identity:
    trust = _pem(*_certificates(address.trust, "--trust")).decode() if address.trust else None
    if address.certificate and address.key:
        chain, key = address.certificate, address.key
    else:
        authority, signer = _authority(folder)
        trust = trust or _pem(authority).decode()
        # Sites trust the authority, so this one is made anew: it never lapses or lacks a host.
        chain = key = folder / "server.key"
        replace_file(key, _server(authority, signer, address.hosts))
    served = _certificates(chain, "--certificate")[0]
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
    return Identity(context, served.fingerprint(hashes.SHA256()).hex(), trust)


def _certificates(path: Path, option: str) -> list[x509.Certificate]:
    """The certificates alone, so that a key in the same file never reaches an invite."""
    try:
        return x509.load_pem_x509_certificates(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        fault = error.strerror if isinstance(error, OSError) else "no certificate in it"
        raise InputError(f"{path}: {fault}. Give {option} a certificate in PEM.") from None


def _authority(folder: Path) -> tuple[x509.Certificate, Key]:
    # One file holds both halves, so that no kill can part them.
    path, public = folder / "authority.key", folder / "authority.pem"
    if not path.exists() and not public.exists():
        key = ec.generate_private_key(ec.SECP256R1())
        name = _name(f"unalike authority {secrets.token_hex(4)}")
        draft = _draft(name, key, days=3650, signs=True).issuer_name(name)
        replace_file(path, _private(key) + _pem(draft.sign(key, hashes.SHA256())))
    try:
        signer = forms.load_pem_private_key(path.read_bytes(), None)
        authority = x509.load_pem_x509_certificate(path.read_bytes())
    except (FileNotFoundError, ValueError):
        raise damaged(path) from None
    if not isinstance(signer, Key):
        raise damaged(path)
    if not public.exists():
        replace_file(public, _pem(authority), 0o644)
    return authority, signer


def _server(authority: x509.Certificate, signer: Key, hosts: list[str]) -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
    draft = (
        _draft(_name("unalike coordinator"), key, days=820, signs=False)
        .issuer_name(authority.subject)
        .add_extension(issuer, critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.SubjectAlternativeName(map(_host, hosts)), critical=False)
    )
    return _private(key) + _pem(draft.sign(signer, hashes.SHA256()))


def _draft(subject: x509.Name, key: Key, days: int, signs: bool) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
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
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        # A site's clock may be behind.
        .not_valid_before(now - timedelta(days=2))
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.BasicConstraints(signs, 0 if signs else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _pem(*certificates: x509.Certificate) -> bytes:
    return b"".join(certificate.public_bytes(forms.Encoding.PEM) for certificate in certificates)


def _private(key: Key) -> bytes:
    return key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
