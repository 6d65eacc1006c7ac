"""The coordinator's status as a page for people, and as metrics for Prometheus."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jinja2
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.responses import HTMLResponse, Response

_POLICY = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta http-equiv="refresh" content="5">
<meta name="viewport" content="width=device-width"><title>unalike coordinator</title>
<style>
:root { color-scheme: light dark; font: 15px/1.5 system-ui }
body { margin: 2rem } table { border-collapse: collapse; margin-bottom: 2rem }
th, td { padding: .2rem 1.5rem .2rem 0; text-align: left; border-bottom: 1px solid #8884 }
</style>
<h1>unalike coordinator</h1>
<table>{% for key, value in status.items() if key != "sites" %}
<tr><th>{{ key | replace("_", " ") | capitalize }}</th><td>{{ value }}</td></tr>{% endfor %}
</table>
<table><tr><th>Site</th><th>State</th><th>Present</th><th>Open tasks</th><th>Silent for (s)</th>
<th>Bytes up</th><th>Bytes down</th><th>Check</th></tr>{% for site in status.sites %}
<tr>{% for value in site.values() %}<td>{{ value }}</td>{% endfor %}</tr>{% endfor %}
</table>
</html>
"""


def render_page(status: dict[str, Any]) -> Response:
    page = jinja2.Template(_PAGE, autoescape=True, finalize=_format_cell)
    return HTMLResponse(page.render(status=status), headers=_POLICY)


def render_metrics(status: dict[str, Any], responses: Counter[int]) -> Response:
    content = generate_latest(_StatusCollector(status, responses))
    return Response(content, media_type="text/plain; version=0.0.4")


@dataclass
class _StatusCollector:
    """What Prometheus scrapes. `responses` are counted by their HTTP status."""

    status: dict[str, Any]
    responses: Counter[int]

    def collect(self) -> Iterator[Metric]:
        for key, meaning in (
            ("round", "The round in progress."),
            ("rounds", "The rounds planned."),
            ("score", "The best validation score of the training so far."),
            ("finished", "1 once the run has finished."),
            ("certificate_days", "Days until the certificate, or its authority's, expires."),
        ):
            if isinstance(self.status[key], int | float):
                yield GaugeMetricFamily(f"unalike_{key}", meaning, self.status[key])
        waiting = set(self.status["waiting"] or ())
        sites = [
            site | {"active": site["state"] == "active", "awaited": site["name"] in waiting}
            for site in self.status["sites"]
        ]
        for kind, key, meaning in (
            (GaugeMetricFamily, "active", "1 unless the site is dropped or revoked."),
            (GaugeMetricFamily, "present", "1 if the site is in touch, or lately took a task."),
            (GaugeMetricFamily, "silent_seconds", "Since the site was last heard from."),
            (GaugeMetricFamily, "awaited", "1 if the run is waiting for the site."),
            (GaugeMetricFamily, "tasks", "Open tasks."),
            (CounterMetricFamily, "bytes_up", "Bytes of replies received."),
            (CounterMetricFamily, "bytes_down", "Bytes of tasks sent."),
        ):
            family = kind(f"unalike_site_{key}", meaning, labels=["site"])
            for site in sites:
                if site[key] is not None:
                    family.add_metric([site["name"]], site[key])
            yield family
        counts = CounterMetricFamily("unalike_responses", "HTTP responses.", labels=["status"])
        for code, count in sorted(self.responses.items()):
            counts.add_metric([str(code)], count)
        yield counts


def _format_cell(value: Any) -> str:
    if isinstance(value, dict):
        verdict = "Ready." if value["ready"] else "Not ready."
        return " ".join([verdict, *value["problems"], *value["warnings"]])
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)
