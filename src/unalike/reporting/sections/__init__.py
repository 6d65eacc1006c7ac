"""The sections of the page, below its verdict.

To add one, write a module in this folder with `def build(run: FinishedRun) -> Section | None`, and
put its name in `SECTIONS`. It returns None where it does not apply. `columns.py` is a short model.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from unalike.reporting.charts import Chart
from unalike.reporting.table import ReportTable

# In the order of the page.
SECTIONS = (
    "gains",
    "methods",
    "choices",
    "columns",
    "series",
    "periods",
    "curves",
    "costs",
    "participation",
    "metrics",
    "groups",
    "contributions",
    "labels",
    "drift",
    "features",
    "records",
)
TOO_EARLY = "The release that stored this run did not record it. Run again to have it."


@dataclass(frozen=True)
class Section:
    """Paragraphs, charts, and tables by caption. One that is `left_out` only gives that reason."""

    title: str
    text: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    tables: Mapping[str, ReportTable] = field(default_factory=dict)
    left_out: str | None = None
