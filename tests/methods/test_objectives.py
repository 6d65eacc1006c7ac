"""Methods that aim at something else than the clients' mean loss."""

# ruff: noqa: B023 (a loss that is defined in a loop is used in that same turn)

import itertools

import numpy as np
import pytest
import torch
from scipy.optimize import minimize

import unalike


@pytest.fixture
def losses(federate):
    """Each client's loss under a constant prediction, where one small client wants another."""

    def losses(method, rounds=40, lr=0.5, **settings):
        aims = {"a": (40, -0.5), "b": (40, 0.0), "c": (30, 0.5), "d": (10, 3.0)}
        data = {n: {"train": (np.zeros((k, 1)), np.full(k, y))} for n, (k, y) in aims.items()}
        settings |= {"data": {"task": "regression"}, "train": {"lr": lr}}
        course = federate(data, method, rounds, **settings)
        rows, bias = course.runtime.rows, course.server["model"]["head.bias"]
        return ((bias - rows.y[rows.bounds[0, :4]]) ** 2 / 2).numpy()

    return losses


def test_qffl_lifts_the_worst_client_and_more_so_at_a_higher_q(losses):
    worst = [losses({"name": "qffl", "q": q}, 15).max() for q in (0.0, 1.0, 5.0)]
    assert worst[0] == pytest.approx(losses("fedavg", 15).max())
    assert worst[0] > 1.5 * worst[1] > 1.8 * worst[2]


def test_qffl_is_q_fedavg(paper):
    q, w, lipschitz = 2.0, paper.start, 1 / (paper.LR * paper.EPOCHS)
    for _ in range(paper.ROUNDS):
        f = torch.stack([paper.loss(w, *rows) for rows in paper.rows])
        dw = -lipschitz * paper.updates(w)
        h = q * f ** (q - 1) * dw.square().sum(1) + lipschitz * f**q
        w = w - (paper.shares * f**q) @ dw / (paper.shares @ h)
    paper.agrees(paper.run({"name": "qffl", "q": q}), w)


def test_afl_ends_where_the_two_extreme_clients_lose_alike(losses):
    a, b, c, d = losses({"name": "afl", "weight_lr": 0.1}, 60)
    assert a == pytest.approx(d, rel=0.02) and max(b, c) < a


def test_afl_with_groups_evens_out_the_groups_mean_losses(losses):
    *others, d = losses({"name": "afl", "groups": {"west": ["a", "b", "c"]}})
    assert np.average(others, weights=[40, 40, 30]) == pytest.approx(d, rel=0.02)


def test_afl_with_a_limit_gives_way_only_as_far_as_the_limit(losses):
    usual = losses("fedavg", 15)
    assert usual.max() > 4
    assert losses({"name": "afl", "limit": 3.0}).max() == pytest.approx(3, rel=0.02)
    assert losses({"name": "afl", "limit": 9.0}, 15) == pytest.approx(usual)


def test_afl_lifts_the_worst_client_under_sampling(losses):
    settings = {"rounds": 80, "lr": 0.15, "schedule": {"fraction": 0.5}}
    assert losses("afl", **settings).max() < 0.8 * losses("fedavg", **settings).max()


def test_afl_heeds_the_say_of_a_client_that_sampling_leaves_alone(paper):
    course = paper.run({"name": "afl", "weight_lr": 0.5}, 8, schedule={"fraction": 0.3})
    says = [float(each.down["say"]["factor"]) for each in course.calls]
    assert any(0 < say < 0.9 for say in says[:-1])
    for say, (each, later) in zip(says, itertools.pairwise(course.calls)):
        step = later.down["model"]["head.bias"] - each.down["model"]["head.bias"]
        # The reply is already the update times the say.
        torch.testing.assert_close(step, each.up["update"]["head.bias"] / max(say, 1))


@pytest.mark.parametrize(
    ("groups", "reason"),
    [({"x": ["a"], "y": ["a"]}, '"a" twice'), ({"x": ["z"]}, 'no client is "z"')],
)
def test_afl_refuses_groups_that_are_not_of_clients(losses, groups, reason):
    with pytest.raises(unalike.InputError, match=reason):
        losses({"name": "afl", "groups": groups})


def test_pcgrad_projects_each_update_off_the_others_in_some_order(paper):
    x, y = paper.rows[0]
    for k, own in enumerate(paper.data.values()):
        paper.rows[k] = x[k:], (y[k:] + k) % 3
        own["train"] = tuple(column.numpy() for column in paper.rows[k])
    updates = paper.updates(paper.start)
    assert (updates @ updates.T < 0).any()

    def projected(i, order):
        g = updates[i]
        for other in updates[[j for j in range(3) if j != i][::order]]:
            g = g - (g @ other).clamp(max=0) / (other @ other) * other
        return g

    model = paper.run("pcgrad", 1).server["model"]
    step = torch.cat([tensor.flatten() for tensor in model.values()]) - paper.start
    possible = [
        paper.mean(itertools.starmap(projected, enumerate(orders)))
        for orders in itertools.product((1, -1), repeat=3)
    ]
    assert any(torch.allclose(step, each) for each in possible)


@pytest.mark.parametrize("epsilon", [0.05, 1.0])
def test_fedmgda_takes_the_shortest_mixture_of_unit_updates(paper, epsilon):
    w, usual = paper.start, paper.shares.numpy()
    bounds = list(zip((usual - epsilon).clip(0), usual + epsilon))
    simplex = {"bounds": bounds, "constraints": {"type": "eq", "fun": lambda a: a.sum() - 1}}
    for _ in range(paper.ROUNDS):
        updates = paper.updates(w)
        units = (updates / updates.norm(dim=1, keepdim=True)).numpy()
        mix = minimize(lambda a: np.square(a @ units).sum(), usual, tol=1e-15, **simplex).x
        w = w + torch.from_numpy(mix @ units) * updates.norm(dim=1).median()
    paper.agrees(paper.run({"name": "fedmgda", "epsilon": epsilon}), w)
