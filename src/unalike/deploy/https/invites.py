"""The invite that a site is given, and the coordinator's roster of who was invited."""

import hashlib
import hmac
import json
import re
import secrets
import ssl
import threading
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from unalike.core.errors import InputError, quoted, suggestion
from unalike.core.files import PRIVATE, damaged, read_record, sync_folder, write_json, write_record
from unalike.data.table.names import canonical
from unalike.deploy.https.audit_log import AuditLog
from unalike.deploy.https.withdrawals import (
    REVOKED,
    list_records,
    read_withdrawals,
    record_withdrawal,
)

_LARGEST = 1 << 21
# What Windows forbids is forbidden everywhere, since an invite travels.
_UNSAFE = re.compile(r'[/\\:*?"<>|]|^[. ]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.I)
_LONGEST_NAME = 200


@dataclass(frozen=True)
class Invite:
    """Who a site is, where it calls, whom it trusts, and its secret."""

    name: str
    url: str
    certificate: str | None = field(repr=False)  # PEM to trust, or None for the system's roots
    secret: str = field(repr=False)
    offer: dict[str, Any] = field(default_factory=dict, repr=False)  # what it is asked to join

    @classmethod
    def read(cls, path: Path | str) -> "Invite":
        """The invite in a file. A byte order mark or UTF-16, as Notepad may save it, is fine."""
        try:
            with Path(path).open("rb") as file:
                record = json.loads(file.read(_LARGEST))
        except OSError as error:
            raise _unusable(path, f"it cannot be read ({error.strerror})") from None
        except (ValueError, RecursionError):
            # No cause is attached, since it would hold the file's text, and so the secret.
            raise _unusable(path, "it is not JSON, or is cut short") from None
        if not isinstance(record, dict) or "format" not in record:
            raise _unusable(path, "it is another kind of JSON file")
        if not isinstance(record["format"], int | float):
            raise _unusable(path, 'its "format" is damaged')
        if record["format"] != 1:
            raise InputError(
                f"{path} is an invite from another version of unalike. "
                "Install the version that the coordinator runs."
            )
        record.setdefault("offer", {})
        name, secret = record.get("name"), record.get("secret")
        sound = {
            "name": isinstance(name, str) and name and name.isprintable(),
            "url": is_url(record.get("url")),
            "certificate": "certificate" in record and is_trust(record["certificate"]),
            "secret": isinstance(secret, str) and re.fullmatch("[!-~]{1,512}", secret),
            "offer": isinstance(record["offer"], dict),
        }
        if faults := [key for key in sound if not sound[key]]:
            raise _unusable(path, f'its "{faults[0]}" is missing or damaged')
        return cls(**{key: record[key] for key in sound})

    def write(self, path: Path) -> None:
        write_json(path, {"format": 1} | asdict(self), mode=PRIVATE)


def offer_for(offer: dict[str, Any], site: str) -> dict[str, Any]:
    """Without the other sites' tables of `data.sites`, and their last runs."""
    if offer.get("after"):
        offer = offer | {
            "after": {name: run for name, run in offer["after"].items() if name == site}
        }
    if not offer.get("sites"):
        return offer
    own = {
        name: keys for name, keys in offer["sites"].items() if canonical(name) == canonical(site)
    }
    return offer | {"sites": own}


def is_url(url: object) -> bool:
    """Whether `url` is https://HOST[:PORT][/PATH] and no more."""
    if not isinstance(url, str) or not re.fullmatch(r"[!-~]+", url) or re.search("[@?#]", url):
        return False
    try:
        parts = urlsplit(url)
        host = (parts.hostname or "").encode("idna")
        return parts.scheme == "https" and bool(host) and parts.port != 0
    except ValueError:
        return False


def is_trust(text: object) -> bool:
    """Whether `text` is certificates in PEM that `ssl` can load, or None."""
    if not isinstance(text, str):
        return text is None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError, TypeError):
        return False
    return True


def _unusable(path: Path | str, fault: str) -> InputError:
    return InputError(
        f"{path} is not a usable invite: {fault}. "
        "Give the file exactly as the coordinator's operator sent it, or ask for it again."
    )


class RosterEntry(NamedTuple):
    state: str  # active, dropped or revoked
    sha256: str


def read_roster(folder: Path) -> dict[str, RosterEntry]:
    """That of the coordinator in `folder`, if it has one."""
    if not (path := folder / "wire" / "roster.json").exists():
        return {}
    try:
        (sites,) = read_record(path, "sites")
        return {name: RosterEntry(**entry) for name, entry in sites.items()}
    except (TypeError, AttributeError):
        raise damaged(path) from None


class Roster:
    """Who was invited, and who still takes part. Of each secret it keeps the hash alone.

    Each invite is `blank` with a name and a secret. `changed` is called after each change, with
    the name of the site if it has left.
    """

    def __init__(
        self, folder: Path, blank: Invite, log: AuditLog, changed: Callable[[str | None], None]
    ) -> None:
        self._path, self._invites = folder / "wire" / "roster.json", folder / "invites"
        self._blank, self._log, self._changed = blank, log, changed
        self._folder, self._lock = folder, threading.Lock()
        # Replaced and never altered, so that readers need no lock.
        self.sites: dict[str, RosterEntry] = {}

    def load(self) -> None:
        """Read the stored roster, and bring the invites on the disk up to date."""
        self.sites = read_roster(self._folder)
        self._invites.mkdir(mode=0o700, exist_ok=True)
        # Those that came while no coordinator was up.
        for own in read_withdrawals(list_records(self._folder)):
            if own.site in self.sites and self.sites[own.site].sha256 == own.sha256:
                self.revoke(own.site, own.how)
        url, trust = self._blank.url, self._blank.certificate
        for name in self.sites:
            if self._read_working_invite(name, self._draft(name)):
                self._draft(name).replace(self._file(name))
            invite = self._read_working_invite(name, self._file(name))
            if invite and (invite.url, invite.certificate) != (url, trust):
                replace(invite, url=url, certificate=trust).write(self._file(name))
        for path in [*self._invites.glob(".*.draft"), *self._invites.glob(".*.part")]:
            path.unlink()

    def admits(self, name: str, secret: str) -> bool:
        entry = self.sites.get(name, RosterEntry("revoked", "-" * 64))
        return hmac.compare_digest(hash_secret(secret), entry.sha256) and entry.state != "revoked"

    def ensure(self, names: Sequence[str]) -> None:
        """Invite those that were never invited. A revoked site stays revoked."""
        with self._lock:
            self._issue([name for name in dict.fromkeys(names) if name not in self.sites])

    def invite(self, name: str) -> Path:
        """A site whose invite is still there and still good keeps it. Any other gets a new one."""
        with self._lock:
            if name not in self.sites or not self._read_working_invite(name, self._file(name)):
                self._issue([name])
        self.readmit(name)
        return self._file(name)

    def offer_to(self, name: str) -> dict[str, Any]:
        return offer_for(self._blank.offer, name)

    def revoke(self, name: str, how: str = REVOKED) -> None:
        """`how` is "left" where the site itself asks."""
        if name in self.sites:
            record_withdrawal(self._folder, name, how, self.sites[name].sha256)
        self._move(name, REVOKED, how)
        self._file(name).unlink(missing_ok=True)

    def drop(self, name: str) -> None:
        self._move(name, "dropped")

    def readmit(self, name: str) -> None:
        if self.sites[name].state == "dropped":
            self._move(name, "active")

    def _move(self, name: str, state: str, how: str = "") -> None:
        with self._lock:
            if (entry := self.sites.get(name)) is None:
                hint = suggestion(name, self.sites)
                raise InputError(f"{quoted(name)} was never invited. {hint}")
            if entry.state not in (state, "revoked"):
                event, leaver = ("returned", None) if state == "active" else (how or state, name)
                self._store(event, {name: entry._replace(state=state)})
                self._changed(leaver)

    def _issue(self, names: list[str]) -> None:
        """An invite takes its name only once its hash is stored, and `load` ends the job if
        a kill comes between. So an invite that can be seen always works."""
        if not names:
            return
        check_names([*self.sites, *names])
        sites = {}
        for name in names:
            secret = secrets.token_urlsafe(32)
            offer = offer_for(self._blank.offer, name)
            replace(self._blank, name=name, secret=secret, offer=offer).write(self._draft(name))
            sites[name] = RosterEntry("active", hash_secret(secret))
        self._store("invited", sites)
        for name in names:
            self._draft(name).replace(self._file(name))
        sync_folder(self._invites)
        self._changed(None)

    def _store(self, event: str, changes: dict[str, RosterEntry]) -> None:
        for name in changes:
            self._log.add(event, site=name)
        self._log.sync()
        sites = self.sites | changes
        stored = {name: entry._asdict() for name, entry in sites.items()}
        write_record(self._path, {"sites": stored})
        self.sites = sites

    def _read_working_invite(self, name: str, path: Path) -> Invite | None:
        try:
            invite = Invite.read(path)
        except InputError:
            return None
        return invite if self.admits(name, invite.secret) else None

    def _file(self, name: str) -> Path:
        return self._invites / f"{name}.json"

    def _draft(self, name: str) -> Path:
        return self._invites / f".{name}.draft"


def check_names(names: Sequence[str]) -> None:
    """Refuse names that cannot each have a file of their own on every system."""
    taken: dict[str, str] = {}
    for name in names:
        fits = name.isprintable() and 0 < len(name.encode()) <= _LONGEST_NAME
        if not fits or _UNSAFE.search(name):
            raise InputError(
                f"{quoted(name)} cannot name a site, since it cannot name a file. Use up to "
                f'{_LONGEST_NAME} bytes without / \\ : * ? " < > |, with no dot or space at either '
                "end, and no device's name such as NUL."
            )
        other = taken.setdefault(unicodedata.normalize("NFKC", name).casefold(), name)
        if other != name:
            raise InputError(
                f"The sites {quoted(other)} and {quoted(name)} would share one file where case "
                "is ignored. Rename one."
            )


def hash_secret(secret: str) -> str:
    # A secret is 256 random bits, so a salt or a slow hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()
