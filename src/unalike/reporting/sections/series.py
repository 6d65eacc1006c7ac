"""A comparison's sweep and seeds."""

from collections.abc import Mapping, Sequence
from typing import Any

from unalike.reporting.chart import (
    Chart,
    Trace,
    axis,
    hover,
    method_line,
    named_axis,
    short,
    thinned,
)
from unalike.reporting.escapes import label
from unalike.reporting.run import FinishedRun
from unalike.reporting.section import Section
from unalike.reporting.table import ReportTable
from unalike.reporting.tables import CHOICE, described

_MOST_POINTS = 60


def series(run: FinishedRun, tables: Mapping[str, ReportTable]) -> Section | None:
    if not (points := run.results.get("series")):
        return None
    first = described(points[0]["settings"] | {"seed": run.seed})
    text = [
        "Each setting and seed is a whole comparison, tuning included. The rest of this page is "
        f"about the first: {first}."
    ]
    chart = (
        _sweep(run, thinned(points, _MOST_POINTS)) if len(points) > 1 else _seeds(run, points[0])
    )
    caption = f"Test {run.score}: means over the seeds, and standard deviations (SD) between them"
    return Section("Sweep and seeds", text, [chart], [(caption, tables["series"])])


def _entries(point: Mapping[str, Any]) -> dict[str, Any]:
    return {**point["methods"], CHOICE: point["choice"]}


def _line(run: FinishedRun, name: str, x: Sequence[float], y: Sequence[float | None]) -> Trace:
    return {
        "mode": "lines+markers",
        "name": label(name),
        "x": x,
        "y": short(y),
        "line": method_line(name, list(run.methods)) | {"width": 3 if name == CHOICE else 1.5},
        "hovertemplate": hover(name, "%{y:.4g}"),
    }


def _seeds(run: FinishedRun, point: Mapping[str, Any]) -> Chart:
    places = thinned(range(len(point["choice"]["by_seed"])), _MOST_POINTS)
    seeds = [run.seed + place for place in places]
    data = [
        _line(run, name, seeds, [own["by_seed"][place] for place in places])
        for name, own in _entries(point).items()
    ]
    across = axis("seed", tickvals=thinned(seeds, 20), tickformat="d")
    return Chart("Score by seed", data, {"xaxis": across, "yaxis": axis(f"test {run.score}")}, 360)


def _sweep(run: FinishedRun, points: Sequence[Mapping[str, Any]]) -> Chart:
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
        across = named_axis(names, downward=False)
    data = []
    for name in _entries(points[0]):
        owns = [_entries(point).get(name, {}) for point in points]
        bars = {"array": short(own.get("weighted_sd") for own in owns), "thickness": 1, "width": 3}
        data.append(_line(run, name, x, [own.get("weighted") for own in owns]) | {"error_y": bars})
    seeded = len(points[0]["choice"]["by_seed"]) > 1
    layout = {"xaxis": across | title, "yaxis": axis(f"test {run.score}")}
    return Chart("Score by setting" + ", with one SD between seeds" * seeded, data, layout, 360)
