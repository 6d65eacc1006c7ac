"""Scores and losses over the rounds, and against what they cost."""

from collections.abc import Iterator

from unalike.core.baselines import baseline_of
from unalike.reporting.chart import Chart, Trace, axis, hover, method_line, short, thinned
from unalike.reporting.escapes import label
from unalike.reporting.run import FinishedRun
from unalike.reporting.section import Section

# For all methods of a chart together.
_MOST_POINTS = 2000


def curves(run: FinishedRun) -> Section:
    drawn = [
        ("score", f"Validation {run.score}", run.score),
        ("validation_loss", "Validation loss", "loss"),
        ("loss", "Training loss, on a sample of clients and rows", "loss"),
        ("test", f"Test {run.score}, which chose nothing", run.score),
    ]
    charts = [
        Chart(
            title,
            data,
            {"xaxis": round_axis(run), "yaxis": _upward(of, data), "showlegend": True},
            half=True,
        )
        for key, title, of in drawn
        if (data := list(_lines(run, "number", key)))
    ]
    if not charts:
        return Section("Curves", left_out="No round was scored.")
    return Section(
        "Curves", ["Scores are over all clients. A ring marks the round that was kept."], charts
    )


def costs(run: FinishedRun) -> Section:
    if not (timed := list(_lines(run, "seconds", "score"))):
        return Section("Bytes and time", left_out=f"No round has a validation {run.score}.")
    up, charts = _upward(f"validation {run.score}", timed), []
    if sent := list(_lines(run, "bytes", "score")):
        across = _cost("bytes, up and down", sent) | {"tickformat": "~s", "ticksuffix": "B"}
        layout = {"xaxis": across, "yaxis": up, "showlegend": True}
        charts.append(Chart("Score against bytes", sent, layout, half=True))
    layout = {
        "xaxis": _cost("seconds", timed) | {"tickformat": ",~g"},
        "yaxis": up,
        "showlegend": True,
    }
    charts.append(Chart("Score against time", timed, layout, half=True))
    text = (
        "Bytes are all clients' training messages, as encoded. Seconds are wall time where the run "
        "was made, scoring included. Neither counts the search for settings."
    )
    return Section("Bytes and time", [text], charts)


def round_axis(run: FinishedRun) -> dict[str, object]:
    last = max(len(log.rounds) for log in run.logs)
    return axis("round", **({"dtick": 1} if last < 8 else {}))


def _cost(title: str, data: list[Trace]) -> dict[str, object]:
    """One costly method would squeeze all the others against the edge."""
    totals = [trace["x"][-1] for trace in data if trace["mode"] != "markers"]
    if 0 < 20 * min(totals) < max(totals):
        return axis(f"{title} (log scale)", type="log", dtick=1)
    return axis(title, rangemode="tozero")


def _upward(title: str, data: list[Trace]) -> dict[str, object]:
    """One method that blows up would flatten all the others."""
    values = [y for trace in data for y in trace["y"]]
    wide = title.endswith(("loss", "RMSE", "MAE")) and 0 < 100 * min(values) < max(values)
    return axis(title, type="log" if wide else "linear")


def _lines(run: FinishedRun, across: str, up: str) -> Iterator[Trace]:
    names = [log.name for log in run.logs]
    for log in run.logs:
        every = log.having(up)
        # Training alone sends nothing, and pooling sends rows, which are not counted.
        if not every or (across == "bytes" and baseline_of(log.name)):
            continue
        kept = [own for own in every if own.number == log.course["kept_round"] and up != "loss"]
        rounds = sorted({*thinned(every, min(_MOST_POINTS // len(names), 400)), *kept})
        line = method_line(log.name, names) | {"width": 1.8}
        ring = {"symbol": "circle-open", "size": 10, "color": line["color"], "line": {"width": 2}}
        looks: list[Trace] = [
            {"mode": "lines+markers" if len(rounds) < 16 else "lines", "marker": {"size": 4}},
            {"mode": "markers", "marker": ring, "showlegend": False},
        ]
        for points, look in zip((rounds, kept), looks):
            if points:
                yield look | {
                    "name": label(log.name),
                    "legendgroup": str(names.index(log.name)),
                    "x": short(getattr(own, across) for own in points),
                    "y": short(getattr(own, up) for own in points),
                    "line": line,
                    "hovertemplate": hover(log.name, "%{y:.4g} at %{x}"),
                }
