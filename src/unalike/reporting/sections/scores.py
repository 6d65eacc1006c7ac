"""Every metric, the groups, the contributions and each client's record: mostly tables."""

from collections.abc import Mapping
from dataclasses import replace

from unalike.core.errors import quoted
from unalike.core.metrics import METRICS
from unalike.reporting.chart import (
    BLUE,
    FEW,
    Chart,
    Trace,
    axis,
    height_for,
    histogram,
    named_axis,
    short,
    whiskers,
)
from unalike.reporting.run import FinishedRun
from unalike.reporting.section import Section
from unalike.reporting.table import ReportTable


def metrics(run: FinishedRun, tables: Mapping[str, ReportTable]) -> Section:
    text = (
        "Weighted is by test rows, and the mean counts every client the same. The worst tenth is "
        "the mean of the tenth of clients that score worst, and the spread is a standard "
        "deviation. Clients at which a metric is undefined are skipped."
    )
    names, *rest = tables["metrics"].columns
    names = replace(names, values=[METRICS[name].title for name in names.values])
    shown = [("Over the clients", ReportTable("metrics", [names, *rest]))]
    if len(run.clients) <= FEW and not run.early:
        names, *rest = tables["clients"].columns
        each = [
            replace(column, heading=METRICS[column.name.removeprefix("metrics.")].title)
            for column in rest
            if column.name.startswith("metrics.")
        ]
        shown.append(("By client", ReportTable("clients", [names, *each])))
    return Section("All metrics", [text], tables=shown)


def groups(run: FinishedRun, tables: Mapping[str, ReportTable]) -> Section | None:
    if "groups" not in tables:
        return None
    text, rated = (
        [f"A group's {run.score} is a mean of its clients' own, weighted by test rows."],
        [],
    )
    for way in run.results["groups"]:
        known = [(name, own) for name, own in way["groups"].items() if own["tpr"] is not None]
        rated += [(f"{way['column'] or 'clients'}: {name}", own) for name, own in known]
        if way.get("too_small"):
            text.append(
                f"Values of {quoted(way['column'])} that are left out, as too few people in the "
                f"test rows have them: {way['too_small']:,}."
            )
        if way["tpr_gap"] is not None:
            (low, _), *_, (high, _) = sorted(known, key=lambda pair: pair[1]["tpr"])
            by = quoted(way["column"]) if way["column"] else "groups of clients"
            text.append(
                f"By {by}, the gap in true-positive rate is {way['tpr_gap']:.3f}: it is lowest for "
                f"{quoted(low)} and highest for {quoted(high)}."
            )
    charts = []
    if 0 < len(rated) <= FEW:
        places = list(range(len(rated)))
        spans = whiskers(places, [own["tpr_interval"] for _, own in rated], {"color": BLUE})
        dots: Trace = {"mode": "markers", "x": short(own["tpr"] for _, own in rated), "y": places}
        dots |= {"marker": {"color": BLUE, "size": 10}, "hoverinfo": "x"}
        layout = {
            "xaxis": axis("share of the positive test rows that are found", tickformat=".0%"),
            "yaxis": named_axis([name for name, _ in rated]),
            "showlegend": False,
        }
        title = "True-positive rate, with its 95% interval"
        charts.append(Chart(title, [spans, dots], layout, height_for(len(rated))))
    return Section("Groups", text, charts, [("By group", tables["groups"])])


def contributions(run: FinishedRun, tables: Mapping[str, ReportTable]) -> Section | None:
    if "contributions" not in tables:
        return None
    found, charts = run.results["contributions"], []
    text = (
        f"What a client added is how much the others' validation {found['loss']} rises when "
        f"{quoted(found['method'])} is trained without it. "
    )
    if any(own["share"] is not None for own in found["clients"].values()):
        text += "Shares divide what was added. A client that added nothing, or did harm, has none."
    else:
        text += "The intervals are too wide to divide what was added into shares."
    added = {
        name: own["added"] for name, own in found["clients"].items() if own["added"] is not None
    }
    title, of = "What each client added to the others", "rise in their loss without it"
    if len(added) > FEW:
        charts.append(histogram(title, of, [("clients", BLUE, list(added.values()))]))
    elif added:
        names = sorted(added, key=lambda name: -added[name])
        bars = {"type": "bar", "orientation": "h", "x": short(added[name] for name in names)}
        layout = {"xaxis": axis(of, zeroline=True), "yaxis": named_axis(names), "bargap": 0.35}
        look = {"marker": {"color": BLUE}, "hoverinfo": "x"}
        charts.append(Chart(title, [bars | look], layout, height_for(len(names))))
    return Section("Contributions", [text], charts, [("Shares", tables["contributions"])])


def records(run: FinishedRun, tables: Mapping[str, ReportTable]) -> Section:
    """The worst off come first, so that they are in the page however many are cut from it."""
    owns, sign = list(run.clients.values()), run.metric.sign

    def standing(i: int) -> tuple[bool, bool, float, float]:
        gain, score = owns[i]["gain"], owns[i]["score"]
        return owns[i].get("verdict") != "loses", score is None, gain or 0, sign * (score or 0)

    order = sorted(range(len(owns)), key=standing)
    columns = [replace(c, values=[c.values[i] for i in order]) for c in tables["clients"].shown]
    caption = f"Test {run.score}, with the worst off first"
    return Section("Each client's record", tables=[(caption, ReportTable("clients", columns))])
