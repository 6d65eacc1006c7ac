"""Sections that follow a training over its rounds: curves, costs, the ledger, and periods."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from unalike.core.baselines import baseline_of
from unalike.core.errors import quoted
from unalike.engine.client.replay_memory import CHANGES
from unalike.reporting import charts
from unalike.reporting.charts import BLUE, COLOURS, FEW, GREY, Axis, Chart, Trace, axis
from unalike.reporting.escapes import label
from unalike.reporting.run import FIGURES, OUTCOMES, Account, FinishedRun, Ledger, hides_cohorts
from unalike.reporting.sections import Section
from unalike.reporting.tables import Columns, ReportTable

# For all methods of a chart together.
_MOST_POINTS = 2000
_MOST_BARS, _MOST_REASONS = 100, 5
_OUTCOME_COLOURS = (BLUE, *(COLOURS[i] for i in (4, 3, 5, 1, 6)), GREY)
_MOST_CURVE_POINTS, _MOST_PERIODS = 200, len(COLOURS)


def show_curves(run: FinishedRun) -> Section:
    """Scores and losses over the rounds."""
    score = run.metric.title
    curves = [
        ("score", f"Validation {score}", score),
        ("validation_loss", "Validation loss", "loss"),
        ("loss", "Training loss, on a sample of clients and rows", "loss"),
        ("test", f"Test {score}, which chose nothing", score),
    ]
    drawn = [
        Chart(title, data, charts.round_axis(run.rounds), _score_axis(of, data))
        for key, title, of in curves
        if (data := list(_method_lines(run, "number", key)))
    ]
    text = "Scores are over all clients. A ring marks the round that was kept."
    return Section("Curves", [text], drawn, left_out=None if drawn else "No round was scored.")


def _score_axis(title: str, data: list[Trace]) -> Axis:
    """Logarithmic where one method that blows up would flatten all the others."""
    values = [y for trace in data for y in trace["y"]]
    wide = title.endswith(("loss", "RMSE", "MAE")) and 0 < 100 * min(values) < max(values)
    return axis(title, type="log" if wide else "linear")


def _method_lines(run: FinishedRun, x: str, y: str) -> Iterator[Trace]:
    """For each method, two fields of its `LoggedRound`s, and a ring at the round that was kept."""
    names = [log.name for log in run.logs]
    for number, log in enumerate(run.logs):
        every = log.having(y)
        # Training alone sends nothing, and pooling sends rows, which are not counted.
        if not every or (x == "bytes" and baseline_of(log.name)):
            continue
        kept = [own for own in every if own.number == log.training.kept_round and y != "loss"]
        rounds = sorted({*charts.thinned(every, min(_MOST_POINTS // len(names), 400)), *kept})
        style = charts.method_style(log.name, names)
        ring = {"symbol": "circle-open", "size": 10, "color": style["color"], "line": {"width": 2}}
        looks: list[Trace] = [{}, {"mode": "markers", "marker": ring, "showlegend": False}]
        for points, look in zip(filter(None, (rounds, kept)), looks):
            xs, ys = ([getattr(own, key) for own in points] for key in (x, y))
            yield charts.line(log.name, xs, ys, **style) | look | {"legendgroup": str(number)}


def show_costs(run: FinishedRun) -> Section:
    """The score against the bytes and the time that it cost."""
    if not (timed := list(_method_lines(run, "seconds", "score"))):
        return Section("Bytes and time", left_out=f"No round has a validation {run.metric.title}.")
    y, drawn = _score_axis(f"validation {run.metric.title}", timed), []
    if sent := list(_method_lines(run, "bytes", "score")):
        x = _cost_axis("bytes, up and down", sent) | {"tickformat": "~s", "ticksuffix": "B"}
        drawn.append(Chart("Score against bytes", sent, x, y))
    x = _cost_axis("seconds", timed) | {"tickformat": ",~g"}
    drawn.append(Chart("Score against time", timed, x, y))
    text = (
        "Bytes are all clients' training messages, as encoded. Seconds are wall time where the run "
        "was made, scoring included. Neither counts the search for settings."
    )
    return Section("Bytes and time", [text], drawn)


def _cost_axis(title: str, data: list[Trace]) -> Axis:
    """One costly method would squeeze all the others against the edge."""
    totals = [trace["x"][-1] for trace in data if trace["mode"] != "markers"]
    if 0 < 20 * min(totals) < max(totals):
        return axis(f"{title} (log scale)", type="log", dtick=1)
    return axis(title, rangemode="tozero")


def show_participation(run: FinishedRun) -> Section | None:
    """The ledger in brief: whose replies were used, and what became of the others."""
    title = "The ledger"
    if hides_cohorts(run.results):
        return Section(title, left_out="Under privacy for clients, who took part is not shown.")
    if (ledger := run.ledger) is None or run.leader is None:
        return None
    accounts = dict(sorted(ledger.accounts.items(), key=lambda pair: (pair[1].used, pair[0])))
    drawn = [_by_round(run, ledger), _by_client(accounts)]
    scored = [own for own in run.leader.having("score") if own.number in ledger.clock]
    if rounds := charts.thinned(scored, 400):
        times, scores = zip(*((ledger.clock[own.number], own.score) for own in rounds))
        line = charts.line("", times, scores, color=BLUE)
        x = axis("seconds on the federation's clock", rangemode="tozero")
        y = axis(f"validation {run.metric.title}")
        drawn.append(Chart("Score against the clock", [line], x, y))
    caption = "By client, the least used first. Staleness, error, norm and effort are means"
    text = _describe_ledger(run.leader.name, ledger)
    return Section(title, [text], drawn, {caption: _accounts_table(accounts)})


def _describe_ledger(method: str, ledger: Ledger) -> str:
    counts = sum(ledger.rounds.values(), Counter[str]())
    parts = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in OUTCOMES if counts[outcome])
    text = f"Under {quoted(method)}, counting each client once a round: {parts}."
    if commonest := ledger.reasons.most_common(_MOST_REASONS):
        reasons = "; ".join(f"{why.rstrip('.')} ({count:,})" for why, count in commonest)
        text += f" Why: {reasons}."
    if any("error" in own.figures for own in ledger.accounts.values()):
        text += " Error is the length of what compression left out, over that of the reply."
    return text


def _bars(counts: Sequence[Counter[str]], along: str, **more: Any) -> list[Trace]:
    return [
        charts.bars(outcome, colour, f"%{{{along}:,}}", **{along: heights}, **more)
        for outcome, colour in zip(OUTCOMES, _OUTCOME_COLOURS, strict=True)
        if any(heights := [own[outcome] for own in counts])
    ]


def _by_round(run: FinishedRun, ledger: Ledger) -> Chart:
    step = -(-len(ledger.rounds) // _MOST_BARS)
    rounds = list(ledger.rounds)[::step]
    title = "What became of the replies, by round" + f" (one in {step})" * (step > 1)
    bars = _bars([ledger.rounds[number] for number in rounds], "y", x=rounds)
    x, y = charts.round_axis(run.rounds), axis("clients")
    return Chart(title, bars, x, y, layout={"bargap": 0.1})


def _by_client(accounts: Mapping[str, Account]) -> Chart:
    title = "What became of the replies, by client"
    if len(accounts) > FEW:
        shares = {"clients": (BLUE, [own.used for own in accounts.values()])}
        return charts.histogram(title, "share of its turns in which a client was used", shares)
    bars = _bars([own.outcomes for own in accounts.values()], "x")
    chart = charts.by_name(title, bars, axis("rounds"), list(accounts))
    return replace(chart, height=max(chart.height, 320), wide=False)


def _accounts_table(accounts: Mapping[str, Account]) -> ReportTable:
    seen = [key for key in OUTCOMES if any(own.outcomes[key] for own in accounts.values())]
    counts: Columns = {outcome: (outcome.capitalize(), "count") for outcome in seen}
    records = [
        {"client": name, **{outcome: own.outcomes[outcome] for outcome in seen}, **own.figures}
        for name, own in accounts.items()
    ]
    return ReportTable("ledger", {"client": ("Client", "text"), **counts, **FIGURES}, records)


def show_periods(run: FinishedRun) -> Section | None:
    """Rows that arrive in periods: the score over time, the alarms, and what was forgotten."""
    if (found := run.results.periods) is None:
        return None
    main, clients = found["method"], found["clients"].values()
    text = [
        f"Rows arrived in {len(found['starts'])} periods of {found['rounds']} rounds. Under "
        f"{quoted(main)}, {sum(bool(own['alarms']) for own in clients):,} of {len(clients):,} "
        "clients found a change in their own training rows."
    ]
    forgotten = [
        f"{own['forgetting']:+.3g} under {quoted(name)}"
        for name, own in found["methods"].items()
        if own["forgetting"] is not None
    ]
    if forgotten:
        text.append(
            f"Forgetting is how much worse the {run.metric.title} on an earlier period's test rows "
            f"is at the end than when that period ended: {', '.join(forgotten)}. Where labels "
            "changed their meaning, it is right to forget."
        )
    drawn = [*_scores_by_period(run.metric.title, found), *_alarms(found)]
    return Section("Over time", text, drawn, {"Each client": run.tables["periods"]})


def _scores_by_period(score: str, found: Mapping[str, Any]) -> Iterator[Chart]:
    methods, starts, y = found["methods"], found["starts"], axis(score)
    styles = {name: charts.method_style(name, list(methods)) for name in methods}
    numbers = range(1, len(starts) + 1)
    ticks = charts.thinned(numbers, _MOST_PERIODS)
    if curve := methods[found["method"]]["curve"]:
        x = _period_axis(found)
        data = [_period_line(name, methods[name]["curve"], -1, **styles[name]) for name in methods]
        yield Chart(f"Test {score} on the present period", data, x, y)
        data = [
            _period_line(f"from {starts[tick - 1]}", curve, tick - 1, color=colour)
            for tick, colour in zip(ticks, COLOURS)
        ]
        yield Chart(f"Test {score} on each period, as later ones come", data, x, y)
    data = [charts.line(name, numbers, methods[name]["final"], **styles[name]) for name in methods]
    x = axis("period", tickvals=ticks, ticktext=[label(str(starts[tick - 1])) for tick in ticks])
    yield Chart(f"The last model's test {score} on each period", data, x, y)


def _period_line(name: str, curve: Sequence[Any], period: int, **style: Any) -> Trace:
    points = charts.thinned([at for at in curve if period < len(at["scores"])], _MOST_CURVE_POINTS)
    scores = (at["scores"][period] for at in points)
    return charts.line(name, (at["round"] for at in points), scores, **style)


def _alarms(found: Mapping[str, Any]) -> list[Chart]:
    raised = [alarm for own in found["clients"].values() for alarm in own["alarms"]]
    bars = [
        charts.bars(f"{change} changed", colour, "%{y}", x=[*own], y=[*own.values()], width=0.8)
        for change, colour in zip(CHANGES, COLOURS)
        if (own := Counter(alarm["round"] for alarm in raised if alarm["change"] == change))
    ]
    return [Chart("Alarms", bars, _period_axis(found), axis("clients"))] * bool(bars)


def _period_axis(found: Mapping[str, Any]) -> Axis:
    """With a line at each period's first round."""
    last = found["rounds"] * len(found["starts"])
    firsts = range(1, last + 1, found["rounds"] * -(-len(found["starts"]) // _MOST_PERIODS))
    return axis("round", tickvals=list(firsts), range=[0.5, last + 0.5], showgrid=True)
