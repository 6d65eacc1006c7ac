"""Intervals and verdicts as whole runs give them."""

import numpy as np
import polars as pl
import pytest

ALONE = {"baselines": ["alone"], "model": "linear", "rounds": 5}


def patients(rows, seed=0):
    draw = np.random.default_rng(seed)
    x, place = draw.normal(size=(rows, 6)).round(2), np.arange(rows)
    return pl.DataFrame(
        {
            "site": place % 3,
            "who": place,
            "part": np.array(["train", "validation", "test"])[place // 3 % 3],
            **{f"x{i}": column for i, column in enumerate(x.T)},
            "y": (x.sum(1) + draw.normal(size=rows)).round(2),
        }
    )


def test_copying_each_test_row_under_its_id_narrows_no_interval(go):
    table = patients(270)
    copied = pl.concat([table, *[table.filter(part="test")] * 9])
    data = {"target": "y", "client": "site", "split": "part", "group": "who"}
    once, tenfold = (go(rows, data=data, **ALONE) for rows in (table, copied))
    for name, client in once.clients.items():
        assert tenfold.clients[name]["gain_interval"] == pytest.approx(client["gain_interval"])
    assert tenfold.summary["gain_interval"] == pytest.approx(once.summary["gain_interval"])


def test_agreeing_on_nine_rows_does_not_show_that_training_alone_is_as_good(go):
    draw = np.random.default_rng(0)

    def far_apart(rows):
        y = np.arange(rows) % 3
        return (9 * np.eye(3)[y] + draw.normal(size=(rows, 3))).astype(np.float32), y

    sizes = {"train": 60, "validation": 12, "test": 9}
    run = go({name: {part: far_apart(n) for part, n in sizes.items()} for name in "ab"}, **ALONE)
    low, high = run.summary["gain_interval"]
    assert run.summary["gain"] == 0 and low < -0.1 < 0.1 < high
    assert run.results["verdict"]["overall"] == "cannot tell"
