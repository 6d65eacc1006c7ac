"""The state of the run, for a program, for a person and for Prometheus."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jinja2
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from unalike.deploy.https.invites import Roster
from unalike.deploy.https.mailbox import Mailbox

Status = dict[str, Any]

_FACTS = {"stage": None, "round": None, "rounds": None, "waiting": (), "score": None}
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
<tr><th>{{ key | capitalize }}</th><td>{{ value }}</td></tr>{% endfor %}
</table>
<table><tr><th>Site</th><th>State</th><th>Present</th><th>Open tasks</th><th>Silent for (s)</th>
<th>Bytes up</th><th>Bytes down</th></tr>{% for site in status.sites %}
<tr>{% for value in site.values() %}<td>{{ value }}</td>{% endfor %}</tr>{% endfor %}
</table>
</html>
"""


def collect_status(mailbox: Mailbox, roster: Roster) -> Status:
    def describe(name: str, state: str) -> Status:
        queue = mailbox.queue(name)
        silent = 0.0 if queue.polls else round(time.monotonic() - queue.seen, 1)
        return {
            "name": name,
            "state": state,
            "present": mailbox.present(name),
            "tasks": len(queue.tasks),
            "silent_seconds": silent if math.isfinite(silent) else None,
            "bytes_up": queue.bytes_up,
            "bytes_down": queue.bytes_down,
        }

    with mailbox.lock:
        sites = [describe(name, entry.state) for name, entry in roster.sites.items()]
        return _FACTS | mailbox.facts | {"finished": mailbox.finished, "sites": sites}


def render_page(status: Status) -> str:
    return jinja2.Template(_PAGE, autoescape=True, finalize=_format_cell).render(status=status)


@dataclass
class StatusCollector:
    """What Prometheus scrapes. `responses` are counted by their HTTP status."""

    status: Status
    responses: Counter[int]

    def collect(self) -> Iterator[Metric]:
        for key, meaning in (
            ("round", "The round in progress."),
            ("rounds", "The rounds planned."),
            ("score", "The best validation score of the training so far."),
            ("finished", "1 once the run has finished."),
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
            (GaugeMetricFamily, "present", "1 if the site is in touch or at work."),
            (GaugeMetricFamily, "awaited", "1 if the run is waiting for the site."),
            (GaugeMetricFamily, "tasks", "Open tasks."),
            (CounterMetricFamily, "bytes_up", "Bytes of replies received."),
            (CounterMetricFamily, "bytes_down", "Bytes of tasks sent."),
        ):
            family = kind(f"unalike_site_{key}", meaning, labels=["site"])
            for site in sites:
                family.add_metric([site["name"]], site[key])
            yield family
        counts = CounterMetricFamily("unalike_responses", "HTTP responses.", labels=["status"])
        for code, count in sorted(self.responses.items()):
            counts.add_metric([str(code)], count)
        yield counts


def _format_cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    return "" if value is None else str(value)
