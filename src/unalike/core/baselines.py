"""What joining is set against. On a table, each baseline is a blend of several kinds of model."""

CONTROLS = {"pfedes": "alone-pfedes"}
"""A method that adds to a client's model is also trained unshared, as a part of `alone`."""

PARTS = {
    "alone": ("alone", "alone-trees", "alone-boosting", "alone-linear", *CONTROLS.values()),
    "pooled": ("pooled", "pooled-trees", "pooled-linear"),
}
"""The methods behind each baseline, its network first."""


def baseline_of(method: str | None) -> str | None:
    return next((name for name, parts in PARTS.items() if method in parts), None)
