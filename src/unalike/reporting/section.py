"""A part of the page."""

from collections.abc import Sequence
from dataclasses import dataclass

from unalike.reporting.chart import Chart
from unalike.reporting.table import ReportTable

TOO_EARLY = "The release that stored this run did not record it. Run again to have it."


@dataclass(frozen=True)
class Section:
    """Its parts come in this order. One that is `left_out` is only listed, with that reason."""

    title: str
    text: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    tables: Sequence[tuple[str, ReportTable]] = ()
    left_out: str | None = None
