"""Rows that arrive in periods: the score over time, the alarms, and what was forgotten."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from unalike.core.errors import quoted
from unalike.engine.client.replay_memory import CHANGES
from unalike.reporting.chart import COLOURS, Chart, Trace, axis, hover, method_line, short, thinned
from unalike.reporting.escapes import label
from unalike.reporting.run import FinishedRun
from unalike.reporting.section import Section
from unalike.reporting.table import ReportTable

_MOST_POINTS, _MOST_PERIODS = 200, len(COLOURS)

Points = Sequence[tuple[int, float | None]]


def periods(run: FinishedRun, tables: Mapping[str, ReportTable]) -> Section | None:
    if (found := run.results.get("periods")) is None:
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
            f"Forgetting is how much worse the {run.score} on an earlier period's test rows is at "
            f"the end than when that period ended: {', '.join(forgotten)}. Where labels changed "
            "their meaning, it is right to forget."
        )
    charts = [*_over_time(run, found), _at_the_end(run, found), *_alarms(found)]
    return Section("Over time", text, charts, [("Each client", tables["periods"])])


def _over_time(run: FinishedRun, found: Mapping[str, Any]) -> list[Chart]:
    names, starts = list(found["methods"]), found["starts"]
    if not (curve := found["methods"][found["method"]]["curve"]):
        return []
    present = [
        _line(name, [(at["round"], at["scores"][-1]) for at in own["curve"]])
        | {"line": method_line(name, names)}
        for name, own in found["methods"].items()
    ]
    each = [
        _line(
            f"from {starts[period]}",
            [(at["round"], at["scores"][period]) for at in curve if period < len(at["scores"])],
        )
        | {"line": {"color": colour}}
        for period, colour in zip(thinned(range(len(starts)), _MOST_PERIODS), COLOURS)
    ]
    layout = {"xaxis": _rounds(found), "yaxis": axis(run.score), "showlegend": True}
    return [
        Chart(f"Test {run.score} on the present period", present, layout, half=True),
        Chart(f"Test {run.score} on each period, as later ones come", each, layout, half=True),
    ]


def _at_the_end(run: FinishedRun, found: Mapping[str, Any]) -> Chart:
    names, starts = list(found["methods"]), found["starts"]
    data = [
        _line(name, list(enumerate(own["final"], 1))) | {"line": method_line(name, names)}
        for name, own in found["methods"].items()
    ]
    ticks = thinned(range(1, len(starts) + 1), _MOST_PERIODS)
    words = [label(str(starts[tick - 1])) for tick in ticks]
    across = axis("period", tickvals=[int(tick) for tick in ticks], ticktext=words)
    layout = {"xaxis": across, "yaxis": axis(run.score), "showlegend": True}
    return Chart(f"The last model's test {run.score} on each period", data, layout, half=True)


def _alarms(found: Mapping[str, Any]) -> list[Chart]:
    raised = [alarm for own in found["clients"].values() for alarm in own["alarms"]]
    bars = [
        {"type": "bar", "name": f"{change} changed", "x": list(counts), "y": list(counts.values())}
        | {"width": 0.8, "marker": {"color": colour}}
        for change, colour in zip(CHANGES, COLOURS)
        if (counts := Counter(alarm["round"] for alarm in raised if alarm["change"] == change))
    ]
    axes = {"xaxis": _rounds(found), "yaxis": axis("clients")}
    layout = {**axes, "barmode": "stack", "showlegend": True}
    return [Chart("Alarms", bars, layout, half=True)] if bars else []


def _rounds(found: Mapping[str, Any]) -> dict[str, Any]:
    """With a line at each period's first round."""
    last = found["rounds"] * len(found["starts"])
    firsts = range(1, last + 1, found["rounds"] * -(-len(found["starts"]) // _MOST_PERIODS))
    return axis("round", tickvals=list(firsts), range=[0.5, last + 0.5], showgrid=True)


def _line(name: str, points: Points) -> Trace:
    points = thinned(points, _MOST_POINTS)
    return {
        "mode": "lines+markers" if len(points) < 16 else "lines",
        "name": label(name),
        "x": [x for x, _ in points],
        "y": short(y for _, y in points),
        "hovertemplate": hover(name, "%{y:.4g} at %{x}"),
    }
