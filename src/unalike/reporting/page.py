"""`report.html`: one file that needs no network, and whose size is bounded."""

from functools import cache
from importlib import import_module
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, Template
from jinja2.utils import htmlsafe_json_dumps

from unalike.core.errors import listed
from unalike.reporting.escapes import clipped
from unalike.reporting.header import build_header
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import SECTIONS
from unalike.reporting.table import ReportTable

_PAGE_ROWS = 25
# Bytes for a table's rows. plotly takes nearly 5 MB, and the whole must stay under 10.
_ROOM, _OTHERS_ROOM = {"clients": 2_500_000, "ledger": 1_000_000}, 400_000
_JSON: dict[str, Any] = {"ensure_ascii": False, "allow_nan": False, "separators": (",", ":")}


def render_page(run: FinishedRun) -> str:
    modules = (import_module(f"unalike.reporting.sections.{name}") for name in SECTIONS)
    sections = [section for module in modules if (section := module.build(run))]
    return _template().render(
        run=run,
        **build_header(run),
        sections=[section for section in sections if not section.left_out],
        left_out=[section for section in sections if section.left_out],
        page_rows=_PAGE_ROWS,
        plotly=(files("plotly") / "package_data" / "plotly.min.js").read_text("utf-8"),
    )


@cache
def _template() -> Template:
    loader = PackageLoader("unalike", "reporting")
    environment = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"clipped": clipped, "listed": listed, "fitting_rows": _fitting_rows}
    environment.policies["json.dumps_kwargs"] = _JSON
    return environment.get_template("page.html")


def _fitting_rows(table: ReportTable) -> list[list[str]]:
    """As many of the first rows as the page has room for."""
    rows, room = [], _ROOM.get(table.name, _OTHERS_ROOM)
    for row in zip(*map(table.cells, table.shown)):
        cells = [clipped(cell, 80) for cell in row]
        room -= len(htmlsafe_json_dumps(cells, **_JSON).encode(errors="backslashreplace"))
        if room < 0:
            break
        rows.append(cells)
    return rows
