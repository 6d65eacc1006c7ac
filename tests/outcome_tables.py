"""One made-up table for counts, survival and case weights, whose true effects are known."""

import numpy as np
import polars as pl

KEYS = {
    "count": {"target": "claims", "exposure": "cover", "weight": "w"},
    "survival": {"target": "days", "event": "died"},
    "classification": {"target": "ill", "weight": "w"},
    "regression": {"target": "cost", "weight": "w"},
}


def draw_table(kind, rows=480, seed=0):
    """Its log rate, log hazard and log odds are 0.9 a - 0.5 b, plus a little for each site."""
    rng = np.random.default_rng(seed)
    (a, b), site = rng.normal(size=(2, rows)), np.arange(rows) % 3
    effect, cover = 0.9 * a - 0.5 * b + 0.2 * site, rng.uniform(20, 400, rows)
    time, end = 100 * rng.exponential(np.exp(-effect)), rng.uniform(0, 250, rows)
    columns = {
        "claims": rng.poisson(cover / 300 * np.exp(effect)),
        "cover": cover,
        "days": np.ceil(np.minimum(time, end)),
        "died": np.where(time < end, "yes", "no"),
        "ill": 1 * (rng.logistic(size=rows) < effect),
        "cost": 500 + 50 * effect + 20 * rng.normal(size=rows),
        "w": rng.uniform(300, 3000, rows),
    }
    inputs = {"site": np.array(list("pqr"))[site], "a": a, "b": b}
    return pl.DataFrame(inputs | {name: columns[name] for name in KEYS[kind].values()})
