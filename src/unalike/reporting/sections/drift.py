"""How far the clients' updates go, and how much they agree."""

import numpy as np

from unalike.core.errors import quoted
from unalike.reporting import charts
from unalike.reporting.run import FinishedRun, TrainingLog
from unalike.reporting.sections import TOO_EARLY, Section

_MOST_LINES = 8


def build(run: FinishedRun) -> Section:
    log = next((own for own in (run.leader, *run.logs) if own and own.drift), None)
    if log is None:
        return Section("Drift", left_out=TOO_EARLY if run.early else "No updates were sent.")
    text = (
        f"Under {quoted(log.name)}. A cosine near 1 means that a client pulls the same way as the "
        "others, and one below 0 that it pulls against them. Cosines fall as training settles; one "
        "client that stays apart from the rest deserves a look."
    )
    agreement = charts.axis("cosine", range=[-1.05, 1.05], zeroline=True)
    axes = {
        "Length of each update": charts.axis("norm", rangemode="tozero"),
        "Agreement with the others' mean update": agreement,
    }
    drawn = [
        charts.Chart(title, data, charts.round_axis(run.rounds), y)
        for which, (title, y) in enumerate(axes.items())
        if (data := _traces(log, which))
    ]
    return Section("Drift", [text], drawn)


def _traces(log: TrainingLog, which: int) -> list[charts.Trace]:
    """A line for each client, or for many clients, their median in bands."""
    known = {
        round: {name: value for name, pair in own.items() if (value := pair[which]) is not None}
        for round, own in log.drift.items()
    }
    known = {round: own for round, own in known.items() if own}
    names = sorted({name for own in known.values() for name in own})
    if len(names) <= _MOST_LINES:
        return [
            charts.line(name, known, (own.get(name) for own in known.values()), color=colour)
            | {"connectgaps": True}
            for name, colour in zip(names, charts.COLOURS)
        ]
    quantiles = [np.quantile(list(own.values()), [0, 0.1, 0.5, 0.9, 1]) for own in known.values()]
    least, low, median, high, most = zip(*quantiles)

    def band(name: str, outline: tuple[float, ...], opacity: float) -> charts.Trace:
        look = {"mode": "lines", "fill": "toself", "fillcolor": f"rgba(43,108,176,{opacity})"}
        edge = charts.line(name, [*known, *reversed(known)], outline, width=0)
        return edge | look | {"hoverinfo": "skip", "hovertemplate": None}

    return [
        band("all that were sampled", least + most[::-1], 0.1),
        band("middle 80%", low + high[::-1], 0.22),
        charts.line("median", known, median, color=charts.BLUE),
    ]
