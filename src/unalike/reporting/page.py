"""`report.html`: one file that needs no network, and whose size is bounded."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any

from unalike.reporting.chart import Chart
from unalike.reporting.escapes import clipped, scripted
from unalike.reporting.ledger import Ledger
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import (
    columns,
    curves,
    drift,
    features,
    gains,
    labels,
    methods,
    participation,
    periods,
    scores,
    series,
)
from unalike.reporting.summary import opening
from unalike.reporting.table import ReportTable

if TYPE_CHECKING:
    from jinja2 import Template

_PAGE_ROWS = 25
# Bytes for a table's rows. plotly takes nearly 5 MB, and the whole must stay under 10.
_ROOM, _OTHERS_ROOM = {"clients": 2_500_000, "ledger": 1_000_000}, 400_000


def rendered(run: FinishedRun, tables: Mapping[str, ReportTable], ledger: Ledger | None) -> str:
    every = [
        gains.gains(run),
        methods.methods(run, tables),
        methods.choices(run),
        columns.columns(run),
        series.series(run, tables),
        periods.periods(run, tables),
        curves.curves(run),
        curves.costs(run),
        participation.participation(run, ledger),
        scores.metrics(run, tables),
        scores.groups(run, tables),
        scores.contributions(run, tables),
        labels.differences(run),
        drift.drift(run),
        features.features(run),
        scores.records(run, tables),
    ]
    own = files(__package__)
    return _template().render(
        run=run,
        **opening(run),
        sections=[section for section in every if section and not section.left_out],
        left_out=[section for section in every if section and section.left_out],
        style=(own / "page.css").read_text("utf-8"),
        script=(own / "page.js").read_text("utf-8"),
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
    )


@cache
def _template() -> "Template":
    # Here, so that commands which write no page do not wait for it.
    from jinja2 import Environment

    environment = Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"clipped": clipped, "figure": _figure, "paged": _paged}
    return environment.from_string((files(__package__) / "page.html").read_text("utf-8"))


def _figure(chart: Chart) -> str:
    layout = chart.layout | {"height": chart.height}
    return scripted({"layout": layout, "frames": chart.frames or [("", chart.data)]})


def _paged(table: ReportTable) -> dict[str, Any]:
    """The `first` rows, and where there are more, as many as there is room for in `json`."""
    rows, kept, room = table.rows(), [], _ROOM.get(table.name, _OTHERS_ROOM)
    texts = [column.kind == "text" for column in table.shown]
    first: list[list[str]] = []
    for row in rows:
        cells = [clipped(cell, 80) if text else cell for cell, text in zip(row, texts)]
        kept.append(scripted(cells))
        if (room := room - len(kept[-1].encode(errors="backslashreplace"))) < 0:
            break
        if len(first) < _PAGE_ROWS:
            first.append(cells)
    more = f"[{','.join(kept)}]" if len(rows) > _PAGE_ROWS else None
    return {"first": first, "json": more, "kept": len(kept), "count": len(rows)}
