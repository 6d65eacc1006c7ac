"""Gain by client, or just the scores where nobody trained alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unalike.core.baselines import ALONE
from unalike.core.results import CANNOT_TELL, GAINS, LOSES
from unalike.reporting import charts
from unalike.reporting.charts import BLUE, FEW, GREY, INK
from unalike.reporting.escapes import label
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section

_COLOURS = {GAINS: "#1b9078", CANNOT_TELL: GREY, LOSES: "#c0452a", "not judged": BLUE}
_MOST_RANKS = 140
_ZERO = {"zeroline": True, "zerolinecolor": INK, "rangemode": "tozero"}

Record = Mapping[str, Any]


def build(run: FinishedRun) -> Section:
    ranked = _ranked(run, "gain", 1)
    if not ranked:
        return _scores(run)
    text = [
        f"A gain is how much better a client's test {run.metric.title} is than if it trains alone. "
        "Above zero, joining is better."
    ]
    if run.early:
        text.append("Each line is a 95% interval by itself, so among many some will miss.")
    else:
        text.append(
            "Each line is one client's 95% interval by itself. Verdicts allow for the number of "
            "clients, so that at most about 5% are false. Some lean on the other clients' gains: "
            "the table of clients says which."
        )
    if undefined := len(run.results.clients) - len(ranked):
        text.append(
            f"Clients not drawn, since their {run.metric.title} is undefined: {undefined:,}."
        )
    if len(ranked) <= FEW:
        return Section("Gain by client", text, [_forest_plot(run, ranked)])
    ahead = sum(own["gain"] > 0 for own in ranked)
    text.append(f"Clearly or not, {ahead:,} of {len(ranked):,} clients score better than alone.")
    parts = {
        verdict: (colour, [own["gain"] for own in ranked if _verdict(own) == verdict])
        for verdict, colour in _COLOURS.items()
    }
    spread = charts.histogram("How the gains are spread", f"gain in {run.metric.title}", parts)
    return Section("Gain by client", text, [spread, _rank_plot(run, ranked[::-1])])


def _ranked(run: FinishedRun, key: str, sign: int) -> list[Record]:
    known = [own for own in run.tables["clients"].records if own[key] is not None]
    return sorted(known, key=lambda own: -sign * own[key])


def _verdict(client: Record) -> str:
    return client.get("verdict", "not judged")


def _forest_plot(run: FinishedRun, ranked: Sequence[Record]) -> charts.Chart:
    data, names = _marks(dict(enumerate(ranked)), upright=False), [own["client"] for own in ranked]
    summary = run.results.summary.judged
    if (gain := summary.gain) is not None:
        row, hover = [len(names)], "All, weighted by test rows: %{x:+.3g}"
        diamond = charts.dots("", INK, 13, hover, x=[gain], y=row, showlegend=False)
        diamond["marker"]["symbol"] = "diamond"
        data += [charts.whiskers(row, [summary.gain_interval], color=INK, width=4), diamond]
        names.append("All, weighted")
    x = charts.axis(f"gain in {run.metric.title}", **_ZERO)
    return charts.by_name("Gain, with its 95% interval", data, x, names)


def _rank_plot(run: FinishedRun, ranked: Sequence[Record]) -> charts.Chart:
    shown = dict(charts.thinned(list(enumerate(ranked, 1)), _MOST_RANKS))
    # The intervals of a few tiny clients would flatten everything else, so they run off the chart.
    ends = [end for own in ranked for end in own["gain_interval"] or ()] or [0]
    seen = [0, ranked[0]["gain"], ranked[-1]["gain"], *np.quantile(ends, [0.05, 0.95])]
    room = 0.06 * (max(seen) - min(seen)) or 1
    which = "Every client" if len(shown) == len(ranked) else f"{len(shown)} clients at even ranks"
    x = charts.axis("rank, from the lowest gain", showgrid=False, tickformat=",d")
    y = charts.axis(
        f"gain in {run.metric.title}", range=[min(seen) - room, max(seen) + room], **_ZERO
    )
    return charts.Chart(f"{which}, with intervals", _marks(shown, upright=True), x, y)


def _marks(clients: Mapping[int, Record], upright: bool) -> list[charts.Trace]:
    """Each client's gain and interval, at its place and in the colour of its verdict."""
    width, opacity, size = (1.2, 0.5, 4) if upright else (3, 1, 11)
    lines, dots = [], []
    for verdict, colour in _COLOURS.items():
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


def _scores(run: FinishedRun) -> Section:
    if not (ranked := _ranked(run, "score", run.metric.sign)):
        return Section("Gain by client", left_out=f"No client has a test {run.metric.title}.")
    names, scores = [own["client"] for own in ranked], [own["score"] for own in ranked]
    title, of = "Each client's score", f"test {run.metric.title}"
    if len(ranked) > FEW:
        chart = charts.histogram(title, of, {"clients": (BLUE, scores)})
    else:
        dots = charts.dots("", BLUE, 10, "%{text}: %{x}", x=charts.short(scores))
        dots |= {"text": [label(name, 80) for name in names]}
        chart = charts.by_name(title, [dots], charts.axis(of), names, showgrid=True)
    text = "There is no score from training alone to compare with, so there are no gains to show."
    return Section("Score by client", [text], [chart])
