"""The blend of models that each client chose."""

from collections import Counter
from collections.abc import Mapping

from unalike.core.baselines import ALONE
from unalike.reporting import charts
from unalike.reporting.run import FinishedRun
from unalike.reporting.sections import Section

Blends = Mapping[str, Mapping[str, float]]


def build(run: FinishedRun) -> Section | None:
    chosen = {name: own.choice for name, own in run.results.clients.items() if own.choice}
    if not chosen:
        return None
    order = [log.name for log in run.logs]
    used = dict.fromkeys([*order, *(method for own in chosen.values() for method in own)])
    colours = {
        method: charts.method_style(method, order)["color"]
        for method in used
        if any(method in own for own in chosen.values())
    }
    text = [
        "Each client predicts with a blend of these models, chosen on its validation rows. One "
        "with few such rows leans toward what works for the others."
    ]
    if len(chosen) <= charts.FEW:
        return Section("Each client's choice", text, [_blends(chosen, colours)])
    alone = [sum(own.get(part, 0) for part in ALONE.parts) for own in chosen.values()]
    title, of = "How far clients keep to their own model", "share of alone in the blend"
    reliance = charts.histogram(title, of, {"clients": (charts.GREY, alone)})
    return Section("Each client's choice", text, [_favourites(chosen, colours), reliance])


def _blends(chosen: Blends, colours: Mapping[str, str]) -> charts.Chart:
    bars = [
        charts.bars(method, colour, "%{x:.0%}", x=[own.get(method, 0) for own in chosen.values()])
        for method, colour in colours.items()
    ]
    x = charts.axis("share of the blend", tickformat=".0%", range=[0, 1])
    return charts.by_name("Each client's blend", bars, x, list(chosen))


def _favourites(chosen: Blends, colours: Mapping[str, str]) -> charts.Chart:
    counts = Counter(max(own, key=own.__getitem__) for own in chosen.values())
    bars = charts.bars("", list(colours.values()), "%{x:,}", x=[counts[own] for own in colours])
    bars |= {"texttemplate": "%{x:,}", "textposition": "outside", "cliponaxis": False}
    x, y = charts.axis("clients"), charts.named_axis(list(colours))
    title = "Clients by the largest part of their blend"
    return charts.Chart(title, [bars], x, y, layout={"margin": {"r": 48}})
