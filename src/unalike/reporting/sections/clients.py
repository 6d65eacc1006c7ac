"""Sections with a figure for each client: its gain, its choice, what it added, its record."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unalike.core.baselines import ALONE
from unalike.core.errors import quoted
from unalike.core.results import CANNOT_TELL, GAINS, LOSES
from unalike.reporting import charts
from unalike.reporting.charts import BLUE, FEW, GREY, INK, Chart, Trace, axis
from unalike.reporting.escapes import label
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section

_VERDICT_COLOURS = {GAINS: "#1b9078", CANNOT_TELL: GREY, LOSES: "#c0452a", "not judged": BLUE}
_MOST_RANKS = 140
_ZERO = {"zeroline": True, "zerolinecolor": INK, "rangemode": "tozero"}

Record = Mapping[str, Any]


def show_gains(run: FinishedRun) -> Section:
    """Gain by client, or just the scores where nobody trained alone."""
    if not (ranked := _ranked(run, "gain", 1)):
        return _show_scores(run)
    score = run.metric.title
    intervals = (
        "Each line is one client's 95% interval by itself. Verdicts allow for the number of "
        "clients, so that at most about 5% are false. Some lean on the other clients' gains: "
        "the table of clients says which."
    )
    if run.early:
        intervals = "Each line is a 95% interval by itself, so among many some will miss."
    meaning = f"A gain is how much better a client's test {score} is than if it trains alone."
    text = [f"{meaning} Above zero, joining is better.", intervals]
    if undefined := len(run.results.clients) - len(ranked):
        text.append(f"Clients not drawn, since their {score} is undefined: {undefined:,}.")
    if len(ranked) <= FEW:
        return Section("Gain by client", text, [_forest_plot(run, ranked)])
    ahead = sum(own["gain"] > 0 for own in ranked)
    text.append(f"Clearly or not, {ahead:,} of {len(ranked):,} clients score better than alone.")
    parts = {
        verdict: (colour, [own["gain"] for own in ranked if _verdict(own) == verdict])
        for verdict, colour in _VERDICT_COLOURS.items()
    }
    spread = charts.histogram("How the gains are spread", f"gain in {score}", parts)
    return Section("Gain by client", text, [spread, _rank_plot(run, ranked[::-1])])


def _ranked(run: FinishedRun, key: str, sign: int) -> list[Record]:
    known = [own for own in run.tables["clients"].records if own[key] is not None]
    return sorted(known, key=lambda own: -sign * own[key])


def _verdict(client: Record) -> str:
    return client.get("verdict", "not judged")


def _forest_plot(run: FinishedRun, ranked: Sequence[Record]) -> Chart:
    data, names = _marks(dict(enumerate(ranked)), upright=False), [own["client"] for own in ranked]
    summary = run.results.summary.judged
    if (gain := summary.gain) is not None:
        row, hover = [len(names)], "All, weighted by test rows: %{x:+.3g}"
        diamond = charts.dots("", INK, 13, hover, x=[gain], y=row, showlegend=False)
        diamond["marker"]["symbol"] = "diamond"
        data += [charts.whiskers(row, [summary.gain_interval], color=INK, width=4), diamond]
        names.append("All, weighted")
    x = axis(f"gain in {run.metric.title}", **_ZERO)
    return charts.by_name("Gain, with its 95% interval", data, x, names)


def _rank_plot(run: FinishedRun, ranked: Sequence[Record]) -> Chart:
    shown = dict(charts.thinned(list(enumerate(ranked, 1)), _MOST_RANKS))
    # The intervals of a few tiny clients would flatten everything else, so they run off the chart.
    ends = [end for own in ranked for end in own["gain_interval"] or ()] or [0]
    seen = [0, ranked[0]["gain"], ranked[-1]["gain"], *np.quantile(ends, [0.05, 0.95])]
    room = 0.06 * (max(seen) - min(seen)) or 1
    which = "Every client" if len(shown) == len(ranked) else f"{len(shown)} clients at even ranks"
    x = axis("rank, from the lowest gain", showgrid=False, tickformat=",d")
    y = axis(f"gain in {run.metric.title}", range=[min(seen) - room, max(seen) + room], **_ZERO)
    return Chart(f"{which}, with intervals", _marks(shown, upright=True), x, y)


def _marks(clients: Mapping[int, Record], upright: bool) -> list[Trace]:
    """Each client's gain and interval, at its place and in the colour of its verdict."""
    width, opacity, size = (1.2, 0.5, 4) if upright else (3, 1, 11)
    lines, dots = [], []
    for verdict, colour in _VERDICT_COLOURS.items():
        if found := {at: own for at, own in clients.items() if _verdict(own) == verdict}:
            places, intervals = list(found), [own["gain_interval"] for own in found.values()]
            line = charts.whiskers(places, intervals, upright, color=colour, width=width)
            lines.append(line | {"legendgroup": verdict, "opacity": opacity})
            gains = charts.short(own["gain"] for own in found.values())
            x, y = (places, gains) if upright else (gains, places)
            dot = charts.dots(verdict, colour, size, "%{text}", x=x, y=y, legendgroup=verdict)
            dots.append(dot | {"text": list(map(_hover_text, found.values()))})
    return lines + dots


def _hover_text(own: Record) -> str:
    scores = f"{own['score']:.4g}, against {own[ALONE]:.4g} alone"
    rows = own.get("test_rows", own["rows"]["test"])
    return f"{label(own['client'], 80)}<br>{scores}<br>{rows:,} test rows"


def _show_scores(run: FinishedRun) -> Section:
    if not (ranked := _ranked(run, "score", run.metric.sign)):
        return Section("Gain by client", left_out=f"No client has a test {run.metric.title}.")
    names, scores = [own["client"] for own in ranked], [own["score"] for own in ranked]
    title, of = "Each client's score", f"test {run.metric.title}"
    if len(ranked) > FEW:
        chart = charts.histogram(title, of, {"clients": (BLUE, scores)})
    else:
        dots = charts.dots("", BLUE, 10, "%{text}: %{x}", x=charts.short(scores))
        dots |= {"text": [label(name, 80) for name in names]}
        chart = charts.by_name(title, [dots], axis(of), names, showgrid=True)
    text = "There is no score from training alone to compare with, so there are no gains to show."
    return Section("Score by client", [text], [chart])


def show_choices(run: FinishedRun) -> Section | None:
    """The blend of models that each client chose."""
    chosen = {name: own.choice for name, own in run.results.clients.items() if own.choice}
    if not chosen:
        return None
    order = [log.name for log in run.logs]
    used = dict.fromkeys(method for own in chosen.values() for method in own)
    colours = {m: charts.method_style(m, order)["color"] for m in [*order, *used] if m in used}
    text = (
        "Each client predicts with a blend of these models, chosen on its validation rows. One "
        "with few such rows leans toward what works for the others."
    )
    if len(chosen) > FEW:
        return Section("Each client's choice", [text], _blends_in_brief(chosen.values(), colours))
    bars = [
        charts.bars(method, colour, "%{x:.0%}", x=[own.get(method, 0) for own in chosen.values()])
        for method, colour in colours.items()
    ]
    x = axis("share of the blend", tickformat=".0%", range=[0, 1])
    chart = charts.by_name("Each client's blend", bars, x, list(chosen))
    return Section("Each client's choice", [text], [chart])


def _blends_in_brief(blends: Collection[Record], colours: Mapping[str, str]) -> list[Chart]:
    counts = Counter(max(own, key=own.__getitem__) for own in blends)
    bars = charts.bars("", list(colours.values()), "%{x:,}", x=[counts[own] for own in colours])
    bars |= {"texttemplate": "%{x:,}", "textposition": "outside", "cliponaxis": False}
    title, y = "Clients by the largest part of their blend", charts.named_axis(list(colours))
    favourites = Chart(title, [bars], axis("clients"), y, layout={"margin": {"r": 48}})
    alone = [sum(own.get(part, 0) for part in ALONE.parts) for own in blends]
    title, of = "How far clients keep to their own model", "share of alone in the blend"
    return [favourites, charts.histogram(title, of, {"clients": (GREY, alone)})]


def show_contributions(run: FinishedRun) -> Section | None:
    found, table, drawn = run.results.contributions, run.tables.get("contributions"), []
    if not (found and table):
        return None
    text = (
        f"What a client added is how much the others' validation {found['loss']} rises when "
        f"{quoted(found['method'])} is trained without it. "
    )
    if any(own["share"] is not None for own in found["clients"].values()):
        text += "Shares divide what was added. A client that added nothing, or did harm, has none."
    else:
        text += "The intervals are too wide to divide what was added into shares."
    added = {own["client"]: own["added"] for own in table.records if own["added"] is not None}
    title, of = "What each client added to the others", "rise in their loss without it"
    if len(added) > FEW:
        drawn.append(charts.histogram(title, of, {"clients": (BLUE, [*added.values()])}))
    elif added:
        bars = charts.bars("", BLUE, "%{x}", x=charts.short(added.values()))
        drawn.append(charts.by_name(title, [bars], axis(of, zeroline=True), list(added)))
    return Section("Contributions", [text], drawn, {"Shares": table})


def show_records(run: FinishedRun) -> Section:
    """Each client's record. The worst off come first, so that they are never cut from the page."""

    def rank(own: Record) -> tuple[bool, bool, float, float]:
        score = run.metric.sign * (own["score"] or 0)
        return own.get("verdict") != LOSES, own["score"] is None, own["gain"] or 0, score

    table = replace(run.tables["clients"], records=sorted(run.tables["clients"].records, key=rank))
    caption = f"Test {run.metric.title}, with the worst off first"
    return Section("Each client's record", tables={caption: table})
