"""Every metric, over the clients and for each."""

from dataclasses import replace

from unalike.core.metrics import METRICS
from unalike.reporting.charts import FEW
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section


def build(run: FinishedRun) -> Section:
    text = (
        "Weighted is by test rows, and the mean counts every client the same. The worst tenth is "
        "the mean of the tenth of clients that score worst, and the spread is a standard "
        "deviation. Clients at which a metric is undefined are skipped."
    )
    overall = run.tables["metrics"]
    titles = {name: METRICS[name].title for name in overall.values("metric")}
    records = [{**own, "metric": titles[own["metric"]]} for own in overall.records]
    tables = {"Over the clients": replace(overall, records=records)}
    if len(run.results.clients) <= FEW and run.results.summary.metrics:
        headings = {f"metrics.{name}": title for name, title in titles.items()}
        tables["By client"] = run.tables["clients"].select({"client": "Client"} | headings)
    return Section("All metrics", [text], tables=tables)
