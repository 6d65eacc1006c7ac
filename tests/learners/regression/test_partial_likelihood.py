import tracemalloc

import numpy as np
import pytest
from scipy.optimize import approx_fprime
from statsmodels.duration.hazard_regression import PHReg

from unalike.core.outcomes import Outcomes
from unalike.learners.regression.partial_likelihood import RiskSets

THETA = np.array([0.4, -0.3, 0.1])


def made_up(seed, rows=60, weighted=False):
    """Most times are tied, events with censorings too, and some are 0."""
    draw = np.random.default_rng(seed)
    x = draw.normal(size=(rows, 3))
    time, event = np.floor(4 * draw.exponential(np.exp(-x @ THETA))), draw.random(rows) < 0.7
    weight = draw.uniform(0.3, 3, rows) if weighted else np.ones(rows)
    return x, Outcomes(time, weight, np.ones(rows), 1.0 * event)


def by_the_book(x, outcomes, theta, trend=0, when=lambda time: 0):
    """Efron's log likelihood, a risk set at a time. Coefficients are theta + trend * when(time)."""
    time, weight, _, event = outcomes
    total = 0.0
    for now in np.unique(time[event > 0]):
        scores, tied = x @ (theta + trend * when(now)), (time == now) & (event > 0)
        hazard, count = weight * np.exp(scores), tied.sum()
        left = hazard[time >= now].sum() - np.arange(count) / count * hazard[tied].sum()
        total += weight[tied] @ scores[tied] - weight[tied].mean() * np.log(left).sum()
    return total


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize("seed", range(3))
def test_the_likelihood_and_its_derivatives_are_statsmodels(seed, ties):
    x, outcomes = made_up(seed)
    sets = RiskSets(outcomes, ties == "efron")
    other = PHReg(outcomes.target, x, outcomes.event, ties=ties)
    gradient, information = sets.derivatives(x, x @ THETA)
    assert sets.log_likelihood(x @ THETA) == pytest.approx(other.loglike(THETA))
    assert gradient == pytest.approx(other.score(THETA))
    assert information == pytest.approx(-other.hessian(THETA))


@pytest.mark.parametrize("seed", range(3))
def test_with_weights_and_a_trend_they_are_those_of_the_textbooks_sum(seed):
    x, outcomes = made_up(seed, weighted=True)
    sets, scores = RiskSets(outcomes), x @ THETA
    assert sets.log_likelihood(scores) == pytest.approx(by_the_book(x, outcomes, THETA))
    when = dict(zip(np.sort(outcomes.target[outcomes.event > 0]), sets.ranks)).get

    def slope(trend):
        return approx_fprime(trend, lambda own: by_the_book(x, outcomes, THETA, own, when), 1e-5)

    assert sets.derivatives(x, scores, sets.ranks)[0] == pytest.approx(slope(0 * THETA), abs=1e-3)
    curvature = approx_fprime(0 * THETA, slope, 1e-3)
    assert sets.derivatives(x, scores, sets.ranks**2)[1] == pytest.approx(-curvature, abs=0.02)


@pytest.mark.parametrize("trend", [False, True])
def test_under_ties_a_residual_is_what_its_row_does_to_the_gradient(trend):
    x, outcomes = made_up(0)
    sets = RiskSets(outcomes)
    factor = sets.ranks if trend else 1.0

    def gradient(weight):
        return RiskSets(outcomes._replace(weight=weight)).derivatives(x, x @ THETA, factor)[0]

    expected = approx_fprime(outcomes.weight, gradient, 1e-6).T
    assert sets.residuals(x, x @ THETA, factor) == pytest.approx(expected, abs=1e-4)


def test_in_breslows_way_a_weight_is_so_many_copies_of_a_row():
    x, outcomes = made_up(1)
    copies = np.random.default_rng(0).integers(1, 4, len(x))
    weighted = RiskSets(outcomes._replace(weight=1.0 * copies), efron=False)
    repeated = RiskSets(Outcomes(*(own.repeat(copies) for own in outcomes)), efron=False)
    many = x.repeat(copies, 0)
    for one, other in zip(
        weighted.derivatives(x, x @ THETA), repeated.derivatives(many, many @ THETA)
    ):
        assert one == pytest.approx(other)


def test_no_event_adds_nothing_and_wild_scores_stay_finite():
    x, outcomes = made_up(0)
    empty = RiskSets(outcomes._replace(event=np.zeros(len(x))))
    assert empty.log_likelihood(x @ THETA) == 0 and not empty.residuals(x, x @ THETA).any()
    assert np.isfinite(RiskSets(outcomes).derivatives(x, -1e3 * outcomes.target)[1]).all()


def test_memory_is_a_few_copies_of_the_rows():
    draw = np.random.default_rng(0)
    x, ones = draw.normal(size=(20_000, 40)), np.ones(20_000)
    tracemalloc.start()
    sets = RiskSets(Outcomes(draw.random(len(x)), ones, ones, ones))
    sets.derivatives(x, x[:, 0]), sets.residuals(x, x[:, 0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * x.nbytes
