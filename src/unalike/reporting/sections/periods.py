"""Rows that arrive in periods: the score over time, the alarms, and what was forgotten."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from unalike.core.errors import quoted
from unalike.engine.client.replay_memory import CHANGES
from unalike.reporting import charts
from unalike.reporting.escapes import label
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section

_MOST_POINTS, _MOST_PERIODS = 200, len(charts.COLOURS)


def build(run: FinishedRun) -> Section | None:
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
    drawn = [*_over_time(run, found), _at_the_end(run, found), *_alarms(found)]
    return Section("Over time", text, drawn, {"Each client": run.tables["periods"]})


def _over_time(run: FinishedRun, found: Mapping[str, Any]) -> list[charts.Chart]:
    names, starts = list(found["methods"]), found["starts"]
    if not (curve := found["methods"][found["method"]]["curve"]):
        return []
    present = [
        _line(name, own["curve"], -1, **charts.method_style(name, names))
        for name, own in found["methods"].items()
    ]
    each = [
        _line(f"from {starts[period]}", curve, period, color=colour)
        for period, colour in zip(charts.thinned(range(len(starts)), _MOST_PERIODS), charts.COLOURS)
    ]
    axes = _round_axis(found), charts.axis(run.metric.title)
    return [
        charts.Chart(f"Test {run.metric.title} on the present period", present, *axes),
        charts.Chart(f"Test {run.metric.title} on each period, as later ones come", each, *axes),
    ]


def _line(name: str, curve: Sequence[Any], period: int, **style: Any) -> charts.Trace:
    points = charts.thinned([at for at in curve if period < len(at["scores"])], _MOST_POINTS)
    scores = (at["scores"][period] for at in points)
    return charts.line(name, (at["round"] for at in points), scores, **style)


def _at_the_end(run: FinishedRun, found: Mapping[str, Any]) -> charts.Chart:
    names, numbers = list(found["methods"]), range(1, len(found["starts"]) + 1)
    data = [
        charts.line(name, numbers, own["final"], **charts.method_style(name, names))
        for name, own in found["methods"].items()
    ]
    ticks = charts.thinned(numbers, _MOST_PERIODS)
    words = [label(str(found["starts"][tick - 1])) for tick in ticks]
    x, y = charts.axis("period", tickvals=ticks, ticktext=words), charts.axis(run.metric.title)
    return charts.Chart(f"The last model's test {run.metric.title} on each period", data, x, y)


def _alarms(found: Mapping[str, Any]) -> list[charts.Chart]:
    raised = [alarm for own in found["clients"].values() for alarm in own["alarms"]]
    bars = [
        charts.bars(f"{change} changed", colour, "%{y}", x=[*own], y=[*own.values()], width=0.8)
        for change, colour in zip(CHANGES, charts.COLOURS)
        if (own := Counter(alarm["round"] for alarm in raised if alarm["change"] == change))
    ]
    return [charts.Chart("Alarms", bars, _round_axis(found), charts.axis("clients"))] * bool(bars)


def _round_axis(found: Mapping[str, Any]) -> charts.Axis:
    """With a line at each period's first round."""
    last = found["rounds"] * len(found["starts"])
    firsts = range(1, last + 1, found["rounds"] * -(-len(found["starts"]) // _MOST_PERIODS))
    return charts.axis("round", tickvals=list(firsts), range=[0.5, last + 0.5], showgrid=True)
