"""The ledger in brief: whose replies were used, and what became of the others."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from unalike.core.errors import quoted
from unalike.reporting import charts
from unalike.reporting.charts import BLUE, COLOURS, GREY
from unalike.reporting.ledger import FIGURES, OUTCOMES, Account, Ledger
from unalike.reporting.run import FinishedRun, hides_cohorts
from unalike.reporting.sections import Section
from unalike.reporting.table import Columns, ReportTable

_TITLE = "The ledger"
_MOST_BARS, _MOST_REASONS = 100, 5
_COLOURS = dict(zip(OUTCOMES, (BLUE, *(COLOURS[i] for i in (4, 3, 5, 1, 6)), GREY), strict=True))


def build(run: FinishedRun) -> Section | None:
    if hides_cohorts(run.results):
        return Section(_TITLE, left_out="Under privacy for clients, who took part is not shown.")
    if (ledger := run.ledger) is None or run.leader is None:
        return None
    accounts = dict(sorted(ledger.accounts.items(), key=lambda pair: (pair[1].used, pair[0])))
    drawn = [_by_round(run, ledger), _by_client(accounts)]
    scored = [own for own in run.leader.having("score") if own.number in ledger.clock]
    if rounds := charts.thinned(scored, 400):
        times, scores = zip(*((ledger.clock[own.number], own.score) for own in rounds))
        line = charts.line("", times, scores, color=BLUE)
        x = charts.axis("seconds on the federation's clock", rangemode="tozero")
        y = charts.axis(f"validation {run.metric.title}")
        drawn.append(charts.Chart("Score against the clock", [line], x, y))
    caption = "By client, the least used first. Staleness, error, norm and effort are means"
    return Section(_TITLE, _text(run.leader.name, ledger), drawn, {caption: _table(accounts)})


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


def _bars(counts: Sequence[Counter[str]], along: str, **more: Any) -> list[charts.Trace]:
    return [
        charts.bars(outcome, _COLOURS[outcome], f"%{{{along}:,}}", **{along: heights}, **more)
        for outcome in OUTCOMES
        if any(heights := [own[outcome] for own in counts])
    ]


def _by_round(run: FinishedRun, ledger: Ledger) -> charts.Chart:
    step = -(-len(ledger.rounds) // _MOST_BARS)
    rounds = list(ledger.rounds)[::step]
    title = "What became of the replies, by round" + f" (one in {step})" * (step > 1)
    bars = _bars([ledger.rounds[number] for number in rounds], "y", x=rounds)
    x, y = charts.round_axis(run.rounds), charts.axis("clients")
    return charts.Chart(title, bars, x, y, layout={"bargap": 0.1})


def _by_client(accounts: Mapping[str, Account]) -> charts.Chart:
    title = "What became of the replies, by client"
    if len(accounts) > charts.FEW:
        shares = {"clients": (BLUE, [own.used for own in accounts.values()])}
        return charts.histogram(title, "share of its turns in which a client was used", shares)
    bars = _bars([own.outcomes for own in accounts.values()], "x")
    chart = charts.by_name(title, bars, charts.axis("rounds"), list(accounts))
    return replace(chart, height=max(chart.height, 320), wide=False)


def _table(accounts: Mapping[str, Account]) -> ReportTable:
    seen = [key for key in OUTCOMES if any(own.outcomes[key] for own in accounts.values())]
    counts: Columns = {outcome: (outcome.capitalize(), "count") for outcome in seen}
    records = [
        {"client": name, **{outcome: own.outcomes[outcome] for outcome in seen}, **own.figures}
        for name, own in accounts.items()
    ]
    return ReportTable("ledger", {"client": ("Client", "text"), **counts, **FIGURES}, records)
