"""Methods with one model for all, which differ in how a client or the server steps."""

# ruff: noqa: B023 (a loss that is defined in a loop is used in that same turn)

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity, cross_entropy

from unalike.methods.fedlama import FedLama


@pytest.fixture
def from_optimum(federate):
    """The gradient where a method ends, of least squares over clients with unlike answers."""

    def from_optimum(method, rounds, fraction=1.0, **train):
        draw, clients = np.random.default_rng(0), {}
        for name, size in zip("abcd", (8, 12, 30, 10)):
            x = draw.normal(size=(size, 2)) * draw.uniform(0.7, 1.4, 2)
            y = x @ draw.normal(size=2) + draw.normal()
            clients[name] = {"train": (x, y)}
        settings = {"data": {"task": "regression"}, "schedule": {"fraction": fraction}}
        course = federate(clients, method, rounds, train=train, **settings)
        x, y = course.runtime.rows.x, course.runtime.rows.y
        model = course.server["model"]
        residual = x @ model["head.weight"][0] + model["head.bias"] - y
        return float(torch.cat([residual @ x, residual.sum()[None]]).norm() / len(y))

    return from_optimum


@pytest.mark.parametrize("momentum", [0.0, 0.6])
def test_fednova_removes_the_bias_of_unequal_steps(federate, momentum):
    """With no features, the optimum is the mean target, which is 0 once standardised."""
    sizes = {"a": (4, 3.0), "b": (8, 0.0), "c": (32, -1.0)}
    data = {n: {"train": (np.zeros((k, 1)), np.full(k, y))} for n, (k, y) in sizes.items()}
    train = {"lr": 0.002 * (1 - momentum), "batch_size": 4, "momentum": momentum}

    def bias(name):
        method = {"name": name, "server_lr": 40.0}
        course = federate(data, method, 14, train=train, data={"task": "regression"})
        return abs(float(course.server["model"]["head.bias"]))

    assert bias("fednova") < 0.01 < 0.3 < bias("fedavg")


def test_fednova_with_equal_steps_is_fedavg(paper):
    w = paper.start
    for _ in range(paper.ROUNDS):
        w = w + paper.shares @ paper.updates(w)
    paper.agrees(paper.run("fednova"), w)


@pytest.mark.parametrize("fraction", [1.0, 0.5])
def test_feddyn_reaches_a_quadratics_optimum_and_fedprox_does_not(from_optimum, fraction):
    settings = {"rounds": 50, "fraction": fraction, "lr": 0.3, "epochs": 5}
    assert from_optimum({"name": "feddyn", "alpha": 0.7}, **settings) < 1e-3
    assert from_optimum({"name": "fedprox", "mu": 0.7}, **settings | {"rounds": 20}) > 1e-2


def test_feddyn_is_its_algorithm(paper):
    alpha, w = 0.4, paper.start
    h, linear = 0, [0 * w for _ in paper.rows]
    for _ in range(paper.ROUNDS):
        thetas = []
        for k, rows in enumerate(paper.rows):

            def risk(v, x, y):
                return paper.loss(v, x, y) - linear[k] @ v + alpha / 2 * (v - w).square().sum()

            thetas.append(paper.train(w, rows, risk))
            linear[k] = linear[k] - alpha * (thetas[k] - w)
        h = h - alpha * (paper.mean(thetas) - w)
        w = paper.mean(thetas) - h / alpha
    paper.agrees(paper.run({"name": "feddyn", "alpha": alpha}), w)


def test_fedpvr_corrects_the_last_layer_alone(paper):
    w = paper.start
    c, own = 0 * w, [0 * w for _ in paper.rows]
    for _ in range(paper.ROUNDS):
        ys = []
        for k, rows in enumerate(paper.rows):
            ys.append(paper.train(w, rows, lambda v, x, y: paper.loss(v, x, y) + (c - own[k]) @ v))
            own[k] = own[k] - c + paper.head * (w - ys[k]) / (paper.EPOCHS * paper.LR)
        w, c = paper.mean(ys), paper.mean(own)
    paper.agrees(paper.run("fedpvr"), w)


def test_adaptive_fedprox_pulls_by_the_share_of_the_updates_that_cancels(paper):
    w, drift = paper.start, 0.0

    def near(v, x, y):
        return paper.loss(v, x, y) + 0.1 * drift / 2 * (v - w).square().sum()

    for _ in range(paper.ROUNDS):
        updates = torch.stack([paper.train(w, rows, near) - w for rows in paper.rows])
        step = paper.shares @ updates
        spread = paper.shares @ (updates - step).square().sum(1)
        w, drift = w + step, (drift + spread / (spread + step @ step)) / 2
    paper.agrees(paper.run({"name": "fedprox", "mu": "adaptive"}), w)


def test_moon_contrasts_with_the_previous_model_which_survives_evaluation(paper):
    w, previous = paper.start, [paper.start] * 3
    for _ in range(paper.ROUNDS):
        for k, rows in enumerate(paper.rows):

            def contrastive(v, x, y):
                z = paper.features(v, x)
                near, far = (cosine_similarity(z, paper.features(m, x)) for m in (w, previous[k]))
                logits = torch.stack([near, far], 1) / 0.4
                return paper.loss(v, x, y) + 2 * cross_entropy(logits, 0 * y)

            previous[k] = paper.train(w, rows, contrastive)
        w = paper.mean(previous)
    paper.data = {name: own | {"validation": own["test"]} for name, own in paper.data.items()}
    method = {"name": "moon", "mu": 2.0, "temperature": 0.4}
    paper.agrees(paper.run(method, schedule={"evaluate_every": 1}), w)


@pytest.mark.parametrize("name", ["fedavgm", "fedadam", "fedyogi", "fedadagrad"])
def test_a_server_optimizer_is_its_formula(paper, name):
    w, m, v, tau = paper.start, 0, 0.01**2, 0.01
    for _ in range(paper.ROUNDS + 1):
        delta = paper.shares @ paper.updates(w)
        if name == "fedavgm":
            m = 0.6 * m + delta
            w = w + 0.2 * m
            continue
        m = 0.6 * m + 0.4 * delta
        v = {
            "fedadagrad": v + delta**2,
            "fedyogi": v - 0.2 * delta**2 * torch.sign(v - delta**2),
            "fedadam": 0.8 * v + 0.2 * delta**2,
        }[name]
        w = w + 0.2 * m / (v.sqrt() + tau)
    options = {"fedavgm": {}, "fedadagrad": {"tau": tau}}.get(name, {"tau": tau, "beta2": 0.8})
    method = {"name": name, "server_lr": 0.2, "server_momentum": 0.6} | options
    paper.agrees(paper.run(method, paper.ROUNDS + 1), w)


def test_buffers_bypass_the_servers_optimizer(federate, clouds):
    ours, plain = (federate(clouds(), m, 1, model="mlp-bn").server for m in ("fedadam", "fedavg"))
    for name, tensor in plain["model"].items():
        # A bias under BatchNorm has no gradient.
        if not name.endswith("bias"):
            assert torch.equal(ours["model"][name], tensor) != name.endswith("weight")


def test_fedlama_lets_the_layers_that_wait_run_on_at_each_client(paper):
    course = paper.run({"name": "fedlama", "interval": 3}, rounds=6)
    sent = [{name[0] for name in each.up["update"]} for each in course.calls[::3]]
    assert sent[:3] == [{"0", "h"}] * 3 == [sent[5]] * 3 and sent[3] == sent[4] != sent[5]
    due = paper.head * ("h" in sent[3]) + paper.body * ("0" in sent[3])
    models = [paper.start] * 3
    for mask in (1, 1, 1, due, due, 1):
        models = [paper.train(w, rows) for w, rows in zip(models, paper.rows)]
        models = [w + mask * (paper.mean(models) - w) for w in models]
    paper.agrees(course, models)


def test_fedlama_lets_wait_the_layers_that_differ_least_for_their_size():
    sizes, spreads = {"a.w": 10, "b.w": 1000, "c.w": 100}, {"a.w": 5, "b.w": 10, "c.w": 8}
    update = {name: torch.full((size,), 0.1) for name, size in sizes.items()}
    update["c.w"] *= 0
    lengths = {name: update[name].square().sum() + spreads[name] for name in sizes}
    assert FedLama(interval=2)._may_wait(update, lengths, {}).keys() == {"b.w"}


@pytest.mark.parametrize("momentum", [0.0, 0.6])
def test_fednova_divides_by_the_steps_as_a_pull_discounts_them(paper, momentum):
    mu, steps, w = 0.5, 4, paper.start

    def travel(loss, start, pull):
        v = start.clone().requires_grad_()
        optimizer = torch.optim.SGD([v], paper.LR, momentum)
        for _ in range(steps):
            optimizer.zero_grad()
            (loss(v) + pull / 2 * (v - start).square().sum()).backward()
            optimizer.step()
        return v.detach() - start

    pulled, free = (travel(lambda v: -v.sum(), w[:1], pull) / paper.LR for pull in (mu, 0))
    if not momentum:
        # The paper's closed form.
        assert float(pulled) == pytest.approx((1 - (1 - paper.LR * mu) ** steps) / (paper.LR * mu))
    for _ in range(paper.ROUNDS):
        updates = [travel(lambda v: paper.loss(v, *rows), w, mu) for rows in paper.rows]
        w = w + free / pulled * paper.mean(updates)
    method = {"name": "fednova", "correction": "prox", "correction_mu": mu}
    train = {"lr": paper.LR, "epochs": steps, "momentum": momentum}
    paper.agrees(paper.run(method, train=train), w)


@pytest.mark.parametrize(("lr", "epochs", "alpha"), [(0.1, 1, 3), (0.05, 4, 1.5)])
def test_feddyns_alpha_follows_from_the_rate_and_the_steps(paper, lr, epochs, alpha):
    course = paper.run("feddyn", train={"lr": lr, "epochs": epochs})
    assert float(course.server["alpha"]["value"]) == pytest.approx(alpha, rel=0.01)


@pytest.mark.slow
def test_feddyn_holds_over_many_short_rounds(go):
    data = {"source": "digits", "partition": {"kind": "dirichlet", "clients": 100, "alpha": 0.1}}
    schedule = {"fraction": 0.1, "evaluate_every": 100}
    run = go(None, data=data, method="feddyn", rounds=200, schedule=schedule)
    last = run.lines()[-1]["validation"]
    assert last["score"] > 0.9 and last["loss"] < 0.5
