import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import expit, softmax

from unalike.core.calibration import Labelled
from unalike.core.decision import (
    Decision,
    SeenRows,
    choose_default_threshold,
    choose_sensitive_threshold,
    fit_recalibration,
)


def drawn(draw, rows, mean=-1.0, spread=1.5, slope=1.0, intercept=0.0):
    """A quarter are validation rows. The true log odds are a line of those that the model says."""
    said = draw.normal(mean, spread, rows)
    y = (draw.random(rows) < expit(intercept + slope * said)).astype(np.int64)
    return SeenRows(Labelled(np.c_[expit(-said), expit(said)], y), rows * 3 // 4)


def log_loss(decision, rows):
    return -np.log(decision.recalibrate(rows.predicted)[np.arange(len(rows.y)), rows.y]).mean()


def test_many_rows_find_the_true_line_whoever_is_fitted_beside_them():
    draw = np.random.default_rng(0)
    clients = [drawn(draw, 30), drawn(draw, 8), drawn(draw, 40_000, slope=0.5, intercept=1)]
    found = fit_recalibration(clients, 5, shift=True)
    assert found[2][:2] == pytest.approx((0.5, 1), abs=0.07)
    assert found == [fit_recalibration([own], 5, shift=True)[0] for own in clients]
    assert found[1] == Decision()


@pytest.mark.parametrize("rows", [20, 100, 400])
def test_a_calibrated_client_is_hardly_harmed_and_a_shifted_one_is_mended(rows):
    draw = np.random.default_rng(rows)
    for intercept, most_harm in ((0, 0.25 / rows), (2, -0.2)):
        new = drawn(draw, 3000, intercept=intercept).rows
        clients = [drawn(draw, rows, intercept=intercept) for _ in range(200)]
        after = np.mean([log_loss(own, new) for own in fit_recalibration(clients, 5, True)])
        assert after - log_loss(Decision(), new) < most_harm + 0.002


def test_validation_rows_overrule_training_rows_that_they_contradict():
    draw = np.random.default_rng(1)
    before, since = drawn(draw, 3000).rows, drawn(draw, 1000, intercept=1.5).rows
    rows = Labelled(np.r_[before.predicted, since.predicted], np.r_[before.y, since.y])
    (found,) = fit_recalibration([SeenRows(rows, 3000)], 5, shift=True)
    assert found.intercept == pytest.approx(1.5, abs=0.25)


def test_copies_of_a_persons_row_are_no_further_support():
    seen, copies = drawn(np.random.default_rng(2), 80, intercept=0.7), np.repeat(np.arange(80), 10)
    rows = Labelled(seen.rows.predicted[copies], seen.rows.y[copies], copies)
    once, tenfold = fit_recalibration([seen, SeenRows(rows, 10 * seen.trained)], 5, shift=True)
    assert once == tenfold and once.recalibrates


def test_a_temperature_mends_overconfidence_and_keeps_the_likeliest_class():
    draw = np.random.default_rng(3)
    logits = draw.normal(0, 1.5, (4000, 4))
    y, said = (logits + draw.gumbel(size=logits.shape)).argmax(1), softmax(2.5 * logits, 1)
    (found,) = fit_recalibration([SeenRows(Labelled(said, y), 0)], 5, shift=True)
    best = minimize_scalar(lambda slope: log_loss(Decision(slope), Labelled(said, y)), (0.2, 1)).x
    assert found[:2] == pytest.approx((best, 0), abs=0.001) and best < 0.45
    assert (found.decide(found.recalibrate(said)) == said.argmax(1)).all()


@pytest.mark.parametrize(("mean", "spread"), [(-5.3, 1.2), (-4.6, 0.2)])
def test_the_default_flags_rare_positives_usefully_even_under_a_timid_model(mean, spread):
    draw = np.random.default_rng(4)
    threshold = choose_default_threshold(drawn(draw, 8000, mean, spread), 5)
    new = drawn(draw, 100_000, mean, spread).rows
    flagged = Decision(threshold=threshold).decide(new.predicted) == 1
    assert 0.05 < flagged.mean() < 0.2 and new.y[flagged].mean() > 1.3 * new.y.mean()


def test_a_small_client_that_has_seen_no_positive_does_not_flag_most_of_its_rows():
    seen = drawn(np.random.default_rng(6), 120, -5.3, 1.2)
    threshold = choose_default_threshold(
        seen._replace(rows=seen.rows._replace(y=0 * seen.rows.y)), 5
    )
    assert (seen.rows.predicted[:, 1] > threshold).mean() < 0.2


@pytest.mark.parametrize("mean", [-0.8, 0, 3])
def test_the_default_is_a_half_where_positives_are_not_rare(mean):
    assert choose_default_threshold(drawn(np.random.default_rng(5), 400, mean), 5) == 0.5


@pytest.mark.parametrize("rows", [40, 300, 3000])
def test_a_sensitivity_is_reached_on_new_rows_and_the_threshold_is_no_rows_value(rows):
    draw, found = np.random.default_rng(rows), []
    new = drawn(draw, 20_000).rows
    for _ in range(100):
        threshold = choose_sensitive_threshold(seen := drawn(draw, rows), 0.9, 5)
        assert threshold not in seen.rows.predicted
        found.append((new.predicted[new.y == 1, 1] > threshold).mean())
    assert 0.89 < np.mean(found) < 0.95
