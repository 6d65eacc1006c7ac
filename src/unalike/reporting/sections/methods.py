"""A comparison's methods, side by side."""

from unalike.core.errors import quoted
from unalike.reporting.charts import FEW
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section


def build(run: FinishedRun) -> Section | None:
    if not run.results.methods:
        return None
    score = run.metric.title
    text = [
        f"The best single method by validation {'loss' if run.metric.rank_based else score} is "
        f"{quoted(run.results.winner)}. Trials of each one's settings: up to "
        f"{run.results.trials}. Pooling puts all rows in one place: it is a yardstick, and no "
        "client can choose it."
    ]
    tables = {f"Each method by itself, in {score}": run.tables["methods"]}
    if len(run.results.clients) <= FEW:
        headings = {"client": "Client"} | {f"methods.{name}": name for name in run.results.methods}
        tables[f"Each client's test {score}, by method"] = run.tables["clients"].select(headings)
    return Section("Methods", text, tables=tables)
