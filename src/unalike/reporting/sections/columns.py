"""Which columns matter, under a method that can say."""

from unalike.core.errors import quoted
from unalike.reporting.chart import COLOURS, Chart, axis, height_for, named_axis
from unalike.reporting.run import FinishedRun
from unalike.reporting.section import Section

_MOST = 20


def columns(run: FinishedRun) -> Section | None:
    courses = [run.results["training"], *(own["training"] for own in run.methods.values())]
    course = next((own for own in courses if own.get("importance")), None)
    if course is None:
        return None
    ranked = sorted(course["importance"].items(), key=lambda own: -own[1])[:_MOST]
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": [float(share) for _, share in ranked],
        "marker": {"color": COLOURS[0]},
        "hovertemplate": "%{x:.1%}<extra></extra>",
    }
    layout = {
        "xaxis": axis("share of the gain", tickformat=".0%"),
        "yaxis": named_axis([name for name, _ in ranked]),
        "bargap": 0.35,
    }
    text = (
        f"Each column's share of the fall in training loss, over all splits of the shared model "
        f"under {quoted(course['method']['name'])}. Columns that say the same share their credit, "
        "and one with many values gets some by chance. It is not a measure of cause."
    )
    chart = Chart("Columns by importance", [bars], layout, height_for(len(ranked)))
    return Section("Which columns matter", [text], [chart])
