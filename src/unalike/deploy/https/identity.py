"""The certificate that the coordinator shows: tried as a site would, watched, and renewed.

Only `ssl` reads the user's certificates, so whatever a site's TLS accepts is accepted here.
"""

import hashlib
import math
import re
import ssl
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from unalike.core.errors import InputError
from unalike.deploy.https.address import Address
from unalike.deploy.https.authority import renew_own
from unalike.deploy.https.invites import is_trust
from unalike.deploy.https.trust import OUT_OF_DATE, UNKNOWN_ISSUER, advise, make_site_context

WARNING_DAYS = 28
_DAY = 86400
_PEM_CERTIFICATE = re.compile(f"{ssl.PEM_HEADER}.*?{ssl.PEM_FOOTER}", re.DOTALL)


@dataclass(frozen=True)
class Certificate:
    """A chain and its key, ready to be served. `expires` is in seconds since 1970."""

    path: Path
    own_pem: str
    context: ssl.SSLContext
    expires: float

    @classmethod
    def load(cls, path: Path, key: Path) -> "Certificate":
        """Raises InputError for files that no site could accept."""
        chain = _read_certificates(path, "--certificate")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        try:
            # Given no password, OpenSSL would stop to ask for one.
            context.load_cert_chain(path, key, password="")
        except OSError as error:
            if getattr(error, "reason", None) in ("EE_KEY_TOO_SMALL", "CA_MD_TOO_WEAK"):
                raise InputError(
                    f"{path} is too weak for TLS. Have it issued again with SHA-256, for an "
                    "elliptic key or an RSA key of 2,048 bits or more."
                ) from None
            raise InputError(
                f"{key} cannot be read as the key of {path}. "
                "Give --key the matching private key, in PEM and without a password."
            ) from None
        try:
            shown = _shake_hands(context, chain[0], None, strict=False)
        except ssl.SSLCertVerificationError as error:
            remedy = "Renew it." if error.verify_code in OUT_OF_DATE else advise(error, "HOST")
            raise InputError(f"{path} cannot be served: {error.verify_message}. {remedy}") from None
        # A chain may carry a link that has expired, for old clients.
        links = [own for own in _list_expiries("".join(chain)) if own > time.time()]
        return cls(path, chain[0], context, min([_read_expiry(shown), *links]))

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(ssl.PEM_cert_to_DER_cert(self.own_pem.strip())).hexdigest()

    def try_as_site(self, url: str, trust: str | None) -> tuple[str, bool]:
        """Why a site would refuse it, or "". And whether that holds whatever its system trusts."""
        host = urlsplit(url).hostname or ""
        try:
            # The name comes first, since an unknown authority would hide a wrong one.
            _shake_hands(self.context, self.own_pem, host, strict=False)
            _shake_hands(self.context, trust, host, strict=False)
        except ssl.SSLCertVerificationError as error:
            who, fault = "Sites", error
        else:
            try:
                _shake_hands(self.context, trust, host, strict=True)
                return "", False
            except ssl.SSLCertVerificationError as error:
                who, fault = "Sites on Python 3.13 or later", error
        certain = trust is not None or fault.verify_code not in UNKNOWN_ISSUER
        if not certain:
            who = "Sites that trust the same roots as this machine"
        reason = fault.verify_message.rstrip(".")
        return f"{who} would refuse {self.path}: {reason}. {advise(fault, host)}", certain


def check_certificate(address: Address, invited: bool) -> None:
    """Before a run begins: raise InputError for the user's files if sites would refuse them.

    Where sites were `invited` already, or a proxy may show them another, `Identity` only warns.
    """
    trust = _read_trust(address)
    if address.certificate and address.key:
        certificate = Certificate.load(address.certificate, address.key)
        fault, certain = certificate.try_as_site(address.url, trust)
        if certain and address.is_direct and not invited:
            raise InputError(
                f"{fault} Or leave out --certificate and --key, and the coordinator makes its own."
            )


class Identity:
    """The user's certificate, or else one from an authority of its own, kept in `folder`.

    `context` always shows the newest good one. `trust` is what the invites are to trust.
    """

    def __init__(self, folder: Path, address: Address, say: Callable[[str], None]) -> None:
        self._folder, self._address, self._say = folder, address, say
        self.trust, self._stamp = _read_trust(address), self._read_stamp()
        self.certificate, self._fault = self._load()
        self._trusted_until = max(_list_expiries(self.trust), default=math.inf)
        self._refusal, self._said = "", list[str]()
        self.context = self.certificate.context
        self.context.sni_callback = self._show_newest

    def refresh(self) -> bool:
        """Take up a renewal, and say each new warning. Returns whether there was a renewal."""
        before, stamp = self.certificate, self._read_stamp()
        due = not self._address.certificate and _count_days(before.expires) < 2 * WARNING_DAYS
        if due or stamp != self._stamp:
            self._stamp = stamp
            self._renew()
        warnings = self._list_warnings()
        for warning in warnings:
            if warning not in self._said:
                self._say(f"Warning: {warning}")
        self._said = warnings
        return self.certificate is not before

    def describe(self) -> dict[str, Any]:
        """For the status."""
        days = _count_days(min(self.certificate.expires, self._trusted_until))
        return {"certificate_days": round(days, 2), "warnings": self._said}

    def _load(self) -> tuple[Certificate, str]:
        address = self._address
        if address.certificate and address.key:
            certificate = Certificate.load(address.certificate, address.key)
            return certificate, certificate.try_as_site(address.url, self.trust)[0]
        # Sites trust the authority, so this one is made anew: it never lapses or lacks a host.
        path, authority = renew_own(self._folder, address.hosts)
        self.trust = self.trust or authority
        return Certificate.load(path, path), ""

    def _renew(self) -> None:
        try:
            certificate, fault = self._load()
            if fault and not self._fault and self.certificate.expires > time.time():
                raise InputError(fault)
        except (InputError, OSError) as error:
            self._refusal = f"The earlier certificate is still served. {error}"
            return
        self.certificate, self._fault, self._refusal = certificate, fault, ""
        self._say(f"Serving a renewed certificate, which {_describe_expiry(certificate.expires)}.")

    def _list_warnings(self) -> list[str]:
        warnings, served = [self._fault, self._refusal], self.certificate
        if self._fault and not self._address.is_direct:
            warnings[0] += " That does not matter if a proxy shows them another certificate."
        if _count_days(served.expires) < WARNING_DAYS:
            warnings.append(
                f"{served.path} {_describe_expiry(served.expires)}. Replace the file and its key, "
                "which needs no restart. Sites wait while it is out of date."
            )
        if _count_days(self._trusted_until) < WARNING_DAYS:
            warnings.append(
                f"The authority that the invites trust {_describe_expiry(self._trusted_until)}. "
                "Renew it, restart the coordinator, and send each site its invite again."
            )
        return [*filter(None, warnings)]

    def _read_stamp(self) -> list[bytes | None]:
        """The user's files are compared by content, since a copy may keep their times."""
        stamp: list[bytes | None] = []
        for path in filter(None, (self._address.certificate, self._address.key)):
            try:
                stamp.append(hashlib.sha256(Path(path).read_bytes()).digest())
            except OSError:
                stamp.append(None)
        return stamp

    def _show_newest(self, link: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        link.context = self.certificate.context


def _shake_hands(server: ssl.SSLContext, trust: str | None, host: str | None, strict: bool) -> Any:
    """A site's handshake, in memory. Returns the certificate that it saw, or raises as it would."""
    context, up, down = make_site_context(trust), ssl.MemoryBIO(), ssl.MemoryBIO()
    context.check_hostname = host is not None
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if strict:
        context.verify_flags |= ssl.VERIFY_X509_STRICT
    site = context.wrap_bio(down, up, server_hostname=host)
    for side in (site, server.wrap_bio(up, down, server_side=True)) * 4:
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return site.getpeercert()


def _read_trust(address: Address) -> str | None:
    return "".join(_read_certificates(address.trust, "--trust")) if address.trust else None


def _read_certificates(path: Path, option: str) -> list[str]:
    """The certificates alone, so that a key in the same file never reaches an invite."""
    try:
        found = _PEM_CERTIFICATE.findall(Path(path).read_text("latin-1"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Give {option} a certificate in PEM.") from None
    if not is_trust("".join(blocks := [f"{block}\n" for block in found])):
        raise InputError(f"{path}: no certificate in it. Give {option} a certificate in PEM.")
    return blocks


def _list_expiries(pem: str | None) -> list[float]:
    """Of the authorities among these certificates."""
    return [_read_expiry(own) for own in make_site_context(pem).get_ca_certs()] if pem else []


def _read_expiry(certificate: Any) -> float:
    return ssl.cert_time_to_seconds(certificate["notAfter"])


def _count_days(moment: float) -> float:
    return (moment - time.time()) / _DAY


def _describe_expiry(moment: float) -> str:
    """The words change each day, so a warning is said each day."""
    date, days = time.strftime("%Y-%m-%d", time.gmtime(moment)), math.ceil(_count_days(moment))
    if days <= 0:
        return f"expired on {date}"
    return f"expires on {date}, within {f'{days:,} days' if days > 1 else 'a day'}"
