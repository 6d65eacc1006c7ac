"""A comparison's sweep and seeds."""

from collections.abc import Mapping, Sequence
from typing import Any

from unalike.reporting import charts
from unalike.reporting.escapes import label
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section
from unalike.reporting.tables import CHOICE, as_toml

_MOST_POINTS = 60


def build(run: FinishedRun) -> Section | None:
    if not (points := run.results.series):
        return None
    first = as_toml(points[0]["settings"] | {"seed": run.seed})
    text = [
        "Each setting and seed is a whole comparison, tuning included. The rest of this page is "
        f"about the first: {first}."
    ]
    chart = _sweep(run, points) if len(points) > 1 else _seeds(run, points[0])
    caption = (
        f"Test {run.metric.title}: means over the seeds, and standard deviations (SD) between them"
    )
    return Section("Sweep and seeds", text, [chart], {caption: run.tables["series"]})


def _entries(point: Mapping[str, Any]) -> dict[str, Any]:
    return {**point["methods"], CHOICE: point["choice"]}


def _line(run: FinishedRun, name: str, x: Sequence[float], y: Sequence[Any]) -> charts.Trace:
    style = charts.method_style(name, list(run.results.methods)) | {
        "width": 3 if name == CHOICE else 1.5
    }
    return charts.line(name, x, y, **style) | {"mode": "lines+markers", "x": x}


def _seeds(run: FinishedRun, point: Mapping[str, Any]) -> charts.Chart:
    places = charts.thinned(range(len(point["choice"]["by_seed"])), _MOST_POINTS)
    seeds = [run.seed + place for place in places]
    data = [
        _line(run, name, seeds, [own["by_seed"][place] for place in places])
        for name, own in _entries(point).items()
    ]
    across = charts.axis("seed", tickvals=charts.thinned(seeds, 20), tickformat="d")
    y = charts.axis(f"test {run.metric.title}")
    return charts.Chart("Score by seed", data, across, y, 360, wide=True)


def _sweep(run: FinishedRun, points: Sequence[Mapping[str, Any]]) -> charts.Chart:
    points = charts.thinned(points, _MOST_POINTS)
    keys = list(points[0]["settings"])
    title = {"title": {"text": label(", ".join(keys), 100)}}
    x: list[float]
    if len(keys) == 1 and all(type(p["settings"][keys[0]]) in (int, float) for p in points):
        points = sorted(points, key=lambda point: point["settings"][keys[0]])
        x = [point["settings"][keys[0]] for point in points]
        across = {"tickvals": x, "type": "log" if 0 < 20 * x[0] <= x[-1] else "linear"}
    else:
        x = list(range(len(points)))
        names = [", ".join(map(str, point["settings"].values())) for point in points]
        across = charts.named_axis(names, downward=False)
    data = []
    for name in _entries(points[0]):
        entries = [_entries(point).get(name, {}) for point in points]
        spreads = charts.short(own.get("weighted_sd") for own in entries)
        line = _line(run, name, x, [own.get("weighted") for own in entries])
        data.append(line | {"error_y": {"array": spreads, "thickness": 1, "width": 3}})
    seeded = ", with one SD between seeds" * (len(points[0]["choice"]["by_seed"]) > 1)
    y = charts.axis(f"test {run.metric.title}")
    return charts.Chart(f"Score by setting{seeded}", data, across | title, y, 360, wide=True)
