import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from unalike.core.precision_recall import precision_terms


@pytest.mark.parametrize("seed", range(8))
def test_it_is_scikit_learns_average_precision_and_its_terms_are_the_derivatives(seed):
    draw = np.random.default_rng(seed)
    chances = draw.random(40).round(1 + seed % 3)
    y, weights = 1 * (draw.random(40) < chances), draw.uniform(0.5, 2, 40) ** (seed % 2)
    predicted = np.c_[1 - chances, chances]
    positives, others = precision_terms(predicted, y, weights)
    score = average_precision_score(y, chances, sample_weight=weights)
    assert positives.mean() == pytest.approx(score, abs=1e-12)
    nudged = [precision_terms(predicted, y, weights * (1 + 1e-6 * own))[0] for own in np.eye(40)]
    slopes = (np.mean(nudged, 1) - score) / 1e-6
    for terms, own in ((positives, slopes[y == 1]), (others, slopes[y == 0])):
        assert (terms - score) / len(terms) == pytest.approx(own - own.mean(), abs=1e-6)


def test_it_is_undefined_on_one_class():
    assert precision_terms(np.eye(2), np.ones(2)) == precision_terms(np.eye(2), np.zeros(2)) == []
