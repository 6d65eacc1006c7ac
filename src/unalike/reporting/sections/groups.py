"""Scores and true-positive rates by group, as `data.report_by` and `report.groups` ask."""

from unalike.core.errors import quoted
from unalike.reporting import charts
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section


def build(run: FinishedRun) -> Section | None:
    if (table := run.tables.get("groups")) is None:
        return None
    text = [f"A group's {run.metric.title} is a mean of its clients' own, weighted by test rows."]
    for by in run.results.groups:
        if by.get("too_small"):
            text.append(
                f"Values of {quoted(by['column'])} that are left out, as too few people in the "
                f"test rows have them: {by['too_small']:,}."
            )
        if by["tpr_gap"] is not None:
            rates = {name: own["tpr"] for name, own in by["groups"].items()}
            low, *_, high = sorted(
                (n for n in rates if rates[n] is not None), key=rates.__getitem__
            )
            what = quoted(by["column"]) if by["column"] else "groups of clients"
            text.append(
                f"By {what}, the gap in true-positive rate is {by['tpr_gap']:.3f}: it is lowest "
                f"for {quoted(low)} and highest for {quoted(high)}."
            )
    rated, drawn = [own for own in table.records if own["tpr"] is not None], []
    if 0 < len(rated) <= charts.FEW:
        intervals = [own["tpr_interval"] for own in rated]
        data = [
            charts.whiskers(range(len(rated)), intervals, color=charts.BLUE),
            charts.dots("", charts.BLUE, 10, "%{x}", x=charts.short(own["tpr"] for own in rated)),
        ]
        x = charts.axis("share of the positive test rows that are found", tickformat=".0%")
        names = [f"{own['column']}: {own['group']}" for own in rated]
        drawn.append(charts.by_name("True-positive rate, with its 95% interval", data, x, names))
    return Section("Groups", text, drawn, {"By group": table})
