"""What became of each client in each round. A log is read a round at a time, however long."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from unalike.reporting.tables import Columns, ReportTable

OUTCOMES = ("used", "outvoted", "screened", "unused", "late", "lost", "offline")

FIGURES: Columns = {
    "bytes_up": ("Up", "bytes"),
    "bytes_down": ("Down", "bytes"),
    "seconds": ("Busy, s", "score"),
    "waited": ("Waited, s", "score"),
    "retries": ("Retries", "count"),
    "staleness": ("Staleness", "score"),
    "error": ("Error", "share"),
    "norm": ("Norm", "score"),
    "effort": ("Effort", "share"),
}
_MEANS = ("staleness", "error", "norm", "effort")
_CSV: Columns = {
    "round": (None, "count"),
    "clock": (None, "score"),
    **dict.fromkeys(("client", "outcome", "reason"), (None, "text")),
    **FIGURES,
}
_ROWS_AT_A_TIME = 20_000


@dataclass
class Account:
    """One client's rounds by outcome, and its figures' sums and counts."""

    outcomes: Counter[str] = field(default_factory=Counter)
    sums: dict[str, float] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    @property
    def used(self) -> float:
        return self.outcomes["used"] / self.outcomes.total()

    @property
    def figures(self) -> dict[str, float]:
        """A total where that means something, and else the mean over its rounds."""
        return {k: own / self.counts[k] if k in _MEANS else own for k, own in self.sums.items()}


@dataclass
class Ledger:
    """`rounds` counts the outcomes by round, and `clock` has the time at which each ended."""

    log: Path
    accounts: dict[str, Account] = field(default_factory=lambda: defaultdict(Account))
    rounds: dict[int, Counter[str]] = field(default_factory=dict)
    clock: dict[int, float] = field(default_factory=dict)
    reasons: Counter[str] = field(default_factory=Counter)

    def csv_pieces(self) -> Iterator[bytes]:
        """A row for each client and round. 10,000 clients make millions, so it comes in pieces."""
        entries, header = (own for line in read_lines(self.log) for own in _entries(line)), True
        while piece := list(islice(entries, _ROWS_AT_A_TIME)):
            yield ReportTable("ledger", _CSV, piece).csv(header).encode()
            header = False


def read_ledger(log: Path) -> Ledger:
    ledger = Ledger(log)
    for line in read_lines(log):
        number = int(line["round"])
        ledger.rounds[number] = counts = Counter[str]()
        if "clock" in line:
            ledger.clock[number] = float(line["clock"])
        for entry in _entries(line):
            account = ledger.accounts[entry["client"]]
            account.outcomes[entry["outcome"]] += 1
            counts[entry["outcome"]] += 1
            if entry["reason"]:
                ledger.reasons[entry["reason"]] += 1
            for key in entry.keys() & FIGURES.keys():
                account.sums[key] = account.sums.get(key, 0) + entry[key]
                account.counts[key] += 1
    return ledger


def read_lines(log: Path) -> Iterator[dict[str, Any]]:
    """A line at a time: with many clients, a log can be larger than the memory."""
    with log.open("rb") as file:
        yield from map(json.loads, file)


def _entries(line: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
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
        reason = line.get("note") if outcome == "unused" else screened.get(name) or lost.get(name)
        entry = {"round": line["round"], "clock": line.get("clock"), "client": name}
        entry |= zip(("bytes_up", "bytes_down"), traffic.get(name, ()))
        yield entry | {"outcome": outcome, "reason": reason} | figures.get(name, {})
