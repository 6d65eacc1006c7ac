"""The state of the run, for a program, for a person and for Prometheus."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from html import escape
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from unalike.deploy.https.mailbox import Mailbox
from unalike.deploy.https.roster import Roster

Status = dict[str, Any]

_FACTS = {"stage": None, "round": None, "rounds": None, "waiting": (), "score": None}
_COLUMNS = {
    "name": "Site",
    "state": "State",
    "present": "Present",
    "tasks": "Open tasks",
    "silent_seconds": "Silent for (s)",
    "bytes_up": "Bytes up",
    "bytes_down": "Bytes down",
}
_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta http-equiv="refresh" content="5">
<meta name="viewport" content="width=device-width"><title>unalike coordinator</title>
<style>
:root {{ color-scheme: light dark; font: 15px/1.5 system-ui }}
body {{ margin: 2rem }} table {{ border-collapse: collapse; margin-bottom: 2rem }}
th, td {{ padding: .2rem 1.5rem .2rem 0; text-align: left; border-bottom: 1px solid #8884 }}
</style>
<h1>unalike coordinator</h1>
<table>{facts}</table>
<table><tr>{columns}</tr>{sites}</table>
</html>
"""


def survey(mailbox: Mailbox, roster: Roster) -> Status:
    with mailbox.lock:
        sites = []
        for name, seat in roster.seats.items():
            box = mailbox.box(name)
            silent = 0.0 if box.polls else round(time.monotonic() - box.seen, 1)
            state = name, seat.state, mailbox.present(name), len(box.tasks), _defined(silent)
            sites.append(dict(zip(_COLUMNS, (*state, box.bytes_up, box.bytes_down))))

        return _FACTS | mailbox.facts | {"finished": mailbox.finished, "sites": sites}


def page(status: Status) -> str:
    facts = (
        f"<tr><th>{escape(key.capitalize())}</th>{_cell(value)}</tr>"
        for key, value in status.items()
        if key != "sites"
    )
    sites = (f"<tr>{''.join(map(_cell, site.values()))}</tr>" for site in status["sites"])
    columns = (f"<th>{title}</th>" for title in _COLUMNS.values())
    return _PAGE.format(facts="".join(facts), columns="".join(columns), sites="\n".join(sites))


def metrics(status: Status, responses: Counter[int]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Figures(status, responses))
    return generate_latest(registry)


class _Figures(Collector):
    def __init__(self, status: Status, responses: Counter[int]) -> None:
        self._status, self._responses = status, responses

    def collect(self) -> Iterator[Metric]:
        for key, meaning in (
            ("round", "The round in progress."),
            ("rounds", "The rounds planned."),
            ("score", "The best validation score of the training so far."),
            ("finished", "1 once the run has finished."),
        ):
            if isinstance(self._status[key], int | float):
                yield GaugeMetricFamily(f"unalike_{key}", meaning, self._status[key])
        waiting = set(self._status["waiting"] or ())
        sites = [
            site | {"active": site["state"] == "active", "awaited": site["name"] in waiting}
            for site in self._status["sites"]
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
        for code, count in sorted(self._responses.items()):
            counts.add_metric([str(code)], count)
        yield counts


def _defined(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        value = "yes" if value else "no"
    elif isinstance(value, int):
        value = f"{value:,}"
    elif isinstance(value, float):
        value = f"{value:.6g}"
    elif isinstance(value, list | tuple):
        value = ", ".join(map(str, value))
    return f"<td>{escape('' if value is None else str(value))}</td>"
