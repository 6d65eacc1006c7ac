import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit

from unalike.core.calibration import Labelled, measure_calibration, pool_calibration


def drawn(seed, rows, slope=0.7, intercept=0.5):
    draw = np.random.default_rng(seed)
    said = draw.normal(-1, 1.5, rows)
    y = (draw.random(rows) < expit(intercept + slope * said)).astype(np.int64)
    return Labelled(np.c_[expit(-said), expit(said)], y)


def check_against_statsmodels(found, rows, **errors):
    said, family = logit(rows.predicted[:, 1]), sm.families.Binomial()
    for key, x, offset in (
        ("slope", sm.add_constant(said), None),
        ("intercept", np.ones(len(said)), said),
    ):
        fit = sm.GLM(rows.y, x, family, offset).fit(tol=1e-12, **errors)
        assert found[key] == pytest.approx(fit.params[-1], abs=1e-6)
        assert found[f"{key}_interval"] == pytest.approx(fit.conf_int()[-1], abs=2e-3)


def test_each_clients_slope_and_intercept_are_those_of_statsmodels():
    clients = [drawn(seed, rows, slope) for seed, rows, slope in ((0, 60, 2), (1, 900, 0.1))]
    for found, own in zip(measure_calibration(clients, 5), clients):
        check_against_statsmodels(found, own)
        assert found["observed"] == pytest.approx(own.y.mean())
        assert found["predicted"] == pytest.approx(own.predicted[:, 1].mean())


def test_intervals_go_by_people_and_estimates_by_weights():
    rows, people = drawn(2, 200), np.repeat(np.arange(200), 4)
    visits = Labelled(rows.predicted[people], rows.y[people], people)
    weights = np.random.default_rng(0).uniform(1, 5, 200)
    (grouped,) = measure_calibration([visits], 5)
    check_against_statsmodels(grouped, visits, cov_type="cluster", cov_kwds={"groups": people})
    assert grouped["people"] == 200
    copies = np.repeat(np.arange(200), weights.round().astype(int))
    weighted, repeated = measure_calibration(
        [rows._replace(weights=weights.round()), Labelled(rows.predicted[copies], rows.y[copies])],
        5,
    )
    for key in ("slope", "intercept", "observed", "predicted"):
        assert weighted[key] == pytest.approx(repeated[key], abs=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_no_bin_has_too_few_people_or_parts_equal_chances(seed):
    draw = np.random.default_rng(seed)
    visits, least = draw.integers(1, 9), draw.integers(5, 12)
    people = np.repeat(np.arange(draw.integers(12, 150)), visits)
    chances = draw.random(people.max() + 1).round(draw.integers(1, 4))[people]
    rows = Labelled(np.c_[1 - chances, chances], draw.integers(0, 2, len(people)), people)
    (found,) = measure_calibration([rows], least)
    sizes = np.array([own["rows"] for own in found["curve"]])
    assert sizes.sum() == len(people) and len(sizes) <= 10
    assert sizes.min() >= visits * least * min(len(sizes), 2)
    edges, ordered = sizes.cumsum()[:-1], np.sort(chances)
    assert (ordered[edges - 1] < ordered[edges]).all()


def test_what_cannot_be_estimated_or_shown_is_none():
    rows = drawn(3, 40)
    separated = rows._replace(y=(rows.predicted[:, 1] > 0.3).astype(np.int64))
    one_class, few = rows._replace(y=rows.y * 0), rows._replace(people=np.arange(40) % 4)
    broken = rows._replace(predicted=rows.predicted * np.nan)
    found = measure_calibration([separated, few, one_class, broken, rows], 5)
    assert found[0]["slope"] is None and found[0]["intercept"] is not None
    assert found[2]["slope"] is found[2]["intercept"] is found[1] is found[3] is None
    assert found[4] == measure_calibration([rows], 5)[0]


def test_many_classes_go_by_the_likeliest():
    predicted = np.tile([[0.2, 0.7, 0.1], [0.5, 0.2, 0.3]], (10, 1))
    (found,) = measure_calibration([Labelled(predicted, np.resize([1, 0, 1, -1], 20))], 5)
    curve = [own[key] for own in found["curve"] for key in ("predicted", "observed")]
    assert curve == pytest.approx([0.5, 0.5, 0.7, 1])


def test_folds_pooled_by_their_bins_are_close_to_their_rows_together():
    folds = [drawn(seed, 400) for seed in range(5)]
    pooled = pool_calibration([*measure_calibration(folds, 5), None])
    (whole,) = measure_calibration([Labelled(*map(np.concatenate, list(zip(*folds))[:2]))], 5)
    for key, tolerance in (("observed", 1e-9), ("predicted", 1e-9), ("slope", 0.05)):
        assert pooled[key] == pytest.approx(whole[key], abs=tolerance)
    assert pooled["intercept_interval"] == pytest.approx(whole["intercept_interval"], abs=0.03)
    assert [own["rows"] for own in pooled["curve"]] == [200] * 10
