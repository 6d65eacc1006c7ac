"""Planted shifts are named, and no others."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

from unalike.inspection.shifts import Gaps, measure_gap

SKEWS = [({"kind": "iid"}, []), ({"kind": "dirichlet", "alpha": 0.5}, ["label"])]
SLOPES = np.array([1.0, -1.0, 0.5, 0, 0, 0])


@pytest.mark.parametrize(("skew", "skewed"), SKEWS)
@pytest.mark.parametrize(
    ("shift", "named"),
    [
        (None, []),
        *((shift, ["feature"]) for shift in ("rotation", "noise", "brightness")),
        *((f"{how}-labels", ["concept"]) for how in ("permuted", "reversed", "random")),
    ],
)
def test_shifts_of_images_are_told_apart(kinds, skew, skewed, shift, named):
    assert kinds(source="digits", partition=skew | {"clients": 5, "shift": shift}) == skewed + named


@pytest.mark.parametrize(("skew", "skewed"), SKEWS)
@pytest.mark.parametrize(
    ("shift", "named"),
    [
        (None, []),
        ({"shift": "offset"}, ["feature"]),
        ({"shift": "noise", "strength": 1}, ["feature"]),
        ({"shift": "permuted-labels"}, ["concept"]),
    ],
)
def test_shifts_of_tables_are_told_apart(kinds, skew, skewed, shift, named):
    draw = np.random.default_rng(0)
    y = draw.integers(3, size=3000)
    # Each class has its own spread, which label skew alone passes on to the clients.
    x = draw.normal(size=(3000, 6)) * (1 + y[:, None] / 2) + 2 * np.eye(6)[y]
    table = pl.DataFrame(x).with_columns(y=y, rare=draw.random(3000) < 0.01)
    partition = skew | {"clients": 6} | (shift or {})
    assert kinds(table, target="y", partition=partition) == skewed + named


def lines(move=0.0, tilt=0.0, level=0.0, link=None):
    """Four clients, of which the last has other inputs, other slopes or another level."""
    draw, clients = np.random.default_rng(1), {}
    for name, odd in zip("abcd", (0, 0, 0, 1)):
        x = draw.normal(size=(600, 6)) + odd * move * np.eye(6)[[0, 3]].sum(0)
        y = x @ (SLOPES + odd * tilt * np.eye(6)[4]) + odd * level + draw.logistic(size=600) / 2
        clients[name] = (x, link(y) if link else y)
    return clients


def test_shifts_of_a_numeric_target_are_told_apart(kinds, look):
    assert kinds(lines()) == []
    assert kinds(lines(move=1.5)) == ["label", "feature"]
    assert kinds(lines(level=2)) == ["label", "concept"]
    shifts = look(lines(tilt=1))["shifts"]
    assert shifts["concept"]["clients"] == ["d"] and not shifts["feature"]["found"]


def test_other_inputs_under_one_rule_are_no_concept_shift(kinds):
    assert kinds(lines(move=2, link=lambda y: y > 0)) == ["label", "feature"]


def test_clients_chosen_by_a_numeric_target_have_label_shift_alone(kinds):
    x, y = map(np.concatenate, zip(*lines().values()))
    high = y + np.random.default_rng(2).normal(size=len(y)) > 0
    assert kinds({"low": (x[~high], y[~high]), "high": (x[high], y[high])}) == ["label"]


def test_the_odd_clients_and_columns_are_named(look):
    partition = {"kind": "reversed-labels", "clients": 10}
    assert sorted(look(source="digits", partition=partition)["shifts"]["concept"]["clients"]) == [
        "4",
        "9",
    ]
    frames = {name: pl.DataFrame(x).with_columns(y=y) for name, (x, y) in lines(move=1.5).items()}
    feature = look(frames, target="y")["shifts"]["feature"]
    assert feature["clients"] == ["d"] and sorted(feature["columns"]) == ["column_0", "column_3"]


def test_many_tiny_clients_with_rare_values_are_not_called_unalike(look):
    draw = np.random.default_rng(0)
    x = np.c_[draw.random(4000) < 0.02, draw.lognormal(0, 2, 4000)]
    found = look((x, draw.random(4000) < 0.05), partition={"kind": "iid", "clients": 400})
    assert not any(shift["found"] for shift in found["shifts"].values())
    assert found["pairs"] is None and found["alpha"] is None


def test_a_gap_has_honest_chances_and_the_planted_size():
    draw = np.random.default_rng(0)
    noise = Gaps.of(np.array([measure_gap(draw.standard_t(5, (40, 5))) for _ in range(1000)]))
    assert stats.kstest(noise.p[:-1], "uniform").statistic < 0.1
    assert np.mean(noise.p < 0.01) < 0.015
    moved = Gaps.of(np.array([measure_gap(draw.normal(0.2, 1, (40, 4))) for _ in range(300)]))
    assert moved.size[-1] == pytest.approx(0.4, rel=0.05)
