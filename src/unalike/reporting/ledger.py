"""What became of each client in each round. A log is read a round at a time, however long."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from unalike.engine.storage.files import replaced
from unalike.reporting.table import Kind, ReportColumn, ReportTable

OUTCOMES = ("used", "outvoted", "screened", "unused", "late", "lost", "offline")

_SUMS = ("bytes_up", "bytes_down", "seconds", "waited", "retries")
_FIGURES = (*_SUMS, "staleness", "error", "norm", "effort")
_KINDS: dict[str, Kind] = {"round": "count", "clock": "score"}
_KINDS |= dict.fromkeys(("client", "outcome", "reason"), "text")
_KINDS |= dict.fromkeys(_FIGURES, "score")
_ROWS_AT_A_TIME = 20_000


class LedgerEntry(NamedTuple):
    client: str
    outcome: str
    reason: str | None
    figures: Mapping[str, float]


@dataclass
class Account:
    """One client's rounds by outcome, and its figures' sums and counts."""

    outcomes: Counter[str] = field(default_factory=Counter)
    sums: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def used(self) -> float:
        return self.outcomes["used"] / self.outcomes.total()

    def figure(self, key: str) -> float | None:
        """A total where that means something, and else the mean over its rounds."""
        if key not in self.sums:
            return None
        return self.sums[key] if key in _SUMS else self.sums[key] / self.counts[key]


class Ledger:
    """`rounds` counts the outcomes by round, and `clock` has the time at which each ended."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self.accounts: dict[str, Account] = defaultdict(Account)
        self.rounds: dict[int, Counter[str]] = {}
        self.clock: dict[int, float] = {}
        self.reasons = Counter[str]()
        for line in self._lines():
            number = int(line["round"])
            self.rounds[number] = counts = Counter[str]()
            if "clock" in line:
                self.clock[number] = float(line["clock"])
            for entry in _entries(line):
                own = self.accounts[entry.client]
                own.outcomes[entry.outcome] += 1
                counts[entry.outcome] += 1
                if entry.reason:
                    self.reasons[entry.reason] += 1
                for key, value in entry.figures.items():
                    own.sums[key] = own.sums.get(key, 0) + value
                    own.counts[key] += 1

    def write_csv(self, path: Path) -> None:
        """Whole or absent, and in pieces: 10,000 clients make millions of rows."""
        with replaced(path, durable=False) as file:
            file.writelines(piece.encode() for piece in self._pieces())

    def _pieces(self) -> Iterator[str]:
        rows: list[tuple[Any, ...]] = []
        header = True
        for line in self._lines():
            for entry in _entries(line):
                if len(rows) == _ROWS_AT_A_TIME:
                    yield _table(rows).csv(header)
                    rows, header = [], False
                figures = map(entry.figures.get, _FIGURES)
                rows.append((line["round"], line.get("clock"), *entry[:3], *figures))
        if rows:
            yield _table(rows).csv(header)

    def _lines(self) -> Iterator[dict[str, Any]]:
        with self._log.open("rb") as file:
            yield from map(json.loads, file)


def _table(rows: list[tuple[Any, ...]]) -> ReportTable:
    columns = zip(_KINDS.items(), zip(*rows), strict=True)
    return ReportTable(
        "ledger", [ReportColumn(name, None, kind, own) for (name, kind), own in columns]
    )


def _entries(line: Mapping[str, Any]) -> Iterator[LedgerEntry]:
    """Under `async` a client may reply twice in a round. The better outcome then stands."""
    lost, screened, figures = line.get("lost", {}), line["screened"], line.get("ledger", {})
    traffic = line.get("bytes", {})
    outcomes = dict.fromkeys(traffic, "unused")
    for outcome, names in (
        ("offline", line.get("offline", ())),
        ("lost", lost),
        ("late", line.get("late", ())),
        ("screened", screened),
        ("used", line.get("answered", ())),
    ):
        outcomes |= dict.fromkeys(names, outcome)
    outcomes |= dict.fromkeys(line.get("outvoted", ()), "outvoted")
    for name, outcome in sorted(outcomes.items()):
        reason = screened.get(name) or lost.get(name)
        own = dict(zip(_SUMS, traffic.get(name, ()))) | figures.get(name, {})
        yield LedgerEntry(name, outcome, line.get("note") if outcome == "unused" else reason, own)
