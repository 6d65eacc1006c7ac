"""The score against the bytes and the time that it cost."""

from unalike.reporting import charts
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section
from unalike.reporting.sections.curves import method_lines, score_axis


def build(run: FinishedRun) -> Section:
    if not (timed := list(method_lines(run, "seconds", "score"))):
        return Section("Bytes and time", left_out=f"No round has a validation {run.metric.title}.")
    y, drawn = score_axis(f"validation {run.metric.title}", timed), []
    if sent := list(method_lines(run, "bytes", "score")):
        x = _cost_axis("bytes, up and down", sent) | {"tickformat": "~s", "ticksuffix": "B"}
        drawn.append(charts.Chart("Score against bytes", sent, x, y))
    x = _cost_axis("seconds", timed) | {"tickformat": ",~g"}
    drawn.append(charts.Chart("Score against time", timed, x, y))
    text = (
        "Bytes are all clients' training messages, as encoded. Seconds are wall time where the run "
        "was made, scoring included. Neither counts the search for settings."
    )
    return Section("Bytes and time", [text], drawn)


def _cost_axis(title: str, data: list[charts.Trace]) -> charts.Axis:
    """One costly method would squeeze all the others against the edge."""
    totals = [trace["x"][-1] for trace in data if trace["mode"] != "markers"]
    if 0 < 20 * min(totals) < max(totals):
        return charts.axis(f"{title} (log scale)", type="log", dtick=1)
    return charts.axis(title, rangemode="tozero")
