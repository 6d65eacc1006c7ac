import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from statsmodels.duration.hazard_regression import PHReg

from unalike.core.errors import InputError
from unalike.core.metrics import metric_for, metrics_of
from unalike.core.outcomes import outcomes_of, pack_outcomes
from unalike.core.risk_sets import count_concordant, expected_events, partial_losses
from unalike.core.task import Task

SURVIVAL, COUNT = Task((1,), None, outcome="survival"), Task((1,), None, outcome="count", rate=0.3)


def follow(rng, rows, weighted=True):
    """Scores and outcomes, both with many ties."""
    scores = rng.normal(size=rows).round(1)
    time, seen = np.ceil(5 * rng.exponential(np.exp(-scores))), rng.random(rows) < 0.7
    return scores, pack_outcomes(time, rng.uniform(0.2, 3, rows) if weighted else None, None, seen)


@pytest.mark.parametrize("rows", [1, 2, 7, 60, 300])
def test_concordant_pairs_are_those_that_trying_every_pair_finds(rows):
    scores, y = follow(np.random.default_rng(rows), rows)
    time, weight, _, event = outcomes_of(y)
    first = (time[:, None] < time) | ((time[:, None] == time) & (event == 0))
    pairs = first * np.outer(weight * event, weight)
    right = pairs * (np.sign(scores[:, None] - scores) + 1) / 2
    for found, each in zip(count_concordant(scores, outcomes_of(y)), (right, pairs)):
        assert found == pytest.approx(each.sum(0) + each.sum(1), abs=1e-9)


def test_concordance_is_undefined_without_an_event():
    y = pack_outcomes([1, 2, 3], event=[0, 0, 0])
    assert metric_for(None, SURVIVAL).score(np.arange(3.0), y) is None


def test_the_terms_of_concordance_vary_as_the_jackknife_says():
    scores, y = follow(np.random.default_rng(0), 150)
    metric = metric_for(None, SURVIVAL)
    without = [metric.score(np.delete(scores, i), np.delete(y, i, 0)) for i in range(len(y))]
    variance = sum(own.var(ddof=1) / len(own) for own in metric.terms(scores, y))
    assert variance == pytest.approx((len(y) - 1) * np.var(without), rel=0.1)


def test_the_partial_likelihood_and_its_gradient_are_those_of_statsmodels():
    rng = np.random.default_rng(1)
    (x, y), strata = follow(rng, 80, weighted=False), rng.integers(3, size=80)
    found, slope = outcomes_of(y), np.array([0.7])
    model = PHReg(found.target, x[:, None], found.event, strata=strata, ties="breslow")
    assert partial_losses(0.7 * x, found, strata).sum() == pytest.approx(-model.loglike(slope))
    expected = expected_events(0.7 * x, found, strata)
    assert x @ (found.event - expected) == pytest.approx(model.score(slope)[0])


def test_a_networks_loss_is_the_partial_likelihood_or_half_the_deviance():
    scores, y = follow(np.random.default_rng(2), 50)
    found, tensors = outcomes_of(y), (torch.tensor(scores), torch.tensor(y))
    assert SURVIVAL.loss(*tensors).numpy() == pytest.approx(
        found.weight * partial_losses(scores, found), abs=1e-9
    )
    deviance = reference.mean_poisson_deviance(
        found.target, 0.3 * np.exp(scores), sample_weight=found.weight
    )
    assert 2 * float(COUNT.loss(*tensors).sum()) / found.weight.sum() == pytest.approx(deviance)


@pytest.mark.parametrize(
    "task",
    [
        SURVIVAL,
        Task((1,), None, outcome="count", rate=2.0, mean_count=4.0, mean_weight=1.5),
        Task((1,), None, mean_weight=1.5),
        Task((1,), 3, (1.0, 2.0, 0.5), mean_weight=1.5),
    ],
    ids=lambda task: task.kind,
)
def test_the_slope_is_the_gradient_of_the_loss(task):
    rng = np.random.default_rng(3)
    y = pack_outcomes(rng.integers(3, size=30), *rng.uniform(0.5, 2, (2, 30)), rng.random(30) < 0.6)
    scores = torch.tensor(rng.normal(size=(30, task.outputs)), requires_grad=True)
    (expected,) = torch.autograd.grad(task.loss(scores, torch.tensor(y)).sum(), scores)
    assert torch.allclose(task.slope(scores.detach(), torch.tensor(y)), expected)


def test_weighted_scores_are_those_of_scikit_learn():
    rng = np.random.default_rng(4)
    chance, weight, exposure = rng.random(200).round(1), *rng.uniform(0.1, 5, (2, 200))
    label, count = 1 * (rng.random(200) < chance), rng.poisson(exposure)
    chance, rate = chance.clip(0.01, 0.99), chance + 0.5
    classes = np.c_[1 - chance, chance], pack_outcomes(label, weight), Task((1,), 2, mean_weight=1)
    counts = rate, pack_outcomes(count, weight, exposure), COUNT
    for (predicted, y, task), name, score, arguments in [
        (classes, "auc", reference.roc_auc_score, (label, chance)),
        (classes, "log-loss", reference.log_loss, (label, chance)),
        (classes, "accuracy", reference.accuracy_score, (label, chance > 0.5)),
        (classes, "balanced-accuracy", reference.balanced_accuracy_score, (label, chance > 0.5)),
        (classes, "f1", reference.f1_score, (label, chance > 0.5)),
        (counts, "deviance", reference.mean_poisson_deviance, (count, rate * exposure)),
        (counts, "rmse", reference.root_mean_squared_error, (count, rate * exposure)),
        (counts, "mae", reference.mean_absolute_error, (count, rate * exposure)),
    ]:
        expected = score(*arguments, sample_weight=weight)
        assert metrics_of(task)[name].score(predicted, y) == pytest.approx(expected), name


@pytest.mark.parametrize("task", [Task((1,), 2, mean_weight=1), Task((1,), 3, mean_weight=1)])
def test_equal_weights_change_no_term(task):
    rng = np.random.default_rng(5)
    predicted, y = rng.dirichlet(np.ones(task.classes), 60), rng.integers(task.classes, size=60)
    for metric in metrics_of(task).values():
        weighted = metric.terms(predicted, pack_outcomes(y, np.full(60, 1000)))
        assert np.concatenate(weighted) == pytest.approx(np.concatenate(metric.terms(predicted, y)))


def test_each_task_has_its_own_metric():
    assert [metric_for(None, task).name for task in (COUNT, SURVIVAL)] == [
        "deviance",
        "concordance",
    ]
    with pytest.raises(InputError, match=r'cannot score times to an event. Use "concordance"'):
        metric_for("rmse", SURVIVAL)
