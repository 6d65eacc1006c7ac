"""The shared features in two dimensions, over the rounds."""

from collections import Counter
from collections.abc import Mapping
from itertools import cycle

import numpy as np
from scipy.linalg import orthogonal_procrustes

from unalike.core.errors import quoted
from unalike.core.metrics import Array
from unalike.disclosure.minimums import MIN_PEOPLE
from unalike.reporting import charts
from unalike.reporting.escapes import label
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import TOO_EARLY, Section

Points = Mapping[str, Array]


def build(run: FinishedRun) -> Section:
    log = next((own for own in (run.leader, *run.logs) if own and own.features), None)
    if log is None:
        why = (
            "They are taken only in a simulation of a federated method, from models that have any, "
            "and drawn only as means of several people with like labels. This run logged none."
        )
        return Section("Shared features", left_out=TOO_EARLY if run.early else why)
    rounds = align(log.features)
    every = np.concatenate([own for points in rounds.values() for own in points.values()])
    names = sorted({name for points in rounds.values() for name in points})
    classes = [
        int(own) for own, _ in Counter(every[:, 2].tolist()).most_common(len(charts.COLOURS))
    ]
    side = {"showticklabels": False, "showgrid": False, "showline": True, "mirror": True}
    x, y = (side | {"range": [v.min() - 0.15, v.max() + 0.15]} for v in every[:, :2].T)
    layout = {"legend": {"orientation": "v", "x": 1.02, "y": 1, "yanchor": "top"}}
    by_label = [_by_label(run, own, sorted(classes)) for own in rounds.values()]
    by_client = [_by_client(own, names) for own in rounds.values()]
    views = {"By target" if run.numeric else "By class": by_label, "By client": by_client}
    captions = [f"Round {round}" for round in rounds]
    drawn = [
        charts.Chart(title, own[-1], x, y, 360, layout=layout, frames=dict(zip(captions, own)))
        for title, own in views.items()
    ]
    text = (
        f"What the last layer is given under {quoted(log.name)} at {len(names)} clients, on its "
        f"two principal axes. A dot is the mean of {MIN_PEOPLE} or more people with like labels, "
        "or one row of a named public set. Each round is scaled to one size and turned to match "
        "the one before. Where clients share a view of the task, dots gather by their label and "
        "not by their client."
    )
    return Section("Shared features", [text], drawn)


def align(rounds: Mapping[int, Points]) -> dict[int, Points]:
    """Each round at unit size, turned or mirrored to lie nearest the one before (Procrustes)."""
    found: dict[int, Points] = {}
    before: Points = {}
    for round, points in rounds.items():
        plane = np.concatenate(list(points.values()))[:, :2]
        turn = np.eye(2)
        if same := [name for name in points if len(points[name]) == len(before.get(name, ()))]:
            now, then = (np.concatenate([own[n][:, :2] for n in same]) for own in (points, before))
            turn = orthogonal_procrustes(now, then)[0]
        turn /= np.sqrt((plane**2).sum(1).mean()) or 1
        found[round] = before = {
            name: np.column_stack([own[:, :2] @ turn, own[:, 2]]) for name, own in points.items()
        }
    return found


def _dots(name: str, rows: Array, colour: str) -> charts.Trace:
    x, y = rows[:, :2].round(2).T.tolist()
    trace = charts.dots(name, colour, 7, "" if name else "a mean", x=x, y=y, opacity=0.8)
    return trace | {"name": label(name, 16)} if name else trace


def _by_client(points: Points, names: list[str]) -> list[charts.Trace]:
    colours = zip(names, cycle(charts.COLOURS))
    return [_dots(name, points[name], colour) for name, colour in colours if name in points]


def _by_label(run: FinishedRun, points: Points, classes: list[int]) -> list[charts.Trace]:
    rows = np.concatenate(list(points.values()))
    if run.numeric:
        ends = [float(rows[:, 2].min()), float(rows[:, 2].max())]
        bar = {"tickvals": ends, "ticktext": ["low", "high"], "thickness": 10, "outlinewidth": 0}
        dots = _dots("", rows, charts.GREY)
        dots["marker"] |= {"color": rows[:, 2].tolist(), "colorscale": "Viridis", "colorbar": bar}
        return [dots]
    names = dict(enumerate(run.labels.classes if run.labels else []))
    data = [
        _dots(names.get(y, f"class {y}"), rows[rows[:, 2] == y], colour)
        for y, colour in zip(classes, charts.COLOURS)
    ]
    others = rows[~np.isin(rows[:, 2], classes)]
    return [*data, _dots("other classes", others, charts.GREY)] if len(others) else data
