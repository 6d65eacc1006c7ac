"""Reading a client's entry in `results.json`, or the summary, as its verdict does."""

from collections.abc import Mapping
from typing import Any

Figures = Mapping[str, Any]


def as_judged(figures: Figures) -> dict[str, Any]:
    """With its `evidence` in place, if it has any."""
    return {**figures, **figures.get("evidence", {})}


def basis_of(figures: Figures) -> str:
    """What a client's verdict rests on, beyond its delivered model and its own rows."""
    method = figures.get("evidence", {}).get("method")
    words = ["leaning on other clients"] * figures.get("borrowed", False)
    return ", ".join(words + [f"by {method}, where it chose its own models"] * bool(method))
