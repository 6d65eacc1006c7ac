"""What each client added to the others."""

from unalike.core.errors import quoted
from unalike.reporting import charts
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section


def build(run: FinishedRun) -> Section | None:
    found, table, drawn = run.results.contributions, run.tables.get("contributions"), []
    if not (found and table):
        return None
    text = (
        f"What a client added is how much the others' validation {found['loss']} rises when "
        f"{quoted(found['method'])} is trained without it. "
    )
    if any(own["share"] is not None for own in found["clients"].values()):
        text += "Shares divide what was added. A client that added nothing, or did harm, has none."
    else:
        text += "The intervals are too wide to divide what was added into shares."
    added = {own["client"]: own["added"] for own in table.records if own["added"] is not None}
    title, of = "What each client added to the others", "rise in their loss without it"
    if len(added) > charts.FEW:
        drawn.append(charts.histogram(title, of, {"clients": (charts.BLUE, [*added.values()])}))
    elif added:
        bars = charts.bars("", charts.BLUE, "%{x}", x=charts.short(added.values()))
        drawn.append(charts.by_name(title, [bars], charts.axis(of, zeroline=True), list(added)))
    return Section("Contributions", [text], drawn, {"Shares": table})
