"""Recalibration and thresholds, from a run's rows to its scores, `predict` and its export."""

import json

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn import metrics

import unalike
from unalike.core.errors import InputError

# Each site's log odds at an input of 0. One shared model cannot tell them apart.
SITES = {"rare": -5.5, "even": 0.0, "sick": 2.5}
SLOPES = [1.2, 0.8]
QUICK = {"target": "ill", "client": "site", "rounds": 3, "model": "linear", "method": "fedavg"}
QUICK |= {"train": {"lr": 0.3, "batch_size": 128}, "trees": False, "workers": 1, "progress": False}
QUICK |= {"data": {"split": "part"}, "report": {"html": False}}


@pytest.fixture(scope="module")
def rows():
    draw = np.random.default_rng(0)
    site = np.repeat(list(SITES), [4000, 1000, 1000])
    x = draw.normal(size=(len(site), 2))
    ill = draw.random(len(site)) < expit(x @ SLOPES + [SITES[own] for own in site])
    part = draw.choice(["train", "validation", "test"], len(site), p=[0.4, 0.2, 0.4])
    return pl.DataFrame(x).with_columns(site=site, part=part, ill=np.where(ill, "yes", "no"))


@pytest.fixture(scope="module")
def blended(rows, tmp_path_factory):
    out = tmp_path_factory.mktemp("blended")
    return out, unalike.run(rows, out, fallback=True, **QUICK)


@pytest.fixture(scope="module")
def shared(rows, tmp_path_factory):
    out = tmp_path_factory.mktemp("shared")
    return out, unalike.run(rows, out, **QUICK)


def predict_tests(out, rows, site):
    tests = rows.filter(site=site, part="test")
    found = unalike.predict(out, tests, site)
    flagged = found["prediction"] == "yes"
    return (tests["ill"] == "yes").to_numpy(), found["p_yes"].to_numpy(), flagged.to_numpy()


@pytest.mark.parametrize("kind", ["shared", pytest.param("blended", marks=pytest.mark.slow)])
def test_predict_is_calibrated_at_each_site_and_gives_the_test_scores(rows, request, kind):
    (out, results), caught = request.getfixturevalue(kind), 0
    for site, own in results["clients"].items():
        y, chances, flagged = predict_tests(out, rows, site)
        assert abs(chances.mean() - y.mean()) < 2.5 * y.std() / len(y) ** 0.5
        assert own["calibration"]["predicted"] == pytest.approx(chances.mean(), abs=1e-6)
        assert (flagged == (chances > own["decision"]["threshold"])).all()
        expected = {
            "pr-auc": metrics.average_precision_score(y, chances),
            "log-loss": metrics.log_loss(y, chances),
            "accuracy": metrics.accuracy_score(y, flagged),
            "f1": metrics.f1_score(y, flagged),
        }
        assert {key: own["metrics"][key] for key in expected} == pytest.approx(expected, abs=1e-5)
        low, high = own["metric_intervals"]["pr-auc"]
        assert low < expected["pr-auc"] < high
        caught += (y & flagged).sum()
    if not results["summary"].get("evidence"):
        cases = results["summary"]["cases"]["caught"]
        assert cases["score"] * cases["rows"] == pytest.approx(caught)


def test_rare_positives_are_flagged_and_an_even_site_takes_the_likelier_class(rows, shared):
    y, _, flagged = predict_tests(shared[0], rows, "rare")
    # Its positives are too few to count, so each row counts by its true chance.
    true = expit(rows.filter(site="rare", part="test")[:, :2].to_numpy() @ SLOPES + SITES["rare"])
    assert y.mean() < 0.02 and flagged.mean() < 0.2 and true[flagged].sum() > 0.45 * true.sum()
    assert shared[1]["clients"]["even"]["decision"]["threshold"] == 0.5
    # Training alone has a threshold of its own too, or it would flag nobody at the rare site.
    alarms = shared[1]["summary"]["cases"]["false_alarms"]
    assert alarms["alone"] == pytest.approx(alarms["score"], rel=0.3)


@pytest.mark.slow
def test_a_methods_own_accuracy_is_kept_for_papers(rows, shared, tmp_path):
    plain = unalike.run(rows, tmp_path / "a", recalibrate=False, threshold=0.5, **QUICK)["summary"]
    own = plain["metrics"]["accuracy"]["weighted"]
    assert shared[1]["summary"]["uncalibrated"]["accuracy"] == own and "uncalibrated" not in plain
    assert shared[1]["summary"]["weighted"] == pytest.approx(plain["weighted"], abs=1e-6)
    by_accuracy = unalike.run(rows, tmp_path / "b", metric="accuracy", **QUICK)["summary"]
    assert by_accuracy["weighted"] == by_accuracy["uncalibrated"]["accuracy"]


@pytest.mark.slow
def test_test_rows_choose_no_decision_and_a_sensitivity_is_reached(rows, tmp_path):
    other = pl.when(part="test").then(pl.col("ill").reverse()).otherwise("ill")
    found = [
        unalike.run(own, tmp_path / name, threshold={"sensitivity": 0.9}, baselines=[], **QUICK)
        for name, own in (("a", rows), ("b", rows.with_columns(ill=other)))
    ]
    first, second = ([own["decision"] for own in run["clients"].values()] for run in found)
    assert first == second
    y, _, flagged = predict_tests(tmp_path / "a", rows, "even")
    assert flagged[y].mean() == pytest.approx(0.9, abs=0.06)


def test_a_cost_sets_the_threshold_and_an_absent_client_has_no_say(rows, tmp_path):
    settings = {"threshold": {"cost": 9}, "schedule": {"absent": ["sick"]}, "baselines": []}
    clients = unalike.run(rows, tmp_path, **settings, **QUICK)["clients"]
    assert clients["sick"]["decision"] == {"slope": 1, "intercept": 0, "threshold": 0.1}
    assert clients["rare"]["decision"]["intercept"] < -1


@pytest.mark.slow
def test_an_export_recalibrates_and_has_the_threshold(rows, shared, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    out, results = shared
    unalike.export(out, "rare", tmp_path)
    decision = json.loads((tmp_path / "encoding.json").read_text())["decision"]
    assert decision == results["clients"]["rare"]["decision"] and decision["intercept"] < -1
    columns = json.loads((tmp_path / "encoding.json").read_text())["features"]["columns"]
    tests = rows.filter(site="rare", part="test")
    x = np.float32([(tests[own["name"]] - own["mean"]) / own["scale"] for own in columns]).T
    (found,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x})
    assert found[:, 1] == pytest.approx(predict_tests(out, rows, "rare")[1], abs=1e-5)


PRIVATE = {"uplink": {"privacy": {"level": "record", "epsilon": 1}}}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"threshold": {"cost": 2, "sensitivity": 0.9}}, "Set one of the two"),
        ({"threshold": {"sensitivity": 90}}, "less than 1"),
        ({"threshold": 0.3, "target": "column_0"}, "two classes"),
        ({"recalibrate": True, "target": "column_0"}, "has none"),
        ({"recalibrate": True, **PRIVATE}, "does not account"),
        ({"threshold": {"sensitivity": 0.9}, **PRIVATE}, "does not account"),
    ],
)
def test_what_cannot_work_is_refused_before_round_one(rows, tmp_path, settings, words):
    with pytest.raises(InputError, match=words):
        unalike.run(rows[::10], tmp_path / "out", **QUICK | settings)
    assert not (tmp_path / "out").exists()
