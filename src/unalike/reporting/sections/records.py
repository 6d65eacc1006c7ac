"""Each client's record. The worst off come first, so that they are never cut from the page."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unalike.core.results import LOSES
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section


def build(run: FinishedRun) -> Section:
    def rank(own: Mapping[str, Any]) -> tuple[bool, bool, float, float]:
        score = run.metric.sign * (own["score"] or 0)
        return own.get("verdict") != LOSES, own["score"] is None, own["gain"] or 0, score

    table = replace(run.tables["clients"], records=sorted(run.tables["clients"].records, key=rank))
    caption = f"Test {run.metric.title}, with the worst off first"
    return Section("Each client's record", tables={caption: table})
