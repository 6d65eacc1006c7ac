"""Federated trees against arithmetic on paper, against LightGBM, and against themselves."""

import json

import lightgbm
import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss

import unalike
from unalike.learners.trees.forest import SHARED, Forest

PLAIN = {"name": "trees", "personal": False, "column_share": 1.0}


def table(kind, rows=3000, seed=0):
    """Numbers, gaps that say something, and a category whose values have unlike effects."""
    draw = np.random.default_rng(seed)
    x, job = draw.normal(size=(3, rows)).round(2), draw.integers(0, 4, rows)
    gap = draw.random(rows) < 0.15
    signal = np.sin(2 * x[0]) + x[1] * (x[2] > 0) * ~gap + gap + np.array([1, -1, 0, 0.5])[job]
    signal += draw.normal(size=rows)
    target = {
        "number": signal,
        "two": np.where(signal > 0.5, "yes", "no"),
        "many": np.array([*"abc"])[np.digitize(signal, [-0.5, 1])],
    }[kind]
    columns = {"u": x[0], "v": pl.Series(np.where(gap, np.nan, x[1]), nan_to_null=True), "w": x[2]}
    part = np.where(np.arange(rows) % 3 == 0, "test", "train")
    return pl.DataFrame(columns | {"job": np.array([*"pqrs"])[job], "part": part, "y": target})


@pytest.fixture
def grow(go):
    def grow(rows, clients=4, method=(), data=(), **settings):
        if "site" not in rows.columns:
            rows = rows.with_columns(site=np.arange(len(rows)) // 3 % clients)
        keys = {"target": "y", "client": "site", "split": "part", "disclosure_control": False}
        own = {"method": PLAIN | dict(method), "data": keys | dict(data), "model": None}
        return go(rows, **own | settings)

    return grow


def test_a_stump_is_as_on_paper(grow):
    # The mean is 4. Each side has 10 rows that miss it by 3, so its leaf is 0.5 * 30 / (10 + 2).
    rows = pl.DataFrame({"x": [0, 1, 2, 3] * 5, "y": [1.0, 1, 7, 7] * 5, "part": ["train"] * 20})
    stump = {"depth": 1, "trees_a_round": 1, "learning_rate": 0.5, "penalty": 2.0, "min_leaf": 5}
    run = grow(rows, 2, stump, {"task": "regression"}, rounds=1)
    found = unalike.predict(run.path, rows.head(4), "0")["prediction"]
    np.testing.assert_allclose(found, [2.75, 2.75, 5.25, 5.25], atol=1e-5)


def test_a_logistic_stump_is_as_on_paper_and_a_gap_goes_with_its_like(grow):
    # At even odds a row's gradient is 1/2 and its Hessian 1/4, so a pure leaf is 2.
    x = [0.0, 0.0, 1.0, None] * 10
    rows = pl.DataFrame(
        {"x": [v and 5 * v for v in x], "y": [*"nnyy"] * 10, "part": ["train"] * 40}
    )
    stump = {"depth": 1, "trees_a_round": 1, "learning_rate": 1.0, "penalty": 0.0}
    run = grow(rows, 2, stump, {"confirm": ["x"]}, rounds=1)
    found = unalike.predict(run.path, rows.head(4), "0")[:, -1]
    np.testing.assert_allclose(found, 1 / (1 + np.exp([2, 2, -2, -2])), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["number", "two", "many"])
def test_its_test_loss_is_within_a_percent_of_lightgbms(grow, kind):
    rows = table(kind, 9000)
    run = grow(rows, method={"depth": 4, "min_leaf": 20}, rounds=6)
    train, test = (rows.filter(part=part) for part in ("train", "test"))
    inputs = [
        own.select("u", "v", "w", pl.col("job").rank("dense")).to_numpy() for own in (train, test)
    ]
    like = {"n_estimators": 60, "max_depth": 4, "max_bin": 64, "reg_lambda": 1, "verbose": -1}
    peer = (lightgbm.LGBMRegressor if kind == "number" else lightgbm.LGBMClassifier)(
        n_jobs=1, **like
    )
    booster = peer.fit(inputs[0], train["y"].to_numpy(), categorical_feature=[3]).booster_
    found, theirs, y = unalike.predict(run.path, test, "0"), booster.predict(inputs[1]), test["y"]
    if kind == "number":
        ours, theirs = (
            np.mean((own - y.to_numpy()) ** 2) for own in (found["prediction"].to_numpy(), theirs)
        )
    else:
        chances = found.select(sorted(found.columns[-y.n_unique() :])).to_numpy()
        ours, theirs = (log_loss(y, own) for own in (chances, theirs))
    assert ours == pytest.approx(theirs, rel=0.01)


def test_any_dealing_of_the_rows_gives_one_forest_in_one_pass_or_masked(grow):
    rows, small = table("many", 900), {"trees_a_round": 2, "depth": 3}
    ranges = dict.fromkeys("uvw", (-3, 3))
    schema = {
        "classes": [*"abc"],
        "columns": {**{k: list(v) for k, v in ranges.items()}, "job": [*"pqrs"]},
    }
    ways = [
        (1, {}),
        (4, {}),
        (50, {}),
        (50, {"engine": {"stack": False}}),
        (4, {"uplink": {"secure": True}}),
    ]
    runs = [grow(rows, count, small, {"schema": schema}, rounds=1, **own) for count, own in ways]
    assert len({digest for run in runs for digest in run.digests.values()}) == 1
    assert runs[2].summary["bytes_up"] == runs[3].summary["bytes_up"] > 0


def test_no_leaf_has_fewer_people_than_the_minimum_count(grow):
    draw = np.random.default_rng(0)
    person = np.arange(1200) // 10
    traits = {"x": draw.normal(size=120)[person], "y": draw.normal(size=120)[person]}
    rows = pl.DataFrame(traits | {"person": person, "site": person % 3, "part": ["train"] * 1200})
    data = {"group": "person", "disclosure_control": True, "min_count": 8}
    run = grow(rows, 3, {"min_leaf": 1, "trees_a_round": 1}, data, rounds=1)
    leaves = rows.with_columns(unalike.predict(run.path, rows, "0")["prediction"])
    people = leaves.group_by("prediction").agg(pl.col("person").n_unique())["person"]
    assert len(people) > 4 and people.min() >= 8


def test_a_site_that_differs_does_not_pay_for_the_others(grow):
    rows = table("number").with_columns(site=np.arange(3000) // 3 % 4)
    rows = rows.with_columns(y=pl.when(site=0).then(3 - pl.col("y")).otherwise("y"))
    shared, personal = (grow(rows, method={"personal": own}, rounds=3) for own in (False, True))
    assert shared.clients["0"]["score"] > 2.5 and personal.clients["0"]["score"] < 1.35
    assert personal.clients["1"]["score"] < shared.clients["1"]["score"]


@pytest.mark.slow
def test_lost_replies_end_a_tree_early_and_spoil_nothing(grow):
    run = grow(table("number"), 6, rounds=12, faults={"dropout": 0.02})
    assert any(line.get("lost") for line in run.lines())
    assert run.summary["weighted"] < 1.15


@pytest.mark.slow
def test_the_report_ranks_the_columns_and_a_newcomer_gets_the_forest(grow, tmp_path):
    rows = table("two").with_columns(noise=np.random.default_rng(1).normal(size=3000))
    run = grow(rows, method={"depth": 3}, report={"html": True})
    importance = run.results["training"]["importance"]
    assert min(importance, key=importance.get) == "noise"
    assert sum(importance.values()) == pytest.approx(1)
    assert "Which columns matter" in (run.path / "report.html").read_text()
    newcomer = table("two", 90, 1).with_columns(noise=0.0)
    found = unalike.onboard(run.path, newcomer, "new", tmp_path / "new", progress=False)
    assert found["method"] == "trees" and found["clients"]["new"]["score"] > 0.75
    assert unalike.predict(tmp_path / "new", newcomer, "new").height == 90


@pytest.mark.parametrize(
    "settings",
    [
        {"uplink": {"compress": {"bits": 8}}},
        {"downlink": {"compress": {"bits": 8}}},
        {"uplink": {"robust": {"screen": True}}},
        {"schedule": {"kind": "async"}},
    ],
)
def test_what_trees_cannot_combine_with_is_refused(grow, settings):
    with pytest.raises(unalike.InputError, match='"trees" cannot run'):
        grow(table("two", 300), **settings)


def test_a_stored_forest_that_points_outside_itself_is_not_run(grow):
    from unalike.data.encoding.encoding import Encoding
    from unalike.learners.trees.forest import Trees

    run = grow(table("two", 300), rounds=1)
    encoding = json.loads((run.path / "models/index.json").read_text())["encoding"]
    model, tensors = Trees(Encoding.from_json(encoding).task), run.weights("0")
    assert model.accepts(tensors)
    for name in ("child", "column", "output", "size"):
        broken = tensors[SHARED + name].clone()
        broken[-1] += 7
        assert not model.accepts(tensors | {SHARED + name: broken})
    assert len(Forest.of(tensors, SHARED).size) == 11
