"""Outside validation: each client's score under a model that it had no say in."""

from unalike.reporting import charts
from unalike.reporting.charts import BLUE, COLOURS, FEW, GREY, axis
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section
from unalike.reporting.sections.calibration import draw_calibration
from unalike.reporting.tables import explain_external


def show_external(run: FinishedRun) -> Section | None:
    if (table := run.tables.get("external")) is None:
        return None
    scored, title = [own for own in table.records if own["score"] is not None], run.metric.title
    heading, drawn = f"The {title} of each client that was left out", []
    if len(scored) > FEW:
        parts = {"clients": (BLUE, [own["score"] for own in scored])}
        drawn.append(charts.histogram(heading, title, parts))
    elif scored:
        places = list(range(len(scored)))
        data = [
            charts.whiskers(places, [own.get("interval") for own in scored], color=BLUE, width=3)
        ]
        for key, name, colour in (("internal", "taking part", GREY), ("score", "left out", BLUE)):
            values = charts.short(own[key] for own in scored)
            data.append(charts.dots(name, colour, 10, "%{x}", x=values, y=places))
        drawn.append(charts.by_name(heading, data, axis(title), [own["client"] for own in scored]))
    curves = {
        name: own.calibration
        for name, own in run.results.external.items()
        if own.calibration and "curve" in own.calibration
    }
    if 0 < len(curves) <= len(COLOURS):
        drawn.append(draw_calibration(curves, "Calibration at each client that was left out"))
    return Section(
        "Outside validation", [*explain_external(run.results)], drawn, {"Left out": table}
    )
