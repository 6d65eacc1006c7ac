import numpy as np
import pytest
from scipy.special import expit
from statsmodels.stats.proportion import proportion_confint

from unalike.core.metrics import METRICS
from unalike.study.evaluation.intervals import average_scores, estimate_score, score_interval
from unalike.study.evaluation.paired import Sample


def drawn(draw, name, rows):
    said = draw.normal(-1.5, 1.5, rows)
    if name == "rmse":
        return said, said + draw.normal(size=rows)
    return np.c_[expit(-said), expit(said)], 1 * (draw.random(rows) < expit(said))


@pytest.mark.parametrize("name", ["auc", "pr-auc", "accuracy", "log-loss", "rmse"])
def test_intervals_cover_the_true_score_though_each_person_has_three_rows(name):
    draw, metric, people = np.random.default_rng(0), METRICS[name], np.repeat(np.arange(100), 3)
    truth, covered = metric.score(*drawn(draw, name, 100_000)), []
    for _ in range(200):
        predicted, y = drawn(draw, name, 100)
        found = estimate_score(metric, predicted[people], Sample(y[people], people))
        low, high = score_interval(metric, found)
        covered.append(low < truth < high)
    assert 0.91 <= np.mean(covered) <= 0.99


@pytest.mark.parametrize("name", ["auc", "f1", "rmse"])
def test_independent_rows_are_people_of_one_row(name):
    predicted, y = drawn(np.random.default_rng(1), name, 50)
    quick, full = (
        estimate_score(METRICS[name], predicted, Sample(y, p)) for p in (None, np.r_[:50])
    )
    assert (quick.variance, quick.degrees) == pytest.approx((full.variance, full.degrees))


@pytest.mark.parametrize("right", [0, 310, 400])
def test_that_of_an_accuracy_is_wilsons(right):
    metric, y = METRICS["accuracy"], 1 * (np.arange(400) < right)
    found = score_interval(metric, estimate_score(metric, np.eye(2)[[1] * 400], Sample(y)))
    assert found == pytest.approx(proportion_confint(right, 400, method="wilson"), abs=3e-4)


def test_a_client_with_one_positive_has_no_interval_and_widens_that_of_all():
    metric, (predicted, y) = METRICS["auc"], drawn(np.random.default_rng(2), "auc", 200)
    lone, usual = (estimate_score(metric, predicted, Sample(own)) for own in (np.eye(200)[0], y))
    assert score_interval(metric, lone) is None
    assert average_scores(metric, [lone, usual], [200, 200]).variance > usual.variance


def test_the_auc_of_many_clients_with_few_positives_is_covered_and_says_something():
    draw, metric, sizes = np.random.default_rng(3), METRICS["auc"], [30, 15, 10, 10, 8, 8, 6, 6]
    truth, found = metric.score(*drawn(draw, "auc", 100_000)), []
    for _ in range(200):
        clients = [drawn(draw, "auc", rows) for rows in sizes]
        each = [estimate_score(metric, predicted, Sample(y)) for predicted, y in clients]
        found.append(score_interval(metric, average_scores(metric, each, sizes)))
    low, high = np.transpose(found)
    assert ((low < truth) & (truth < high)).mean() >= 0.93 and (high - low).max() < 0.5
