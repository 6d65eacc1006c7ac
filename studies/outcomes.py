"""How often intervals for counts and survival cover, and how often follow-up is caught.

python studies/outcomes.py
"""

import numpy as np

from unalike.core.metrics import metric_for
from unalike.core.outcomes import pack_outcomes
from unalike.core.task import Task
from unalike.data.splitting.follow_up import could_be_follow_up
from unalike.study.evaluation.paired import Sample, gain

DRAWS = 400


def draw_test_rows(rng, kind, rows, weighted):
    """A good model's predictions, a worse one's, and the outcomes. One row in five has an event."""
    a, b = rng.normal(size=(2, rows))
    weight, exposure = rng.lognormal(0, 0.5, rows) if weighted else None, rng.uniform(0.1, 1, rows)
    ours, theirs = 0.6 * a + 0.5 * b, 0.6 * a
    if kind == "count":
        y = pack_outcomes(rng.poisson(0.4 * exposure * np.exp(ours)), weight, exposure)
        return 0.4 * np.exp(ours), 0.45 * np.exp(theirs), y
    time, end = rng.exponential(2.7 * np.exp(-ours)), exposure
    return ours, theirs, pack_outcomes(np.minimum(time, end), weight, None, time < end)


def measure_coverage(rng, kind, rows, weighted):
    """Of the gain's intervals that there are, the share that hold the gain on 200,000 rows."""
    metric = metric_for(None, Task((1,), None, outcome=kind))

    def find(rows):
        ours, theirs, y = draw_test_rows(rng, kind, rows, weighted)
        return gain(metric, ours, theirs, Sample(y))

    true = np.mean([find(20_000).value for _ in range(10)])
    intervals = [own.interval() for _ in range(DRAWS) if (own := find(rows))]
    return np.mean([low <= true <= high for low, high in filter(None, intervals)])


def draw_columns(rng, rows):
    """By name, a column and the yes/no target beside it."""
    y, time = rng.random(rows) < 0.3, rng.exponential(np.exp(rng.normal(0.7, 0.7, rows)))
    ends = {
        "all are followed equally long": np.ones(rows),
        "entry over half of the study": rng.uniform(0.5, 1, rows),
        "the same, and a tenth drop out": np.fmin(
            rng.uniform(0.5, 1, rows), rng.exponential(8, rows)
        ),
        "entry over all of the study": rng.uniform(0, 1, rows),
    }
    found = {f"Follow-up: {n}": (np.minimum(time, end), time < end) for n, end in ends.items()}
    honest = {
        "even, and cut in two by the target": rng.uniform(np.where(y, 0, 3), np.where(y, 3, 10)),
        "normal, 3 spreads apart": rng.normal(80 - 50 * y, 16).clip(1),
        "log-normal, 2.5 spreads apart": rng.lognormal(6 - 1.5 * y, 0.6),
        "exponential, 7 times apart": rng.exponential(100 - 85 * y),
        "an area that many lack": rng.normal(500 - 220 * y, 90) * (rng.random(rows) > 0.2 * y),
    }
    return found | {f"Honest: {name}": (column, y) for name, column in honest.items()}


def main():
    rng = np.random.default_rng(0)
    for kind in ("count", "survival"):
        for weighted in (False, True):
            covered = {n: f"{measure_coverage(rng, kind, n, weighted):.1%}" for n in (50, 400)}
            print(f"Coverage by test rows, {kind}{', weighted' * weighted}:", covered)
    for rows in (100, 300, 3000):
        caught = {}
        for _ in range(DRAWS):
            for name, (column, y) in draw_columns(rng, rows).items():
                found = could_be_follow_up(column[None, y], column[None, ~y])
                caught[name] = caught.get(name, 0) + int(found[0])
        for name, count in caught.items():
            print(f"Refused among {rows} rows: {count / DRAWS:6.1%}  {name}")


if __name__ == "__main__":
    main()
