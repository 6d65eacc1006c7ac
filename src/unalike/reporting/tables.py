"""The tables of a run, defined once for the page, CSV, LaTeX and the terminal.

Each is made from `results.json`, and a column's key is its key there. To add one, list it in
`all_tables`, and its name among the run directory's `TABLES`.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from unalike.core.baselines import ALONE, POOLED, baseline_of
from unalike.core.metrics import METRICS
from unalike.core.results import Results, Scores
from unalike.reporting.table import Columns, ReportTable

CHOICE = "each client's choice"
# Pooling moves rows and not messages, and `alone` is what gains are measured from.
_MEANINGLESS: dict[str | None, tuple[str, ...]] = {
    POOLED: ("bytes_up", "bytes_down", "chosen"),
    ALONE: ("gain", "gain_interval"),
}


def all_tables(results: Results) -> dict[str, ReportTable]:
    """Those that the run has any rows for."""
    makers = (clients, metrics, methods, groups, contributions, series, periods)
    return {table.name: table for make in makers if (table := make(results)).records}


def clients(results: Scores) -> ReportTable:
    records = []
    for name, own in results.clients.items():
        shares = sorted(own.choice.items(), key=lambda pair: -pair[1])
        choice = ", ".join(f"{method} {share:.0%}" for method, share in shares)
        words = {"client": name, "choice": choice or None, "basis": own.basis or None}
        records.append(own.judged.plain() | words)
    columns: Columns = {
        "client": ("Client", "text"),
        "verdict": ("Verdict", "text"),
        "score": ("Score", "score"),
        ALONE: ("Alone", "score"),
        POOLED: (None, "score"),
        "gain": ("Gain", "gain"),
        "gain_interval": ("95% interval", "interval"),
        "joint_interval": (None, "interval"),
        "basis": ("Basis", "text"),
        "rows_needed": ("Test rows to add", "count"),
        "fallback.score": ("Accuracy instead", "score"),
        "fallback.alone": (None, "score"),
        "rows.train": ("Train rows", "count"),
        "rows.validation": (None, "count"),
        "rows.test": ("Test rows", "count"),
        "rounds": ("Rounds", "count"),
        "bytes_up": ("Sent", "bytes"),
        "bytes_down": (None, "bytes"),
        "model": ("Model", "text"),
        "choice": ("Choice", "text"),
        **_scores_by("metrics", results.summary.judged.metrics),
        **_scores_by("methods", results.methods),
    }
    return ReportTable("clients", columns, records)


def metrics(results: Results) -> ReportTable:
    summary = results.summary.judged
    every = summary.metrics or {results.metric: summary.plain()}
    columns: Columns = {
        "metric": ("Metric", "text"),
        "weighted": ("Weighted", "score"),
        "mean": ("Mean", "score"),
        "worst_tenth": ("Worst tenth", "score"),
        "worst": ("Worst", "score"),
        "std": ("Spread", "score"),
        "undefined": ("Undefined at", "count"),
    }
    return ReportTable("metrics", columns, [own | {"metric": name} for name, own in every.items()])


def methods(results: Results) -> ReportTable:
    """The clients' own choice comes first."""
    records = [results.summary.plain() | {"method": CHOICE}] if results.methods else []
    for name, own in results.methods.items():
        blanks = dict.fromkeys(_MEANINGLESS.get(baseline_of(name), ()))
        records.append(own.plain() | {"method": name} | blanks)
    columns: Columns = {
        "method": ("Method", "text"),
        "training.validation": ("Validation", "score"),
        "weighted": ("Test, weighted", "score"),
        "mean": ("Mean", "score"),
        "worst_tenth": (None, "score"),
        "worst": ("Worst", "score"),
        "std": (None, "score"),
        "gain": ("Gain", "gain"),
        "gain_interval": ("95% interval", "interval"),
        "chosen": ("Chosen", "share"),
        "training.lr": (None, "score"),
        "training.kept_round": ("Kept round", "count"),
        "training.rounds": (None, "count"),
        "bytes_up": ("Sent up", "bytes"),
        "bytes_down": (None, "bytes"),
    }
    return ReportTable("methods", columns, records)


def groups(results: Results) -> ReportTable:
    records = [
        own | {"column": by["column"] or "clients", "group": name, "tpr_gap": by["tpr_gap"]}
        for by in results.groups
        for name, own in by["groups"].items()
    ]
    columns: Columns = {
        "column": ("Grouped by", "text"),
        "group": ("Group", "text"),
        "rows": ("Test rows", "count"),
        "score": ("Score", "score"),
        ALONE: ("Alone", "score"),
        "tpr": ("True-positive rate", "score"),
        "tpr_interval": ("95% interval", "range"),
        "tpr_gap": (None, "score"),
        **_scores_by("metrics", results.summary.judged.metrics),
    }
    return ReportTable("groups", columns, records)


def contributions(results: Results) -> ReportTable:
    found = (results.contributions or {}).get("clients", {})
    records = [own | {"client": name} for name, own in found.items()]
    columns: Columns = {
        "client": ("Client", "text"),
        "added": ("Added", "gain"),
        "interval": ("95% interval", "interval"),
        "share": ("Share", "share"),
    }
    return ReportTable("contributions", columns, sorted(records, key=lambda r: -(r["added"] or 0)))


def series(results: Results) -> ReportTable:
    records = [
        own | {"settings": as_toml(point["settings"]), "method": name, "seeds": len(own["by_seed"])}
        for point in results.series
        for name, own in [(CHOICE, point["choice"]), *point["methods"].items()]
    ]
    columns: Columns = {
        "settings": ("Settings", "text"),
        "method": ("Method", "text"),
        "seeds": ("Seeds", "count"),
        "weighted": ("Weighted", "score"),
        "weighted_sd": ("Its SD", "score"),
        "mean": ("Mean", "score"),
        "worst": ("Worst", "score"),
        "std": (None, "score"),
        "gain": ("Gain", "gain"),
        "gain_sd": ("Its SD", "score"),
        "bytes_up": ("Sent up", "bytes"),
        "bytes_down": (None, "bytes"),
    }
    return ReportTable("series", columns, records)


def periods(results: Results) -> ReportTable:
    records = []
    for name, own in (results.periods or {}).get("clients", {}).items():
        alarms = "; ".join(f"round {alarm['round']}: {alarm['change']}" for alarm in own["alarms"])
        records.append(own | {"client": name, "final": own["final"][-1], "alarms": alarms})
    columns: Columns = {
        "client": ("Client", "text"),
        "final": (f"Test {METRICS[results.metric].title} in the last period", "score"),
        "forgetting": ("Forgetting", "gain"),
        "alarms": ("Alarms", "text"),
    }
    return ReportTable("periods", columns, records)


def as_toml(settings: Mapping[str, Any]) -> str | None:
    pairs = (f"{key} = {json.dumps(own, ensure_ascii=False)}" for key, own in settings.items())
    return ", ".join(pairs) or None


def _scores_by(key: str, names: Iterable[str]) -> Columns:
    return {f"{key}.{name}": (None, "score") for name in names}
