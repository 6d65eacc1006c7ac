"""The section on whether predicted chances come true, and on which rows are flagged."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle

from unalike.core.calibration import Calibration
from unalike.reporting import charts
from unalike.reporting.charts import BLUE, COLOURS, FEW, GREY, INK, Chart, axis
from unalike.reporting.escapes import label
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section

_MOST_CURVES, _MOST_CLIENTS = 8, 500
_ALL = "All clients"


def show_calibration(run: FinishedRun) -> Section | None:
    """A classifier's curves, and each client's slope, intercept and threshold."""
    results, table = run.results, run.tables.get("calibration")
    if table is None:
        return None
    judged = {name: own.judged.calibration for name, own in results.clients.items()}
    each = {name: own for name, own in judged.items() if own}
    whole = results.summary.judged.calibration
    text = [
        "A model is calibrated if, of the rows that it gives a chance of 20%, a fifth come true. "
        "Its curve then follows the dashed line, with a slope of 1 and an intercept of 0. A slope "
        "under 1 means that it is too sure, and an intercept above 0 that its chances are too low.",
        "Of two classes, the chance is the positive one's, and of more the likeliest one's. The "
        "figures are on test rows, after any recalibration. Each point is a mean of several "
        "people, so a client with few test rows has few points, or none.",
    ]
    largest = sorted(each, key=lambda name: -each[name]["rows"])
    curves = {name: each[name] for name in largest[:_MOST_CURVES]}
    whose = f"the {len(curves)} largest clients" if len(each) > len(curves) else "each client"
    title = f"Calibration of {whose}"
    drawn = [draw_calibration(curves, title)] if curves else []
    if whole and len(results.clients) > 1:
        drawn.insert(0, draw_calibration({_ALL: whole}, "Calibration of all clients together"))
    if len(each) > 1:
        drawn.append(_draw_rates({name: each[name] for name in largest[:_MOST_CLIENTS]}))
    caption = "Calibration and threshold, by client"
    if len(table.records) > _MOST_CLIENTS:
        records = sorted(table.records, key=lambda own: -own.get("rows", 0))[:_MOST_CLIENTS]
        table, caption = replace(table, records=records), f"{caption}: the {len(records)} largest"
    return Section("Calibration", text, drawn, {caption: table})


def draw_calibration(curves: Mapping[str, Calibration], title: str = "Calibration") -> Chart:
    data, top = [], 0.0
    for (name, own), colour in zip(curves.items(), cycle(COLOURS)):
        x, y = ([point[key] for point in own["curve"]] for key in ("predicted", "observed"))
        line, top = charts.line(name, x, y, color=colour), max(top, *x, *y)
        hover = f"{label(name, 80)}<br>%{{y:.1%}} came true, of %{{x:.1%}} predicted<extra></extra>"
        data.append(line | {"marker": {"size": 7}, "hovertemplate": hover})
    return _beside_diagonal(title, data, top, "predicted chance", "share that came true")


def _draw_rates(clients: Mapping[str, Calibration]) -> Chart:
    every = list(clients.values())
    said, seen = (charts.short(own[key] for own in every) for key in ("predicted", "observed"))
    intervals = [own["observed_interval"] for own in every]
    if len(every) > FEW:
        dots = charts.dots("", BLUE, 5, "%{text}: %{y:.1%}, of %{x:.1%} predicted", x=said, y=seen)
        dots |= {"text": [label(name, 80) for name in clients], "opacity": 0.6}
        top = max(own[key] for own in every for key in ("predicted", "observed"))
        title = f"Mean prediction and observed rate, at {len(every):,} clients"
        return _beside_diagonal(title, [dots], top, "mean prediction", "observed rate")
    data = [
        charts.whiskers(range(len(every)), intervals, color=INK),
        charts.dots("observed", INK, 9, "%{x:.1%}", x=seen),
        charts.dots("predicted", COLOURS[1], 11, "%{x:.1%}", x=said),
    ]
    title = "Mean prediction, and the observed rate with its 95% interval"
    return charts.by_name(title, data, axis("share of test rows", tickformat="~%"), list(clients))


def _beside_diagonal(title: str, data: list[charts.Trace], top: float, x: str, y: str) -> Chart:
    end = min(1.1 * top, 1) or 1
    ideal = charts.line("", [0, end], [0, end], color=GREY, dash="dash", width=1)
    ideal |= {"mode": "lines", "hoverinfo": "skip", "hovertemplate": None, "showlegend": False}
    scale = {"tickformat": "~%", "range": [-0.03 * end, 1.03 * end]}
    return Chart(title, [ideal, *data], axis(x, **scale), axis(y, **scale), 380)
