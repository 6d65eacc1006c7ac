"""The coordinator's record of the sites' checks, which come before any task and answer none."""

import math
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from unalike.core.files import read_json, read_record, write_record
from unalike.deploy.https.invites import RosterEntry
from unalike.deploy.https.payloads import Malformed
from unalike.disclosure.readiness import CheckReport, compare_columns, find_usual

Roster = Mapping[str, RosterEntry]


def parse_report(content: bytes) -> CheckReport:
    try:
        return CheckReport.model_validate_json(content)
    except ValueError:
        raise Malformed("The report of a check is malformed.") from None


class CheckBoard:
    """Each site's latest report in the `run`, kept in the folder `wire`."""

    def __init__(self, wire: Path, run: str | None) -> None:
        self._path, self._agreed, self._run = wire / "checks.json", wire / "sites.json", run
        stored, sites = read_record(self._path, "run", "sites") if self._path.exists() else (0, {})
        self._sites: dict[str, dict[str, Any]] = sites if stored == run else {}
        self._reports = {n: CheckReport.model_validate(own) for n, own in self._sites.items()}
        self._arrived: dict[str, float] = {}

    def expect(self, site: str, roster: Roster) -> dict[str, Any]:
        """What a file is held against: the agreed encoding, or else the others' columns."""
        if self._agreed.exists():
            return {"encoding": read_json(self._agreed)["encoding"], "usual": {}}
        return {"encoding": None, "usual": find_usual(self._list_reports(roster), site)}

    def add(self, site: str, report: CheckReport) -> None:
        now = datetime.now(UTC).isoformat(timespec="seconds")
        sites = self._sites | {site: report.model_dump() | {"time": now}}
        write_record(self._path, {"run": self._run, "sites": sites})
        self._sites, self._reports[site], self._arrived[site] = sites, report, time.monotonic()

    def describe(self, site: str, roster: Roster, seen: float) -> dict[str, Any] | None:
        """A check that failed is out of date once the site, last `seen` then, asks for tasks."""
        if (report := self._reports.get(site)) is None:
            return None
        usual = {} if self._agreed.exists() else find_usual(self._list_reports(roster), site)
        findings = dict.fromkeys([*report.findings, *compare_columns(report.columns, usual)])
        problems = [own.words for own in findings if own.fails]
        if problems and seen > self._arrived.get(site, -math.inf):
            return None
        warnings = [own.words for own in findings if not own.fails]
        when = self._sites[site]["time"]
        return {"ready": not problems, "time": when, "problems": problems, "warnings": warnings}

    def _list_reports(self, roster: Roster) -> dict[str, CheckReport]:
        return {name: own for name, own in self._reports.items() if roster[name].state != "revoked"}
