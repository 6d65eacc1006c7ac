"""Changes since training in words and figures, of which none rests on too few people."""

from collections.abc import Collection
from typing import Any

import numpy as np

from unalike.core.errors import quoted
from unalike.core.metrics import Metric
from unalike.data.checks.ranges import is_a_time
from unalike.data.encoding.encoding import ABSENT, Category, Number
from unalike.inspection.drift import GAPS, LEVEL, MIX, NEW_VALUES, Change, ColumnDrift, Tally
from unalike.inspection.reference import Rate

RANGE, SCORE = "range", "score"
Finding = dict[str, Any]
_OTHER_UNITS, _IN_STEP = 1.5, 1.35


def describe_column(drift: ColumnDrift, people: int, least: int) -> dict[str, Any]:
    """Its figures at training, of so many `people`, and now. Those of too few people are None."""
    (kind, cells), profile = drift.column, drift.profile
    gaps = cells == ABSENT if isinstance(kind, Category) else np.isnan(cells)
    before = {"gaps": _share(Tally(profile.gaps, people), least)}
    now = {"gaps": _share(Tally(int(gaps.sum()), len(cells)), least)}
    if isinstance(kind, Number) and not is_a_time(kind):
        filled = cells[~gaps].astype(np.float64)
        if profile.mean is not None and profile.spread is not None:
            before |= _in_units(kind, profile.mean, profile.spread)
        if len(filled) >= 2 * least:
            now |= _in_units(kind, filled.mean(), filled.std())
    return {
        "column": kind.name,
        "kind": "time" if is_a_time(kind) else kind.kind,
        "changes": [own.kind for own in drift.changes],
        "p": drift.p,
        "at_training": before,
        "now": now,
    }


def describe_changes(
    drift: ColumnDrift, people: int, least: int, shared: Collection[str]
) -> list[Finding]:
    """Only the `shared` values of a category are named: the others are this client's own."""
    figures, name = describe_column(drift, people, least), drift.column.kind.name
    return [
        {"column": name, "kind": own.kind, "p": own.p, "size": own.size}
        | {"text": f"{quoted(name)} {_word(own, drift, figures, least, shared)}"}
        for own in drift.changes
    ]


def describe_range(column: str) -> Finding:
    text = (
        f"{quoted(column)} is mostly blank, unknown or outside what training saw, so `predict` "
        "refuses this file. Check its units and codes."
    )
    return {"column": column, "kind": RANGE, "p": None, "size": None, "text": text}


def describe_fall(metric: Metric, before: float, now: float, p: float) -> Finding:
    text = f"The {metric.title} went from {before:.4g} to {now:.4g}."
    return {"column": None, "kind": SCORE, "p": p, "size": now - before, "text": text}


def _word(
    change: Change, drift: ColumnDrift, figures: dict[str, Any], least: int, shared: Collection[str]
) -> str:
    if change.kind in (GAPS, MIX, NEW_VALUES):
        assert change.before is not None and change.now is not None
        value = (
            quoted(change.value) if change.value in shared else "one of this client's own values"
        )
        unread = "" if drift.column.kind.indicator else ", or none,"
        what = {
            GAPS: "is blank",
            MIX: f"is {value}",
            NEW_VALUES: f"has a value that is new here or was rare{unread}",
        }[change.kind]
        now, before = _percent(change.now, least), _percent(change.before, least)
        return f"{what} for {now} of people, against {before} at training."
    ways = ("lower", "higher") if change.kind == LEVEL else ("less spread out", "more spread out")
    before, now = figures["at_training"], figures["now"]
    text = f"is {ways[change.size > 0]} than at training"
    if "mean" not in now or "mean" not in before:
        return f"{text}."
    if isinstance(drift.column.kind, Rate):
        return f"{text}: it went from {before['mean']:,.10g} to {now['mean']:,.10g}."
    text += (
        f": its mean went from {before['mean']:,.10g} to {now['mean']:,.10g}, and its spread from "
        f"{before['spread']:,.10g} to {now['spread']:,.10g}."
    )
    if before["mean"] and before["spread"] and now["spread"]:
        mean, spread = now["mean"] / before["mean"], now["spread"] / before["spread"]
        if max(spread, 1 / spread) > _OTHER_UNITS and 1 / _IN_STEP < mean / spread < _IN_STEP:
            text += f" Both are about {mean:.3g} times what they were: check its units."
    return text


def _in_units(kind: Number, mean: float, spread: float) -> dict[str, float | None]:
    own = {"mean": mean * kind.scale + kind.mean, "spread": spread * kind.scale}
    # Below that, a figure is the rounding of float32.
    noise = 1e-6 * max(abs(kind.mean), kind.scale)
    return {key: float(f"{value:.4g}") if abs(value) > noise else 0.0 for key, value in own.items()}


def _share(tally: Tally, least: int) -> float | None:
    few = tally.total < least or 0 < min(tally.part, tally.total - tally.part) < least
    return None if few else tally.part / tally.total


def _percent(tally: Tally, least: int) -> str:
    if (share := _share(tally, least)) is None:
        return "nearly all" if 2 * tally.part > tally.total else "a handful"
    return f"{share:.1%}" if 0 < share < 0.1 else f"{share:.0%}"
