"""How far the clients' updates go, and how much they agree."""

import numpy as np

from unalike.core.errors import quoted
from unalike.reporting.chart import BLUE, COLOURS, Chart, Trace, axis, hover, short
from unalike.reporting.escapes import label
from unalike.reporting.logs import Log
from unalike.reporting.run import FinishedRun
from unalike.reporting.section import TOO_EARLY, Section
from unalike.reporting.sections.curves import round_axis

_MOST_LINES = 8


def drift(run: FinishedRun) -> Section:
    log = next((own for own in (run.leader, *run.logs) if own and own.drift), None)
    if log is None:
        return Section("Drift", left_out=TOO_EARLY if run.early else "No updates were sent.")
    text = (
        f"Under {quoted(log.name)}. A cosine near 1 means that a client pulls the same way as the "
        "others, and one below 0 that it pulls against them. Cosines fall as training settles; one "
        "client that stays apart from the rest deserves a look."
    )
    drawn = [
        ("Length of each update", axis("norm", rangemode="tozero")),
        (
            "Agreement with the others' mean update",
            axis("cosine", range=[-1.05, 1.05], zeroline=True),
        ),
    ]
    charts = [
        Chart(title, data, {"xaxis": round_axis(run), "yaxis": up, "showlegend": True}, half=True)
        for which, (title, up) in enumerate(drawn)
        if (data := _traces(log, which))
    ]
    return Section("Drift", [text], charts)


def _traces(log: Log, which: int) -> list[Trace]:
    known = {
        round: {name: value for name, pair in own.items() if (value := pair[which]) is not None}
        for round, own in log.drift.items()
    }
    known = {round: own for round, own in known.items() if own}
    names = sorted({name for own in known.values() for name in own})
    dotted = {"mode": "lines+markers", "x": list(known), "marker": {"size": 4}}
    if len(names) <= _MOST_LINES:
        return [
            {
                **dotted,
                "name": label(name),
                "y": [own.get(name) for own in known.values()],
                "connectgaps": True,
                "line": {"color": colour, "width": 1.8},
                "hovertemplate": hover(name, "%{y:.3g} in round %{x}"),
            }
            for name, colour in zip(names, COLOURS)
        ]
    shares = [0, 0.1, 0.5, 0.9, 1]
    least, low, middle, high, most = map(
        short, np.array([np.quantile(list(own.values()), shares) for own in known.values()]).T
    )
    bands: list[Trace] = [
        {
            "mode": "lines",
            "name": name,
            "x": [*known, *reversed(known)],
            "y": under + over[::-1],
            "fill": "toself",
            "fillcolor": f"rgba(43,108,176,{opacity})",
            "line": {"width": 0},
            "hoverinfo": "skip",
        }
        for name, under, over, opacity in (
            ("all that were sampled", least, most, 0.1),
            ("middle 80%", low, high, 0.22),
        )
    ]
    return [*bands, {**dotted, "name": "median", "y": middle, "line": {"color": BLUE}}]
