import numpy as np
import pytest
import statsmodels.api as sm
import torch

from unalike.core.outcomes import outcomes_of, pack_outcomes
from unalike.core.risk_sets import expected_events, partial_losses
from unalike.core.task import Task
from unalike.learners import linear
from unalike.learners.trees.binning import ONE
from unalike.learners.trees.gradients import gradients, read_targets

TASKS = [
    Task((2,), None, outcome="survival"),
    Task((2,), None, outcome="count", rate=0.5, mean_weight=1.0),
    Task((2,), None, mean_weight=1.0),
    Task((2,), 2, mean_weight=1.0),
]


def draw_rows(task, rows):
    rng = np.random.default_rng(0)
    x, (weight, exposure) = rng.normal(size=(rows, 2)), rng.uniform(0.1, 2, (2, rows))
    effect = x @ [0.6, -0.3]
    if task.outcome == "survival":
        time = np.ceil(20 * rng.exponential(np.exp(-effect)))
        return x, pack_outcomes(time, event=rng.random(rows) < 0.7)
    if task.outcome:
        return x, pack_outcomes(rng.poisson(exposure * np.exp(effect)), weight, exposure)
    noisy = effect + rng.logistic(size=rows)
    return x, pack_outcomes(noisy > 0 if task.classes else noisy, weight)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.kind)
def test_a_linear_model_with_hardly_a_penalty_is_that_of_statsmodels(task):
    (x, y), strata = draw_rows(task, 600), np.arange(600) % 3
    weight, bias = next(linear._fit_path(task, linear._Rows(x, y, strata), 6))
    target, by_row, exposure, event = outcomes_of(y)
    if task.outcome == "survival":
        expected = sm.PHReg(target, x, event, strata=strata).fit().params
        assert weight[0] == pytest.approx(expected, abs=0.005)
        return
    family = {"count": "Poisson", "regression": "Gaussian", "classification": "Binomial"}[task.kind]
    offset = np.log(exposure * task.rate)
    model = sm.GLM(
        target, sm.add_constant(x), getattr(sm.families, family)(), offset, var_weights=by_row
    )
    found = np.c_[bias, weight]
    found = found[1] - found[0] if task.classes else found[0]
    assert found == pytest.approx(model.fit().params, abs=0.01)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.kind)
def test_trees_follow_the_gradient_that_networks_do(task):
    (x, y), sums = draw_rows(task, 50), np.empty((1, 50, 3), np.int64)
    scores = x[:, :1].copy()
    gradients(scores, read_targets(task, y), np.ones(50, np.int64), sums)
    expected = task.slope(task.scores(torch.tensor(scores)), torch.tensor(y))[:, -1]
    assert sums[0, :, 0] / ONE == pytest.approx(expected.numpy(), abs=1e-5)


def test_a_trees_risk_sets_hold_neither_other_clients_nor_held_out_rows():
    (x, y), sums = draw_rows(TASKS[0], 90), np.empty((1, 90, 3), np.int64)
    strata, kept = np.arange(90) % 3, np.arange(90) % 4 > 0
    loss = gradients(x[:, :1].copy(), read_targets(TASKS[0], y, strata), 1 * kept, sums)
    own = x[kept, 0], outcomes_of(y[kept]), strata[kept]
    assert loss == pytest.approx(partial_losses(*own).sum())
    assert sums[0, kept, 0] / ONE == pytest.approx(expected_events(*own) - own[1].event, abs=1e-5)
