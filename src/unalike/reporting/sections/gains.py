"""Gain by client, or just the scores where nobody trained alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from unalike.reporting.chart import (
    BLUE,
    FEW,
    GREY,
    INK,
    Chart,
    Trace,
    axis,
    height_for,
    histogram,
    named_axis,
    short,
    thinned,
    whiskers,
)
from unalike.reporting.escapes import label
from unalike.reporting.run import FinishedRun
from unalike.reporting.section import Section

_COLOURS = {"gains": "#1b9078", "cannot tell": GREY, "loses": "#c0452a", "not judged": BLUE}
_MOST_RANKS = 140
_ZERO = {"zeroline": True, "zerolinecolor": INK, "rangemode": "tozero"}

Client = tuple[str, Mapping[str, Any]]


def gains(run: FinishedRun) -> Section:
    ranked = _ranked(run, "gain", 1)
    if not ranked:
        return _scores(run)
    text = [
        f"A gain is how much better a client's test {run.score} is than if it trains alone. "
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
    if undefined := len(run.clients) - len(ranked):
        text.append(f"Clients not drawn, since their {run.score} is undefined: {undefined:,}.")
    if len(ranked) <= FEW:
        return Section("Gain by client", text, [_forest(run, ranked)])
    ahead = sum(own["gain"] > 0 for _, own in ranked)
    text.append(f"Clearly or not, {ahead:,} of {len(ranked):,} clients score better than alone.")
    parts = [
        (word, colour, [own["gain"] for _, own in ranked if _verdict(own) == word])
        for word, colour in _COLOURS.items()
    ]
    spread = histogram("How the gains are spread", f"gain in {run.score}", parts)
    return Section("Gain by client", text, [spread, _ranks(run, ranked[::-1])])


def _ranked(run: FinishedRun, key: str, sign: int) -> list[Client]:
    known = [(name, own) for name, own in run.clients.items() if own[key] is not None]
    return sorted(known, key=lambda pair: -sign * pair[1][key])


def _verdict(own: Mapping[str, Any]) -> str:
    return own.get("verdict", "not judged")


def _forest(run: FinishedRun, ranked: Sequence[Client]) -> Chart:
    data, names = _marks(ranked, range(len(ranked)), upright=False), [name for name, _ in ranked]
    if run.summary["gain"] is not None:
        data.append(
            whiskers([len(names)], [run.summary["gain_interval"]], {"color": INK, "width": 4})
        )
        data.append(
            {
                "mode": "markers",
                "x": [run.summary["gain"]],
                "y": [len(names)],
                "marker": {"color": INK, "size": 13, "symbol": "diamond"},
                "hovertemplate": "All, weighted by test rows: %{x:+.3g}<extra></extra>",
                "showlegend": False,
            }
        )
        names.append("All, weighted")
    title = "Gain, with its 95% interval"
    layout = {"xaxis": axis(f"gain in {run.score}", **_ZERO), "yaxis": named_axis(names)}
    return Chart(title, data, layout | {"showlegend": not run.early}, height_for(len(names)))


def _ranks(run: FinishedRun, ranked: Sequence[Client]) -> Chart:
    places = thinned(range(1, len(ranked) + 1), _MOST_RANKS)
    data = _marks([ranked[place - 1] for place in places], places, upright=True)
    # The intervals of a few tiny clients would flatten everything else, so they run off the chart.
    ends = [end for _, own in ranked for end in own["gain_interval"] or ()] or [0]
    seen = [0, ranked[0][1]["gain"], ranked[-1][1]["gain"], *np.quantile(ends, [0.05, 0.95])]
    room = 0.06 * (max(seen) - min(seen)) or 1
    which = "Every client" if len(places) == len(ranked) else f"{len(places)} clients at even ranks"
    layout = {
        "xaxis": axis("rank, from the lowest gain", showgrid=False, tickformat=",d"),
        "yaxis": axis(f"gain in {run.score}", range=[min(seen) - room, max(seen) + room], **_ZERO),
    }
    return Chart(f"{which}, with intervals", data, layout, half=True)


def _marks(clients: Sequence[Client], places: Sequence[int], upright: bool) -> list[Trace]:
    lines, dots = [], []
    for word, colour in _COLOURS.items():
        found = [
            (at, *client) for at, client in zip(places, clients) if _verdict(client[1]) == word
        ]
        if not found:
            continue
        at, names, owns = zip(*found)
        look = {"color": colour, "width": 1.2 if upright else 3}
        line = whiskers(at, [own["gain_interval"] for own in owns], look, upright)
        lines.append(line | {"legendgroup": word, "opacity": 0.5 if upright else 1})
        values = short(own["gain"] for own in owns)
        dots.append(
            {
                "mode": "markers",
                "name": word,
                "legendgroup": word,
                "x": at if upright else values,
                "y": values if upright else at,
                "marker": {"color": colour, "size": 4 if upright else 11},
                "hovertext": list(map(_said, names, owns)),
                "hoverinfo": "text",
            }
        )
    return lines + dots


def _said(name: str, own: Mapping[str, Any]) -> str:
    scores = f"{own['score']:.4g}, against {own['alone']:.4g} alone"
    return (
        f"{label(name, 80)}<br>{scores}<br>{own.get('test_rows', own['rows']['test']):,} test rows"
    )


def _scores(run: FinishedRun) -> Section:
    if not (ranked := _ranked(run, "score", run.metric.sign)):
        return Section("Gain by client", left_out=f"No client has a test {run.score}.")
    names, scores = [name for name, _ in ranked], short(own["score"] for _, own in ranked)
    title, of = "Each client's score", f"test {run.score}"
    if len(ranked) > FEW:
        chart = histogram(title, of, [("clients", BLUE, [own["score"] for _, own in ranked])])
    else:
        dots = {"mode": "markers", "x": scores, "y": list(range(len(names)))}
        dots |= {"text": [label(name, 80) for name in names]}
        look = {
            "marker": {"color": BLUE, "size": 10},
            "hovertemplate": "%{text}: %{x}<extra></extra>",
        }
        layout = {"xaxis": axis(of), "yaxis": named_axis(names) | {"showgrid": True}}
        chart = Chart(title, [dots | look], layout, height_for(len(names)))
    text = "There is no score from training alone to compare with, so there are no gains to show."
    return Section("Score by client", [text], [chart])
