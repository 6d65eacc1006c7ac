"""The label map, and what inspection found."""

from dataclasses import replace

import numpy as np

from unalike.reporting import charts
from unalike.reporting.escapes import label
from unalike.reporting.run import FinishedRun, LabelCounts
from unalike.reporting.sections import TOO_EARLY, Section

_MOST_CLIENTS, _MOST_CLASSES, _MOST_WRITTEN = 150, 40, 12
_SHADES = [[0, "#f4f7fa"], [0.5, "#7fb0d8"], [1, "#17415f"]]


def build(run: FinishedRun) -> Section:
    title = "How the clients differ"
    if run.labels is None or not (run.labels.counts > 0).any():
        why = "Every count of labels rests on too few people."
        if run.labels is None:
            why = TOO_EARLY if run.early else "Labels are counted only where report.html is true."
        return Section(title, run.findings, left_out=None if run.findings else why)
    text = run.findings or ["To tell label, feature and concept shift apart, run unalike inspect."]
    if np.isnan(run.labels.counts).any():
        text = [*text, "A blank cell is withheld: it has too few people, or would give one away."]
    return Section(title, text, [_label_map(run, run.labels)])


def _label_map(run: FinishedRun, labels: LabelCounts) -> charts.Chart:
    counts, sizes = np.nan_to_num(labels.counts), labels.totals
    shares, rows = counts / np.maximum(sizes, 1)[:, None], np.flatnonzero(sizes).tolist()
    columns = np.sort(np.argsort(-counts.sum(0), kind="stable")[:_MOST_CLASSES])
    title, few = "Label map: shares of each client's training rows", len(rows) <= charts.FEW
    if not few:
        # Like clients side by side, or the map would be noise.
        likeness = shares.argmax(1) - shares.max(1) / 2
        if run.numeric or len(labels.classes) == 2:
            likeness = shares @ np.arange(len(labels.classes))
        every = len(rows)
        rows = charts.thinned(sorted(rows, key=likeness.__getitem__), _MOST_CLIENTS)
    if len(columns) < len(labels.classes):
        title += f", in the {len(columns)} commonest of {len(labels.classes):,} classes"
    classes = [labels.classes[column] for column in columns]
    shown = shares[rows][:, columns].round(3).astype(object)
    shown[np.isnan(labels.counts[rows][:, columns])] = None
    cells = {
        "type": "heatmap",
        "z": shown.tolist(),
        "hoverongaps": False,
        "hovertemplate": "%{y}<br>%{x}: %{z:.0%}<extra></extra>",
        "colorscale": _SHADES,
        "zmin": 0,
        "zauto": False,
        "zmax": float(shares[rows][:, columns].max()),
        "colorbar": {"tickformat": ".0%", "thickness": 10, "outlinewidth": 0},
        "xgap": 2,
        "ygap": 2 * few,
    }
    if few and len(columns) <= _MOST_WRITTEN:
        cells |= {"texttemplate": "%{z:.0%}", "textfont": {"size": 12}, "showscale": False}
    x = charts.named_axis(classes, downward=False)
    x["title"] = {"text": label(run.target or "Label", 60)}
    chart = charts.by_name(title, [cells], x, [labels.clients[row] for row in rows])
    if few:
        return chart
    which = f"{len(rows)} of {every:,}" if len(rows) < every else every
    y = chart.y | charts.axis(f"{which} clients, like beside like", showticklabels=False)
    return replace(chart, y=y, height=420)
