import numpy as np
import pytest
from sklearn import metrics

from unalike.core.metrics import METRICS


@pytest.mark.parametrize("seed", range(10))
def test_scores_equal_scikit_learns_ties_included(seed):
    draw = np.random.default_rng(seed)
    y, p = np.r_[0, 1, draw.integers(2, size=40)], draw.integers(1, 9, 42) / 9
    chances, numbers = np.c_[1 - p, p], draw.normal(size=42)
    assert METRICS["auc"].score(chances, y) == pytest.approx(metrics.roc_auc_score(y, p))
    assert METRICS["accuracy"].score(chances, y) == metrics.accuracy_score(y, p > 0.5)
    assert METRICS["log-loss"].score(chances, y) == pytest.approx(metrics.log_loss(y, p))
    assert METRICS["mae"].score(p, numbers) == pytest.approx(
        metrics.mean_absolute_error(numbers, p)
    )
    rmse = metrics.root_mean_squared_error(numbers, p)
    assert METRICS["rmse"].score(p, numbers) == pytest.approx(rmse)


def test_undefined_scores_are_none():
    assert METRICS["auc"].score(np.full((3, 2), 0.5), np.ones(3)) is None
    assert METRICS["accuracy"].score(np.full((3, 2), np.nan), np.zeros(3)) is None
    assert METRICS["rmse"].score(np.zeros(0), np.zeros(0)) is None
