"""The record of privacy spent. It has a file of its own, which no resume rolls back."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from filelock import FileLock

from unalike.aggregation.privacy.accounting import Release, epsilon_of, merge_releases
from unalike.core.errors import InputError
from unalike.core.files import replace_file, sync_folder

_FORMAT = 1


class BudgetExhausted(Exception):
    """The budget does not cover a release. Nothing was written down, so nothing may be released."""


class PrivacyBudget:
    """A budget, and the releases that were paid from it.

    Every use reads the file, and writers hold a lock, so any number of them may share one path.
    The file must be there if the budget is known to have been `used`.
    """

    def __init__(self, path: Path, epsilon: float, delta: float, used: bool = False) -> None:
        self.path, self.epsilon, self.delta = path, epsilon, delta
        self._seen, self._fresh_folders = used, list[Path]()

    @classmethod
    def open(cls, path: Path, epsilon: float, delta: float, used: bool = False) -> Self:
        """Make its folder, and refuse a damaged record at once."""
        budget = cls(path, epsilon, delta, used)
        budget._fresh_folders = [own for own in path.absolute().parents if not own.exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        budget._read()
        return budget

    @property
    def releases(self) -> list[Release]:
        """All so far, with those of one noise and rate as one."""
        return self._read()[0]

    @property
    def drawn(self) -> dict[str, float]:
        """What `once` has given, by key."""
        return self._read()[1]

    @property
    def spent(self) -> float:
        """Epsilon so far."""
        return epsilon_of(self.releases, self.delta)

    def affords(self, release: Release) -> bool:
        return epsilon_of([*self.releases, release], self.delta) <= self.epsilon

    def spend(self, release: Release) -> None:
        """Raise BudgetExhausted; or return, with `release` on the disk."""
        with self._lock():
            releases, drawn = self._read()
            self._write(self._check_covered([*releases, release]), drawn)

    def once(self, key: str, release: Release, draw: Callable[[], float]) -> float:
        """What `draw` gave the first time that `key` was asked for. Only that time is paid for."""
        if key in (drawn := self._read()[1]):
            return drawn[key]
        with self._lock():
            releases, drawn = self._read()
            if key not in drawn:
                releases = self._check_covered([*releases, release])
                # One write has the price and the value, so a kill cannot leave either alone.
                drawn[key] = float(draw())
                self._write(releases, drawn)
        return drawn[key]

    def _lock(self) -> FileLock:
        return FileLock(self.path.with_name(f".{self.path.name}.lock"))

    def _check_covered(self, releases: list[Release]) -> list[Release]:
        total = epsilon_of(releases, self.delta)
        if not total <= self.epsilon:
            raise BudgetExhausted(
                f"it would bring epsilon to {total:.4g}, and {self.epsilon:g} is allowed"
            )
        return merge_releases(releases)

    def _read(self) -> tuple[list[Release], dict[str, float]]:
        try:
            record = json.loads(self.path.read_bytes())
            if record.pop("sha256") != _digest(record) or record["format"] != _FORMAT:
                raise ValueError
            found = (
                merge_releases(Release(**entry) for entry in record["releases"]),
                dict(record["drawn"]),
            )
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            if isinstance(error, FileNotFoundError) and not self._seen:
                return [], {}
            raise InputError(
                f"{self.path}, the record of privacy spent, is damaged or cannot be read. Restore "
                "it as it last was. Without it, take the whole budget as spent."
            ) from None
        self._seen = True
        return found

    def _write(self, releases: list[Release], drawn: dict[str, float]) -> None:
        entries = [release._asdict() for release in releases]
        record = {"format": _FORMAT, "releases": entries, "drawn": drawn}
        text = json.dumps(record | {"sha256": _digest(record)}, allow_nan=False) + "\n"
        replace_file(self.path, text.encode())
        # A power cut may undo a new name until the folder that holds it is on the disk too.
        for folder in self._fresh_folders:
            sync_folder(folder.parent)
        self._seen, self._fresh_folders = True, []


def _digest(record: dict[str, Any]) -> str:
    """A changed digit leaves valid JSON, and could lower the spend."""
    return hashlib.sha256(json.dumps(record, sort_keys=True).encode()).hexdigest()
