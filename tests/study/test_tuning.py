import math
from types import SimpleNamespace

import numpy as np
import pytest

import unalike
from unalike.config.experiment import Experiment
from unalike.core.task import Task
from unalike.study import tuning
from unalike.study.search_spaces import search_spaces
from unalike.study.tuning import Trial

OPEN = {"model": None, "method": None, "rounds": None, "train": {"lr": None}}


@pytest.fixture
def chosen(monkeypatch):
    """What `run` chooses, where trials score as `merit` says and nothing trains."""

    def chosen(merit, unstable=lambda lr: False):
        def run_trial(space, point, _):
            tried = space.at(point)
            score = merit(tried.method.name, tried.model.name, tried.train.lr)
            return Trial(score, 0.01, 5, unstable(tried.train.lr))

        monkeypatch.setattr(tuning, "_run_trial", run_trial)
        spaces = search_spaces(Experiment(), Task((4,), 2), lambda candidate: 1)
        best = tuning.choose_settings(spaces, SimpleNamespace(validation_rows=100))
        return best.method.name, best.model.name, best.train.lr

    return chosen


@pytest.mark.parametrize("peak", [0.001, 0.03, 0.1, 1.0])
def test_it_finds_a_planted_best(chosen, peak):
    def merit(method, model, lr):
        return 10 + (method == "fedper") + (model == "mlp") - abs(math.log(lr / peak))

    assert chosen(merit) == ("fedper", "mlp", peak)


def test_a_lead_within_the_noise_does_not_displace_the_plainest(chosen):
    assert chosen(lambda method, model, lr: 0.8 + 0.009 * (model == "mlp")) == (
        "fedavg",
        "linear",
        0.1,
    )


def test_it_climbs_down_out_of_divergence(chosen):
    assert chosen(lambda method, model, lr: lr, unstable=lambda lr: lr > 0.005)[2] == 0.003


def clients(answer):
    draw, data = np.random.default_rng(0), {}
    for i in range(4):
        x = draw.normal(size=(150, 2))
        data[str(i)] = x, answer(x, i).astype(int)
    return data


@pytest.mark.slow
def test_defaults_find_that_the_answer_is_not_linear_for_the_baseline_too(go):
    run = go(
        clients(lambda x, i: x[:, 0] * x[:, 1] > 0), **OPEN | {"rounds": 25}, baselines=["alone"]
    )
    assert run.summary["weighted"] > 0.95 and run.summary["alone"] > 0.95


def test_defaults_find_that_clients_disagree(go):
    run = go(clients(lambda x, i: x[:, 0] * (-1) ** i > 0), **OPEN | {"rounds": 10})
    assert run.results["method"] != "fedavg" and run.summary["worst"] > 0.95


def test_unlike_models_get_a_method_that_allows_them(go, clouds):
    assert go(clouds(), model=["linear", "mlp"], method=None).results["method"] == "pfedes"


def test_a_method_that_splits_gets_a_model_with_a_body(go, clouds):
    assert go(clouds(), model=None, method="fedper").clients["c0"]["model"] == "mlp"


@pytest.mark.parametrize(
    ("settings", "lines"),
    [
        ({"train": {"lr": None}}, "train.lr = 0.1"),
        (OPEN, 'model.name = "linear", method.name = "fedavg", train.lr = 0.1'),
    ],
)
def test_without_validation_rows_nothing_is_guessed(go, clouds, tmp_path, settings, lines):
    with pytest.raises(unalike.InputError) as refusal:
        go(clouds(held_out=0), out=tmp_path / "out", **settings)
    assert str(refusal.value).endswith(f"as in: {lines}.") and not (tmp_path / "out").exists()


def tiny_clients(count):
    draw, keys = np.random.default_rng(0), {"schema": {"classes": ["0", "1"], "shape": [8]}}
    x = 0.2 * draw.normal(size=(count, 12, 8))
    return {str(i): (own, (own.sum(1) > 0).astype(int)) for i, own in enumerate(x)}, keys


def test_tiny_clients_tune_by_the_sum_of_their_validation_rows(go):
    data, keys = tiny_clients(30)
    settings = {"data": keys, "model": "linear", "metric": "accuracy", "rounds": 8}
    tuned, guessed = (go(data, train={"lr": lr}, **settings) for lr in (None, 0.03))
    assert max(own["rows"]["validation"] for own in tuned.clients.values()) < 5
    assert tuned.summary["weighted"] > guessed.summary["weighted"] + 0.1


def test_no_tiny_client_keeps_a_round_by_its_own_few_rows(go):
    data, keys = tiny_clients(30)
    run = go(data, data=keys, method="alone", rounds=8, train={"lr": None})
    assert run.results["training"]["validation"] and not run.results["training"]["own_rounds"]


def test_absent_clients_do_not_count_toward_the_people_in_the_sum(go):
    data, keys = tiny_clients(4)
    with pytest.raises(unalike.InputError, match="cannot be tuned"):
        go(data, data=keys, train={"lr": None}, schedule={"absent": ["0", "1"]})
