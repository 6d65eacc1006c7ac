import numpy as np
import polars as pl
import pytest

from unalike.core.errors import InputError
from unalike.data.config.settings import DataSettings
from unalike.data.prepare import prepare


def draw_trial(shortest=300, rows=600):
    rng = np.random.default_rng(0)
    age = rng.normal(size=rows)
    time, end = 700 * rng.exponential(np.exp(-age)), rng.uniform(shortest, 600, rows)
    columns = {"site": np.arange(rows) % 2, "age": age, "x7": np.ceil(np.minimum(time, end))}
    return pl.DataFrame(columns | {"y": 1 * (time < end)})


def read(frame, **keys):
    return prepare(DataSettings(**{"target": "y", "client": "site"} | keys), 0, frame)


@pytest.mark.parametrize(
    "y", [pl.col("y"), 1 - pl.col("y"), (pl.col("x7") < 100) & (pl.col("y") == 1)]
)
def test_follow_up_is_refused_under_any_name_with_the_lines_that_mend_it(y):
    frame = draw_trial(shortest=570).with_columns(y=y)
    with pytest.raises(InputError, match=r'data.target = "x7" and data.event = "y"'):
        read(frame)
    for keys in ({"target": "x7", "event": "y"}, {"ignore": ["x7"]}):
        assert [column.name for column in read(frame, **keys).encoding.task.columns] == ["age"]
    assert len(read(frame, confirm=["x7"]).encoding.task.columns) == 2


def test_follow_up_that_may_end_at_any_time_is_known_by_its_name():
    frame = draw_trial(shortest=0)
    read(frame)
    with pytest.raises(InputError, match='"OS months" looks like the time'):
        read(frame.rename({"x7": "OS months"}))


def test_strong_honest_predictors_pass():
    rng = np.random.default_rng(1)
    y = 1 * (rng.random(1000) < 0.3)
    columns = {
        "filtration": rng.normal(80 - 50 * y, 16).clip(1),
        "dose": rng.uniform(np.where(y, 0, 3), np.where(y, 3, 10)),
        "cells": rng.lognormal(6 - 1.5 * y, 0.6),
        "recency": rng.exponential(100 - 85 * y),
        "garage": rng.normal(500 - 220 * y, 90) * (rng.random(1000) > 0.02 + 0.2 * y),
    }
    frame = pl.DataFrame(columns | {"y": y, "site": np.arange(1000) % 4})
    assert len(read(frame).encoding.task.columns) == len(columns)


@pytest.mark.parametrize("day", [100, 1000])
def test_under_survival_the_event_by_some_day_is_no_input(day):
    frame = draw_trial().with_columns(early=(pl.col("x7") < day) & (pl.col("y") == 1))
    with pytest.raises(InputError, match=r'data.ignore = \["early"\]'):
        read(frame, target="x7", event="y")
