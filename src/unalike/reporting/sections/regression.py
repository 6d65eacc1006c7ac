"""Sections of a regression: its coefficients with a forest plot, and survival curves."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from unalike.reporting import charts
from unalike.reporting.charts import BLUE, COLOURS, FEW, GREY, INK, Chart, Trace, axis
from unalike.reporting.coefficients import (
    INTERCEPT,
    choose_headings,
    explain_terms,
    name_ratio,
    name_term,
    state_checks,
    write_title,
)
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section

Records = Sequence[Mapping[str, Any]]
_MOST_CURVES = 8


def show_coefficients(run: FinishedRun) -> Section | None:
    """The joint fit of `glm` or `cox`, beside the clients' own."""
    regression, table = run.results.regression, run.tables.get("coefficients")
    if regression is None or table is None:
        return None
    ratio, headings = name_ratio(regression), choose_headings(run.results)
    checks = {"q_p": "Sites differ, p", "ph_p": "Changes with time, p"}
    tables = {write_title(regression): table.select(headings | checks)}
    if each := run.tables.get("client_coefficients"):
        own = {"client": "Client"} | {k: h for k, h in headings.items() if k in each.columns}
        tables["Each client's own estimates"] = each.select(own)
    key = "ratio" if ratio else "estimate"
    terms = [own for own in table.records if own["term"] != INTERCEPT and own.get(key) is not None]
    text = [*regression.warnings, *state_checks(run.results), " ".join(explain_terms(run.results))]
    return Section("Coefficients", text, [_draw_forest(terms, ratio)] if terms else [], tables)


def _draw_forest(terms: Records, ratio: str | None) -> Chart:
    """A ratio has a logarithmic axis, on which its interval is even about it."""
    value, interval = ("ratio", "ratio_interval") if ratio else ("estimate", "interval")
    more, terms = f", for the first {FEW} terms" * (len(terms) > FEW), terms[:FEW]

    def draw(name: str, colour: str, records: Records, shift: float) -> list[Trace]:
        places = [place + shift for place in range(len(records))]
        spans = [own.get(interval) for own in records]
        words = [" to ".join(map(str, span or ())) for span in spans]
        hovers = [f"{own.get(value)} {span and f'({span})'}" for own, span in zip(records, words)]
        x = [own.get(value) for own in records]
        return [
            charts.whiskers(places, spans, color=colour, width=2),
            charts.dots(name, colour, 8, "%{text}", x=x, y=places, text=hovers),
        ]

    here = [own.get("own", {}) for own in terms]
    if any(own.get(value) is not None for own in here):
        data = draw("all sites", BLUE, terms, -0.16) + draw("here alone", GREY, here, 0.16)
    else:
        data = draw("", BLUE, terms, 0)
    none = 1 if ratio else 0
    # Drawn as a trace, so that the axis always reaches it.
    guide = charts.whiskers(
        [none], [(-0.6, len(terms) - 0.4)], True, color=INK, width=1, dash="dot"
    )
    x = axis("difference in the target")
    if ratio:
        ends = [end for own in (*terms, *here) for end in own.get(interval) or [own.get(value)]]
        x = axis(ratio, type="log", **_choose_ticks([1, *filter(None, ends)]))
    title = f"{ratio or 'Estimate'}s, with 95% intervals{more}"
    return charts.by_name(title, [guide, *data], x, list(map(name_term, terms)))


def _choose_ticks(ratios: Sequence[float]) -> dict[str, Any]:
    """Plotly's own label 0.2 and 20 both as 2."""
    low, high = math.log10(min(ratios)), math.log10(max(ratios))
    if high - low < 0.6:
        return {"tickformat": "~g", "nticks": 5}
    sizes = (1, 2, 5) if high - low < 1.7 else (1, 3) if high - low < 3 else (1,)
    stride = math.ceil((high - low) / 5)
    powers = range(math.floor(low / stride) * stride, math.ceil(high) + 1, stride)
    ticks = [size * 10.0**power for power in powers for size in sizes]
    return {"tickvals": ticks, "ticktext": [f"{tick:g}" for tick in ticks], "tickangle": 0}


def show_survival(run: FinishedRun) -> Section | None:
    """Kaplan-Meier curves: of all clients together, and of the largest."""
    if (table := run.tables.get("survival")) is None:
        return None
    curves: dict[str | None, list[Mapping[str, Any]]] = {}
    for point in table.records:
        curves.setdefault(point["client"], []).append(point)
    clients = sorted(filter(None, curves), key=lambda name: -curves[name][0]["at_risk"])
    styles: dict[str | None, dict[str, Any]] = {
        name: {"color": colour, "width": 1.3}
        for name, colour in zip(clients[:_MOST_CURVES], COLOURS)
    }
    styles |= {None: {"color": INK, "width": 3}} if None in curves else {}
    data = [
        charts.line(
            name or "all clients",
            (point["time"] for point in curves[name]),
            (point["survival"] for point in curves[name]),
            **style,
        )
        | {"mode": "lines+markers"}
        for name, style in styles.items()
    ]
    text = (
        "The share that has had no event, by Kaplan and Meier's estimate, and not adjusted for any "
        "column. A curve has a point only where none, or enough people, have had an event since "
        "the last, and it ends once too few are at risk. The points are in tables/survival.csv."
    )
    largest = f", with the {_MOST_CURVES} largest clients" * (len(clients) > _MOST_CURVES)
    x, y = axis("time", rangemode="tozero"), axis("without an event", tickformat=".0%")
    chart = Chart(f"Survival{largest}", data, x, y, 380, wide=True)
    return Section("Survival curves", [text], [chart])
