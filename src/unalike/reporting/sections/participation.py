"""The ledger in brief: whose replies were used, and what became of the others."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from unalike.core.errors import quoted
from unalike.reporting.chart import (
    BLUE,
    COLOURS,
    FEW,
    GREY,
    Chart,
    Trace,
    axis,
    height_for,
    histogram,
    hover,
    named_axis,
    short,
    thinned,
)
from unalike.reporting.ledger import OUTCOMES, Ledger
from unalike.reporting.run import FinishedRun
from unalike.reporting.section import Section
from unalike.reporting.sections.curves import round_axis
from unalike.reporting.table import Kind, ReportColumn, ReportTable

_TITLE = "The ledger"
_MOST_BARS, _MOST_REASONS = 100, 5
_COLOURS = dict(zip(OUTCOMES, (BLUE, *(COLOURS[i] for i in (4, 3, 5, 1, 6)), GREY), strict=True))
_FIGURES: list[tuple[str, str, Kind]] = [
    ("bytes_up", "Up", "bytes"),
    ("bytes_down", "Down", "bytes"),
    ("seconds", "Busy, s", "score"),
    ("waited", "Waited, s", "score"),
    ("retries", "Retries", "count"),
    ("staleness", "Staleness", "score"),
    ("error", "Error", "share"),
    ("norm", "Norm", "score"),
    ("effort", "Effort", "share"),
]


def hides_cohorts(run: FinishedRun) -> bool:
    """Privacy for clients counts on nobody but the operator knowing who was sampled."""
    return (run.results.get("privacy") or {}).get("level") == "client"


def participation(run: FinishedRun, ledger: Ledger | None) -> Section | None:
    if hides_cohorts(run):
        return Section(_TITLE, left_out="Under privacy for clients, who took part is not shown.")
    if ledger is None or run.leader is None:
        return None
    names = sorted(ledger.accounts, key=lambda name: (ledger.accounts[name].used, name))
    charts = [_by_round(run, ledger), _by_client(ledger, names), *_by_clock(run, ledger)]
    caption = "By client, the least used first. Staleness, error, norm and effort are means"
    text = _text(run.leader.name, ledger)
    return Section(_TITLE, text, charts, [(caption, _table(ledger, names))])


def _text(method: str, ledger: Ledger) -> list[str]:
    counts = sum(ledger.rounds.values(), Counter[str]())
    parts = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in OUTCOMES if counts[outcome])
    text = [f"Under {quoted(method)}, counting each client once a round: {parts}."]
    if ledger.reasons:
        commonest = ledger.reasons.most_common(_MOST_REASONS)
        reasons = "; ".join(f"{why.rstrip('.')} ({count:,})" for why, count in commonest)
        text += [f"Why: {reasons}."]
    if any("error" in own.sums for own in ledger.accounts.values()):
        text += ["Error is the length of what compression left out, over that of the reply."]
    return [" ".join(text)]


def _bars(counts: Sequence[Counter[str]], along: str, **more: Any) -> list[Trace]:
    return [
        {
            "type": "bar",
            "name": outcome,
            along: [own[outcome] for own in counts],
            "marker": {"color": _COLOURS[outcome]},
            "hovertemplate": hover(outcome, f"%{{{along}:,}}"),
            **more,
        }
        for outcome in OUTCOMES
        if any(own[outcome] for own in counts)
    ]


def _by_round(run: FinishedRun, ledger: Ledger) -> Chart:
    step = -(-len(ledger.rounds) // _MOST_BARS)
    rounds = list(ledger.rounds)[::step]
    layout = {"xaxis": round_axis(run), "yaxis": axis("clients"), "bargap": 0.1}
    return Chart(
        "What became of the replies, by round" + f" (one in {step})" * (step > 1),
        _bars([ledger.rounds[number] for number in rounds], "y", x=rounds),
        layout | {"barmode": "stack", "showlegend": True},
        half=True,
    )


def _by_client(ledger: Ledger, names: Sequence[str]) -> Chart:
    title, owns = "What became of the replies, by client", [ledger.accounts[n] for n in names]
    if len(names) > FEW:
        shares = [("clients", BLUE, [own.used for own in owns])]
        return histogram(title, "share of its turns in which a client was used", shares)
    layout = {"xaxis": axis("rounds"), "yaxis": named_axis(names), "bargap": 0.3}
    return Chart(
        title,
        _bars([own.outcomes for own in owns], "x", y=list(range(len(names))), orientation="h"),
        layout | {"barmode": "stack", "showlegend": True},
        max(height_for(len(names)), 320),
        half=True,
    )


def _by_clock(run: FinishedRun, ledger: Ledger) -> list[Chart]:
    scored = run.leader.having("score") if run.leader else []
    if not (rounds := thinned([own for own in scored if own.number in ledger.clock], 400)):
        return []
    line = {
        "mode": "lines+markers" if len(rounds) < 16 else "lines",
        "x": short(ledger.clock[own.number] for own in rounds),
        "y": short(own.score for own in rounds),
        "line": {"color": BLUE, "width": 1.8},
        "hovertemplate": "%{y:.4g} at %{x}<extra></extra>",
    }
    layout = {
        "xaxis": axis("seconds on the federation's clock", rangemode="tozero"),
        "yaxis": axis(f"validation {run.score}"),
    }
    return [Chart("Score against the clock", [line], layout, half=True)]


def _table(ledger: Ledger, names: Sequence[str]) -> ReportTable:
    owns = [ledger.accounts[name] for name in names]
    columns = [ReportColumn("client", "Client", "text", names)]
    for outcome in OUTCOMES:
        if any(counts := [own.outcomes[outcome] for own in owns]):
            columns.append(ReportColumn(outcome, outcome.capitalize(), "count", counts))
    for key, heading, kind in _FIGURES:
        columns.append(ReportColumn(key, heading, kind, [own.figure(key) for own in owns]))
    return ReportTable("ledger", columns)
