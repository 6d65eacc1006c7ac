import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from unalike.auditing.inference_attacks import auc, infer_membership, least_share, most_share


@pytest.mark.parametrize("hits", [0, 7, 40])
def test_shares_are_bounded_as_in_scipy(hits):
    ours = [float(bound(hits, 40, 0.025)) for bound in (least_share, most_share)]
    assert ours == pytest.approx(list(binomtest(hits, 40).proportion_ci(0.95, "exact")))


def test_auc_is_scikit_learns_and_its_interval_covers():
    draw = np.random.default_rng(0)
    ours, theirs = draw.integers(1, 6, 50), draw.integers(0, 5, 70)
    expected = roc_auc_score([1] * 50 + [0] * 70, np.r_[ours, theirs])
    assert auc(ours, theirs, 0.05)[0] == pytest.approx(expected)
    intervals = [auc(*draw.normal(size=(2, 60)), 0.1)[1] for _ in range(300)]
    assert 0.85 < np.mean([low < 0.5 < high for low, high in intervals]) < 0.95


def test_the_bound_comes_close_to_a_known_epsilon_from_below():
    # Laplace noise of scale 1 on a difference of 1.5 has an epsilon of exactly that.
    fits = np.random.default_rng(0).laplace(size=(20_000, 2)) + np.array([1.5, 0])
    found = infer_membership(fits, np.zeros(len(fits), dtype=int), 0.0, 0.05)
    assert 1.3 < found["epsilon_at_least"] < 1.5
    low, high = found["advantage_interval"]
    assert low < 1 - np.exp(-0.75) < high


def test_calibration_finds_a_leak_that_easy_classes_would_hide():
    draw = np.random.default_rng(0)
    classes = draw.integers(10, size=2000)
    fits = draw.normal(size=(2000, 2)) + np.array([2, 0]) + 50 * classes[:, None]
    assert infer_membership(fits, classes, 0.0, 0.05)["auc"] > 0.88


def test_a_threshold_is_not_measured_on_the_rows_that_chose_it():
    fits = np.random.default_rng(0).normal(size=(400, 2))
    fits[:200, 0] += 9
    found = infer_membership(fits, np.zeros(400, dtype=int), 0.0, 0.05)
    assert found["advantage"] < 0.05 and found["epsilon_at_least"] == 0
