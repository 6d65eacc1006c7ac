"""Which columns matter, under a method that can say."""

from unalike.core.errors import quoted
from unalike.reporting import charts
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section

_MOST = 20


def build(run: FinishedRun) -> Section | None:
    summaries = [run.results.training, *(own.training for own in run.results.methods.values())]
    training = next((plain for own in summaries if (plain := own.plain()).get("importance")), None)
    if training is None:
        return None
    names, shares = zip(*sorted(training["importance"].items(), key=lambda own: -own[1])[:_MOST])
    bars = charts.bars("", charts.BLUE, "%{x:.1%}", x=charts.short(shares))
    x = charts.axis("share of the gain", tickformat=".0%")
    text = (
        f"Each column's share of the fall in training loss, over all splits of the shared model "
        f"under {quoted(training['method']['name'])}. Columns that say the same share their "
        "credit, and one with many values gets some by chance. It is not a measure of cause."
    )
    chart = charts.by_name("Columns by importance", [bars], x, names)
    return Section("Which columns matter", [text], [chart])
