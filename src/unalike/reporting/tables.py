"""The tables of a run. A column's name in the CSV is its key in `results.json`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from unalike.core.baselines import baseline_of
from unalike.core.figures import basis_of
from unalike.reporting.run import FinishedRun
from unalike.reporting.table import Kind, ReportColumn, ReportTable

CHOICE = "each client's choice"

Spec = tuple[str, str | None, Kind]

_SPREAD: list[Spec] = [
    ("weighted", "Weighted", "score"),
    ("mean", "Mean", "score"),
    ("worst_tenth", "Worst tenth", "score"),
    ("worst", "Worst", "score"),
    ("std", "Spread", "score"),
]


def tables_of(run: FinishedRun) -> dict[str, ReportTable]:
    """Those that the run has anything for."""
    makers = {
        "clients": _clients,
        "metrics": _metrics,
        "methods": _methods,
        "groups": _groups,
        "contributions": _contributions,
        "series": _series,
        "periods": _periods,
    }
    made = {name: make(run) for name, make in makers.items()}
    return {name: ReportTable(name, columns) for name, columns in made.items() if columns[0].values}


def _periods(run: FinishedRun) -> list[ReportColumn]:
    clients = run.results.get("periods", {}).get("clients", {})
    alarms = [
        "; ".join(f"round {own['round']}: {own['change']}" for own in client["alarms"])
        for client in clients.values()
    ]
    last = [client["final"][-1] for client in clients.values()]
    return [
        ReportColumn("client", "Client", "text", list(clients)),
        ReportColumn("final", f"Test {run.score} in the last period", "score", last),
        *_columns(clients.values(), [("forgetting", "Forgetting", "gain")]),
        ReportColumn("alarms", "Alarms", "text", alarms),
    ]


def described(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{k} = {json.dumps(v, ensure_ascii=False)}" for k, v in settings.items())


def _columns(records: Iterable[Mapping[str, Any]], specs: Sequence[Spec]) -> list[ReportColumn]:
    """A dot in a name leads into a record's own table."""

    def value(record: Mapping[str, Any], key: str, dot: str, inner: str) -> Any:
        return record.get(key, {}).get(inner) if dot else record.get(key)

    records, columns = list(records), []
    for name, heading, kind in specs:
        path = name.partition(".")
        columns.append(ReportColumn(name, heading, kind, [value(own, *path) for own in records]))
    return columns


def _clients(run: FinishedRun) -> list[ReportColumn]:
    def record(name: str, own: Mapping[str, Any]) -> dict[str, Any]:
        shares = sorted(own.get("choice", {}).items(), key=lambda pair: -pair[1])
        choice = ", ".join(f"{method} {share:.0%}" for method, share in shares)
        return {**own, "client": name, "choice": choice or None, "basis": basis_of(own) or None}

    specs: list[Spec] = [
        ("client", "Client", "text"),
        ("verdict", "Verdict", "text"),
        ("score", "Score", "score"),
        ("alone", "Alone", "score"),
        ("pooled", None, "score"),
        ("gain", "Gain", "gain"),
        ("gain_interval", "95% interval", "interval"),
        ("joint_interval", None, "interval"),
        ("basis", "Basis", "text"),
        ("rows_needed", "Test rows to add", "count"),
        ("fallback.score", "Accuracy instead", "score"),
        ("fallback.alone", None, "score"),
        ("rows.train", "Train rows", "count"),
        ("rows.validation", None, "count"),
        ("rows.test", "Test rows", "count"),
        ("rounds", "Rounds", "count"),
        ("bytes_up", "Sent", "bytes"),
        ("bytes_down", None, "bytes"),
        ("model", "Model", "text"),
        ("choice", "Choice", "text"),
    ]
    specs += [(f"metrics.{name}", None, "score") for name in run.summary.get("metrics", {})]
    specs += [(f"methods.{name}", None, "score") for name in run.methods]
    return _columns((record(*pair) for pair in run.clients.items()), specs)


def _metrics(run: FinishedRun) -> list[ReportColumn]:
    every = run.summary.get("metrics", {run.metric.name: run.summary})
    return [
        ReportColumn("metric", "Metric", "text", list(every)),
        *_columns(every.values(), [*_SPREAD, ("undefined", "Undefined at", "count")]),
    ]


def _methods(run: FinishedRun) -> list[ReportColumn]:
    records = [{**run.results["summary"], "method": CHOICE}] if run.methods else []
    for name, own in run.methods.items():
        # Pooling moves rows and not messages, and `alone` is what gains are measured from.
        idle = {"pooled": ("bytes_up", "bytes_down", "chosen"), "alone": ("gain", "gain_interval")}
        records.append(
            {**own, "method": name} | dict.fromkeys(idle.get(baseline_of(name) or "", ()))
        )
    specs: list[Spec] = [
        ("method", "Method", "text"),
        ("training.validation", "Validation", "score"),
        ("weighted", "Test, weighted", "score"),
        ("mean", "Mean", "score"),
        ("worst_tenth", None, "score"),
        ("worst", "Worst", "score"),
        ("std", None, "score"),
        ("gain", "Gain", "gain"),
        ("gain_interval", "95% interval", "interval"),
        ("chosen", "Chosen", "share"),
        ("training.lr", None, "score"),
        ("training.kept_round", "Kept round", "count"),
        ("training.rounds", None, "count"),
        ("bytes_up", "Sent up", "bytes"),
        ("bytes_down", None, "bytes"),
    ]
    return _columns(records, specs)


def _groups(run: FinishedRun) -> list[ReportColumn]:
    records = [
        {**own, "column": way["column"] or "clients", "group": name, "tpr_gap": way["tpr_gap"]}
        for way in run.results.get("groups", [])
        for name, own in way["groups"].items()
    ]
    specs: list[Spec] = [
        ("column", "Grouped by", "text"),
        ("group", "Group", "text"),
        ("rows", "Test rows", "count"),
        ("score", "Score", "score"),
        ("alone", "Alone", "score"),
        ("tpr", "True-positive rate", "score"),
        ("tpr_interval", "95% interval", "range"),
        ("tpr_gap", None, "score"),
    ]
    specs += [(f"metrics.{name}", None, "score") for name in run.summary.get("metrics", {})]
    return _columns(records, specs)


def _contributions(run: FinishedRun) -> list[ReportColumn]:
    clients = (run.results.get("contributions") or {}).get("clients", {})
    ranked = sorted(clients.items(), key=lambda pair: -(pair[1]["added"] or 0))
    return _columns(
        ({**own, "client": name} for name, own in ranked),
        [
            ("client", "Client", "text"),
            ("added", "Added", "gain"),
            ("interval", "95% interval", "interval"),
            ("share", "Share", "share"),
        ],
    )


def _series(run: FinishedRun) -> list[ReportColumn]:
    records = [
        {**own, "settings": described(point["settings"]) or None, "method": name}
        | {"seeds": len(own["by_seed"])}
        for point in run.results.get("series", [])
        for name, own in [(CHOICE, point["choice"]), *point["methods"].items()]
    ]
    specs: list[Spec] = [
        ("settings", "Settings", "text"),
        ("method", "Method", "text"),
        ("seeds", "Seeds", "count"),
        ("weighted", "Weighted", "score"),
        ("weighted_sd", "Its SD", "score"),
        ("mean", "Mean", "score"),
        ("worst", "Worst", "score"),
        ("std", None, "score"),
        ("gain", "Gain", "gain"),
        ("gain_sd", "Its SD", "score"),
        ("bytes_up", "Sent up", "bytes"),
        ("bytes_down", None, "bytes"),
    ]
    return _columns(records, specs)
