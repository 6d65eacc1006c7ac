"""A comparison's methods, and what the clients chose among them."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from unalike.core.baselines import PARTS
from unalike.core.errors import quoted
from unalike.reporting.chart import (
    FEW,
    Chart,
    axis,
    height_for,
    histogram,
    hover,
    method_line,
    named_axis,
)
from unalike.reporting.escapes import label
from unalike.reporting.run import FinishedRun
from unalike.reporting.section import Section
from unalike.reporting.table import ReportTable


def methods(run: FinishedRun, tables: Mapping[str, ReportTable]) -> Section | None:
    if not run.methods:
        return None
    text = [
        f"The best single method by validation {'loss' if run.metric.fickle else run.score} is "
        f"{quoted(run.results['winner'])}. Trials of each one's settings: up to "
        f"{run.results['trials']}. Pooling puts all rows in one place: it is a yardstick, and no "
        "client can choose it."
    ]
    shown = [(f"Each method by itself, in {run.score}", tables["methods"])]
    if len(run.clients) <= FEW:
        names, *rest = tables["clients"].columns
        scores = [
            replace(column, heading=column.name.removeprefix("methods."))
            for column in rest
            if column.name.startswith("methods.")
        ]
        shown.append(
            (f"Each client's test {run.score}, by method", ReportTable("clients", [names, *scores]))
        )
    return Section("Methods", text, tables=shown)


def choices(run: FinishedRun) -> Section | None:
    chosen = {name: own["choice"] for name, own in run.clients.items() if "choice" in own}
    if not chosen:
        return None
    order = [log.name for log in run.logs]
    used = dict.fromkeys([*order, *(method for own in chosen.values() for method in own)])
    colours = {
        method: method_line(method, order)["color"]
        for method in used
        if any(method in own for own in chosen.values())
    }
    text = [
        "Each client predicts with a blend of these models, chosen on its validation rows. One "
        "with few such rows leans toward what works for the others."
    ]
    if len(chosen) <= FEW:
        return Section("Each client's choice", text, [_blends(chosen, colours)])
    alone = [
        (
            "clients",
            method_line("alone", order)["color"],
            [sum(c.get(part, 0) for part in PARTS["alone"]) for c in chosen.values()],
        )
    ]
    reliance = histogram(
        "How far clients keep to their own model", "share of alone in the blend", alone
    )
    return Section("Each client's choice", text, [_favourites(chosen, colours), reliance])


def _blends(chosen: Mapping[str, Mapping[str, float]], colours: Mapping[str, str]) -> Chart:
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": label(method),
            "x": [own.get(method, 0) for own in chosen.values()],
            "marker": {"color": colour},
            "hovertemplate": hover(method, "%{x:.0%}"),
        }
        for method, colour in colours.items()
    ]
    layout = {
        "xaxis": axis("share of the blend", tickformat=".0%", range=[0, 1]),
        "yaxis": named_axis(list(chosen)),
        "barmode": "stack",
        "bargap": 0.35,
        "showlegend": True,
    }
    return Chart("Each client's blend", bars, layout, height_for(len(chosen)))


def _favourites(chosen: Mapping[str, Mapping[str, float]], colours: Mapping[str, str]) -> Chart:
    counts = Counter(max(own, key=own.__getitem__) for own in chosen.values())
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [counts[method] for method in colours],
        "marker": {"color": list(colours.values())},
        "texttemplate": "%{x:,}",
        "textposition": "outside",
        "cliponaxis": False,
        "hoverinfo": "skip",
    }
    layout = {"xaxis": axis("clients"), "yaxis": named_axis(list(colours)), "bargap": 0.35}
    layout["margin"] = {"r": 48}
    return Chart("Clients by the largest part of their blend", [bars], layout, half=True)
