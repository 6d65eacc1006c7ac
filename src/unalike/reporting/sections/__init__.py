"""The sections of the page, by subject. `SECTIONS`, in `page.py`, lists them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from unalike.reporting.charts import Chart
from unalike.reporting.tables import ReportTable

TOO_EARLY = "The release that stored this run did not record it. Run again to have it."


@dataclass(frozen=True)
class Section:
    """Paragraphs, charts, and tables by caption. One that is `left_out` only gives that reason."""

    title: str
    text: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    tables: Mapping[str, ReportTable] = field(default_factory=dict)
    left_out: str | None = None
