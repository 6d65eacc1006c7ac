"""Scores and losses over the rounds."""

from collections.abc import Iterator

from unalike.core.baselines import baseline_of
from unalike.reporting import charts
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section

# For all methods of a chart together.
_MOST_POINTS = 2000


def build(run: FinishedRun) -> Section:
    score = run.metric.title
    curves = [
        ("score", f"Validation {score}", score),
        ("validation_loss", "Validation loss", "loss"),
        ("loss", "Training loss, on a sample of clients and rows", "loss"),
        ("test", f"Test {score}, which chose nothing", score),
    ]
    drawn = [
        charts.Chart(title, data, charts.round_axis(run.rounds), score_axis(of, data))
        for key, title, of in curves
        if (data := list(method_lines(run, "number", key)))
    ]
    text = "Scores are over all clients. A ring marks the round that was kept."
    return Section("Curves", [text], drawn, left_out=None if drawn else "No round was scored.")


def score_axis(title: str, data: list[charts.Trace]) -> charts.Axis:
    """Logarithmic where one method that blows up would flatten all the others."""
    values = [y for trace in data for y in trace["y"]]
    wide = title.endswith(("loss", "RMSE", "MAE")) and 0 < 100 * min(values) < max(values)
    return charts.axis(title, type="log" if wide else "linear")


def method_lines(run: FinishedRun, x: str, y: str) -> Iterator[charts.Trace]:
    """For each method, two fields of its `LoggedRound`s, and a ring at the round that was kept."""
    names = [log.name for log in run.logs]
    for number, log in enumerate(run.logs):
        every = log.having(y)
        # Training alone sends nothing, and pooling sends rows, which are not counted.
        if not every or (x == "bytes" and baseline_of(log.name)):
            continue
        kept = [own for own in every if own.number == log.training.kept_round and y != "loss"]
        rounds = sorted({*charts.thinned(every, min(_MOST_POINTS // len(names), 400)), *kept})
        style = charts.method_style(log.name, names)
        ring = {"symbol": "circle-open", "size": 10, "color": style["color"], "line": {"width": 2}}
        looks: list[charts.Trace] = [{}, {"mode": "markers", "marker": ring, "showlegend": False}]
        for points, look in zip(filter(None, (rounds, kept)), looks):
            xs, ys = ([getattr(own, key) for own in points] for key in (x, y))
            yield charts.line(log.name, xs, ys, **style) | look | {"legendgroup": str(number)}
