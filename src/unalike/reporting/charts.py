"""Charts as plotly's plain JSON. The look that they have in common is set in `page.js`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from unalike.core.baselines import ALONE, POOLED
from unalike.reporting.escapes import label

Trace = dict[str, Any]
Axis = dict[str, Any]
T = TypeVar("T")

# Up to this many clients have a row each. More are shown as a distribution.
FEW = 40
INK, GREY, BLUE = "#1f2933", "#8b96a3", "#2b6cb0"
COLOURS = (
    *(BLUE, "#dd8a1e", "#1b9078", "#c2558f", "#6fb3de", "#7a5cc0"),
    *("#b5482a", "#8fa832", "#80604a", "#e2c044", "#17415f", "#f09a9a"),
)
_BASELINE_STYLES: dict[str, Any] = {
    ALONE: {"color": GREY, "dash": "dash"},
    POOLED: {"color": INK, "dash": "dot"},
}


@dataclass(frozen=True)
class Chart:
    """Half a page wide, unless `wide`. Traces that have a name are listed in a legend.

    `frames` are the values of `data` that a slider moves through, by their captions.
    """

    title: str
    data: list[Trace]
    x: Axis
    y: Axis
    height: int = 320
    wide: bool = False
    layout: Mapping[str, Any] = field(default_factory=dict)
    frames: Mapping[str, list[Trace]] = field(default_factory=dict)

    @property
    def figure(self) -> dict[str, Any]:
        """What `page.js` draws."""
        legend = any("name" in trace for trace in self.data)
        layout = {"xaxis": self.x, "yaxis": self.y, "height": self.height, "showlegend": legend}
        frames = self.frames or {"": self.data}
        return {"layout": {**layout, **self.layout}, "frames": list(frames.items())}


def by_name(title: str, data: list[Trace], x: Axis, names: Sequence[str], **y: Any) -> Chart:
    """A wide chart with a row for each name, at y = 0, 1, 2 and so on."""
    height = 110 + len(names) * (34 if len(names) <= 10 else 20)
    return Chart(title, data, x, named_axis(names) | y, height, wide=True)


def histogram(title: str, of: str, parts: Mapping[str, tuple[str, Sequence[float]]]) -> Chart:
    """Clients by a figure, stacked from named parts that each have a colour and values."""
    every = np.concatenate([values for _, values in parts.values()])
    # A few wild values would squeeze all the others into one bar.
    low, high = np.quantile(every, [0.01, 0.99], method="nearest")
    room = (high - low) / 2 or np.inf
    low, high = max(low - room, every.min()), min(high + room, every.max())
    edges = np.histogram_bin_edges([low, high], min(max(int(len(every) ** 0.5), 15), 41))
    middles, data = ((edges[1:] + edges[:-1]) / 2).tolist(), []
    for name, (colour, values) in parts.items():
        if len(values):
            counts = np.histogram(np.clip(values, low, high), edges)[0].tolist()
            data.append(bars(name, colour, "%{y:,} near %{x:.3g}", x=middles, y=counts))
    beyond = " (the end bars hold all beyond)" * bool(every.min() < low or every.max() > high)
    layout = {"bargap": 0.08, "showlegend": len(parts) > 1}
    return Chart(title, data, axis(of + beyond), axis("clients"), layout=layout)


def axis(title: str, **more: Any) -> Axis:
    return {"title": {"text": title[:1].upper() + title[1:]}, **more}


def round_axis(rounds: int) -> Axis:
    return axis("round", **({"dtick": 1} if rounds < 8 else {}))


def named_axis(names: Sequence[str], downward: bool = True) -> Axis:
    """Names at 0, 1, 2 and so on. As categories, plotly would merge those that are cut alike."""
    ends = [-0.6, len(names) - 0.4]
    return {
        "tickvals": list(range(len(names))),
        "ticktext": [label(name) for name in names],
        "range": ends[::-1] if downward else ends,
        "showgrid": False,
        "fixedrange": True,
    }


def bars(name: str, colour: str | list[str], hover: str, **more: Any) -> Trace:
    """Upright bars, or with only `x` given, one horizontal bar for each row of the chart."""
    look = {"type": "bar", "orientation": "v" if "y" in more else "h", "marker": {"color": colour}}
    return look | _captions(name, hover) | more


def dots(name: str, colour: str, size: int, hover: str = "", **more: Any) -> Trace:
    look = {"mode": "markers", "marker": {"color": colour, "size": size}}
    return look | _captions(name, hover) | more


def line(name: str, x: Iterable[float], y: Iterable[float | None], **style: Any) -> Trace:
    """The points are marked too, where they are few."""
    xs = short(x)
    look = {"mode": "lines+markers" if len(xs) < 16 else "lines", "marker": {"size": 4}}
    points = {"x": xs, "y": short(y), "line": {"width": 1.8} | style}
    return look | points | _captions(name, "%{y:.4g} at %{x}")


def whiskers(
    places: Sequence[float], intervals: Sequence[Any], upright: bool = False, **style: Any
) -> Trace:
    """A line for each interval that is defined."""
    known = [(place, interval) for place, interval in zip(places, intervals) if interval]
    across = [value for place, _ in known for value in (place, place, None)]
    along = short(value for _, interval in known for value in (*interval, None))
    x, y = (across, along) if upright else (along, across)
    # Unseen markers make plotly leave room beyond the ends.
    ends = {"mode": "lines+markers", "marker": {"size": 1, "opacity": 0}}
    return {**ends, "x": x, "y": y, "line": style, "hoverinfo": "skip", "showlegend": False}


def method_style(name: str, methods: Sequence[str]) -> dict[str, Any]:
    """The same look for a method in every chart."""
    colour = COLOURS[methods.index(name) % len(COLOURS)] if name in methods else INK
    return _BASELINE_STYLES.get(name, {"color": colour})


def short(values: Iterable[float | None]) -> list[float | None]:
    """To five digits, which keeps the page small."""
    return [None if value is None else float(f"{value:.5g}") for value in values]


def thinned(items: Sequence[T], most: int) -> list[T]:
    """Evenly spaced, with the first and the last."""
    places = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[place] for place in places]


def _captions(name: str, hover: str) -> Trace:
    text = "<br>".join(filter(None, [label(name, 80), hover]))
    return {"hovertemplate": f"{text}<extra></extra>"} | ({"name": label(name)} if name else {})
