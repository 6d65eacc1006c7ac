"""The shared features in two dimensions, over the rounds."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from unalike.core.errors import quoted
from unalike.core.metrics import Array
from unalike.disclosure.minimums import MIN_PEOPLE
from unalike.reporting.chart import COLOURS, GREY, Chart, Trace, hover
from unalike.reporting.escapes import label
from unalike.reporting.run import FinishedRun
from unalike.reporting.section import TOO_EARLY, Section

Points = Mapping[str, Array]


def features(run: FinishedRun) -> Section:
    log = next((own for own in (run.leader, *run.logs) if own and own.features), None)
    if log is None:
        why = (
            "They are taken only in a simulation of a federated method, from models that have any, "
            "and drawn only as means of several people with like labels. This run logged none."
        )
        return Section("Shared features", left_out=TOO_EARLY if run.early else why)
    rounds = aligned(log.features)
    every = np.concatenate([own for points in rounds.values() for own in points.values()])
    names = sorted({name for points in rounds.values() for name in points})
    classes = [int(y) for y, _ in Counter(every[:, 2].tolist()).most_common(len(COLOURS))]
    side = {"showticklabels": False, "showgrid": False, "showline": True, "mirror": True}
    across, up = (side | {"range": [v.min() - 0.15, v.max() + 0.15]} for v in every[:, :2].T)
    layout = {
        "xaxis": across,
        "yaxis": up,
        "legend": {"orientation": "v", "x": 1.02, "y": 1, "yanchor": "top"},
    }
    views = {
        "By target" if run.numeric else "By class": [
            _by_target(own) if run.numeric else _by_class(run, own, sorted(classes))
            for own in rounds.values()
        ],
        "By client": [_by_client(own, names) for own in rounds.values()],
    }
    captions = [f"Round {round}" for round in rounds]
    charts = [
        Chart(title, [], layout, 360, half=True, frames=list(zip(captions, frames)))
        for title, frames in views.items()
    ]
    text = (
        f"What the last layer is given under {quoted(log.name)} at {len(names)} clients, on its "
        f"two principal axes. A dot is the mean of {MIN_PEOPLE} or more people with like labels, "
        "or one row of a named public set. Each round is scaled to one size and turned to match "
        "the one before. Where clients share a view of the task, dots gather by their label and "
        "not by their client."
    )
    return Section("Shared features", [text], charts)


def aligned(rounds: Mapping[int, Points]) -> dict[int, Points]:
    """Each round at unit size, turned or mirrored to lie nearest the one before (Procrustes)."""
    found: dict[int, Points] = {}
    before: Points = {}
    for round, points in rounds.items():
        plane = np.concatenate(list(points.values()))[:, :2]
        turn = np.eye(2)
        if same := [name for name in points if len(points[name]) == len(before.get(name, ()))]:
            u, _, vt = np.linalg.svd(sum(points[n][:, :2].T @ before[n][:, :2] for n in same))
            turn = u @ vt
        turn /= np.sqrt((plane**2).sum(1).mean()) or 1
        found[round] = before = {
            name: np.column_stack([own[:, :2] @ turn, own[:, 2]]) for name, own in points.items()
        }
    return found


def _dots(name: str, rows: Array, colour: str) -> Trace:
    x, y = rows[:, :2].round(2).T.tolist()
    look = {"marker": {"color": colour, "size": 7, "opacity": 0.8}, "hovertemplate": hover(name)}
    return {"mode": "markers", "name": label(name, 16), "x": x, "y": y} | look


def _by_client(points: Points, names: list[str]) -> list[Trace]:
    return [
        _dots(n, points[n], COLOURS[i % len(COLOURS)]) for i, n in enumerate(names) if n in points
    ]


def _by_class(run: FinishedRun, points: Points, classes: list[int]) -> list[Trace]:
    rows = np.concatenate(list(points.values()))
    names = dict(enumerate(run.labels.classes if run.labels else []))
    data = [
        _dots(names.get(y, f"class {y}"), rows[rows[:, 2] == y], colour)
        for y, colour in zip(classes, COLOURS)
    ]
    others = rows[~np.isin(rows[:, 2], classes)]
    return [*data, _dots("other classes", others, GREY)] if len(others) else data


def _by_target(points: Points) -> list[Trace]:
    rows = np.concatenate(list(points.values()))
    ends = [float(rows[:, 2].min()), float(rows[:, 2].max())]
    bar = {"tickvals": ends, "ticktext": ["low", "high"], "thickness": 10, "outlinewidth": 0}
    dots = _dots("a mean", rows, GREY)
    dots["marker"] |= {"color": rows[:, 2].tolist(), "colorscale": "Viridis", "colorbar": bar}
    return [dots]
