"""Methods whose server works out which clients belong together."""

# ruff: noqa: B023 (a loss that is defined in a loop is used in that same turn)

import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm

from unalike.core.vectors import flat
from unalike.engine.plan import entry_for
from unalike.methods.pfedla import mixed

TWO, THREE, ALIKE = [0, 1] * 4, [0, 1, 2] * 3, [0] * 8
SMALL_BATCHES = {"batch_size": 20}


def groups_of(course):
    """Clients with equal models are one group. Groups are numbered as they first appear."""
    models = [tuple(flat(own.stored).tolist()) for own in course.final_models()]
    return [list(dict.fromkeys(models)).index(model) for model in models]


@pytest.mark.parametrize("name", ["ifca", "cfl", "acfl"])
@pytest.mark.parametrize(
    ("groups", "sizes", "fraction"),
    [(TWO, 40, 1.0), (THREE, 40, 1.0), (THREE, 40, 0.5), ([0, 1] * 3, [160, 20] * 3, 1.0)],
    ids=["two", "three", "sampled", "unequal"],
)
def test_it_finds_the_planted_groups(federate, planted, name, groups, sizes, fraction):
    method = {"name": name} | ({"clusters": max(groups) + 1} if name == "ifca" else {})
    settings = {"train": SMALL_BATCHES, "schedule": {"fraction": fraction}}
    course = federate(planted(groups, sizes), method, 16, **settings)
    assert groups_of(course) == groups


@pytest.mark.parametrize("name", ["cfl", "acfl"])
@pytest.mark.parametrize("sizes", [40, [160, 20] * 4], ids=["equal", "unequal"])
def test_alike_clients_are_not_split_and_so_it_is_fedavg(federate, planted, name, sizes):
    ours, plain = (
        federate(planted(ALIKE, sizes), m, 15, train=SMALL_BATCHES) for m in (name, "fedavg")
    )
    assert groups_of(ours) == ALIKE
    torch.testing.assert_close(ours.final_models()[0].stored, plain.final_models()[0].stored)


def test_cfl_splits_only_once_a_group_stalls_and_then_only_along_a_gap(federate, planted):
    assert groups_of(federate(planted(TWO), {"name": "cfl", "stall": 0.01}, 3)) == ALIKE
    assert groups_of(federate(planted(TWO), {"name": "cfl", "stall": 1.0}, 3)) == TWO
    assert groups_of(federate(planted(ALIKE), {"name": "cfl", "stall": 1.0}, 3)) == ALIKE


def test_cfl_splits_without_a_client_that_never_answers(federate, planted):
    course = federate(planted(TWO), "cfl", 8, schedule={"absent": ["c07"]})
    assert groups_of(course)[:7] == TWO[:7]


def test_acfl_moves_a_client_whose_labels_change(federate, planted):
    course = federate(planted(TWO), "acfl", 6, train=SMALL_BATCHES)
    own = course.runtime.rows.y[course.runtime.rows.span(7, "train")]
    own.copy_((own - 1) % 3)
    assert groups_of(course.run(9)) == [*TWO[:7], 0]


def test_ifca_restarts_a_model_that_nobody_chooses(federate, planted):
    course = federate(planted([0]), "ifca", 5)
    model = course.server["model"]
    gap = model["0.head.weight"] - model["1.head.weight"]
    assert 0 < gap.norm() < 0.1 * model["0.head.weight"].norm()


def test_fedamp_pulls_each_client_toward_the_models_near_its_own(paper):
    models = clouds = torch.stack([paper.start] * 3)
    for _ in range(paper.ROUNDS):
        models = torch.stack(
            [
                paper.train(u, rows, lambda v, x, y: paper.loss(v, x, y) + (v - u) @ (v - u) / 4)
                for u, rows in zip(clouds, paper.rows)
            ]
        )
        squares = (models[:, None] - models).square().sum(2)
        attention = (
            (-squares / squares[[0, 0, 1], [1, 2, 2]].median() / 0.7).exp().fill_diagonal_(0)
        )
        clouds = 0.3 * models + 0.7 * (attention / attention.sum(1, keepdim=True)) @ models
    method = {"name": "fedamp", "mu": 0.5, "own": 0.3, "sigma": 0.7}
    paper.agrees(paper.run(method), list(models))


def test_fedfomo_moves_toward_the_peers_that_lower_its_loss(paper):
    # Two clients are near enough alike for one's model to help the other.
    (x, y), models, moves = paper.rows[0], [paper.start] * 3, 0
    paper.rows[1] = x.flip(0)[:17], y.flip(0)[:17]
    paper.data["b"]["train"] = tuple(column.numpy() for column in paper.rows[1])
    for _ in range(paper.ROUNDS):
        trained = []
        for w, (x, y) in zip(models, paper.rows):
            held = torch.arange(len(y)) % 5 == 4
            gains = torch.stack(
                [
                    (paper.loss(w, x[held], y[held]) - paper.loss(v, x[held], y[held])).relu()
                    / (v - w).norm().clamp(min=1e-12)
                    for v in models
                ]
            )
            if gains.any():
                w, moves = w + gains / gains.sum() @ (torch.stack(models) - w), moves + 1
            trained.append(paper.train(w, (x[~held], y[~held])))
        models = trained
    assert moves
    paper.agrees(paper.run("fedfomo"), models)


def test_fedfomo_learns_which_peers_to_forward_and_declares_that_it_does(federate, planted):
    course = federate(planted(TWO), {"name": "fedfomo", "peers": 2, "explore": 0.0}, 10)
    peers = course.server["each"]["peers"]
    assert (peers % 2 == torch.tensor(TWO)[:, None]).double().mean() > 0.85
    assert "forwards to peers" in entry_for("fedfomo", {}).describe()["sends"]


def test_pfedla_learns_to_weigh_its_own_group_in_every_layer(federate, planted):
    course = federate(planted(TWO), "pfedla", 12, model="mlp-8", train=SMALL_BATCHES)
    each, like = course.server["each"], course.coordinator.layouts[0].initial
    # With the second group's models all ones and the rest zeros, the mixture is its share.
    marks = torch.tensor(TWO).double()[:, None].expand_as(each["models"])
    for number, group in enumerate(TWO):
        hyper = {key: each[f"hyper.{key}"][number] for key in ("embedding", "hidden", "output")}
        shares = mixed(hyper, marks, like)
        assert (shares - group).abs().max() < 0.45 and (shares - group).abs().min() < 0.25
        assert len(shares.round(decimals=9).unique()) == 2


def test_mocha_ends_where_its_objective_is_flat_and_finds_how_clients_relate(federate):
    draw, signs, mu = np.random.default_rng(0), [1, 1, -1, -1], 0.3
    xs = draw.normal(size=(4, 20, 5))
    data = {
        str(k): {"train": (x, sign * x.sum(1) + draw.normal(size=20))}
        for k, (x, sign) in enumerate(zip(xs, signs))
    }
    course = federate(
        data, {"name": "mocha", "mu": mu, "own": 0.3}, 70, train={"lr": 0.3, "epochs": 3}
    )
    stored = [own.stored for own in course.final_models()]
    w = np.stack([np.r_[own["head.weight"][0], own["head.bias"]] for own in stored])
    root = sqrtm(w @ w.T).real
    omega = 0.7 * 4 * root / root.trace() + 0.3 * np.eye(4)
    x, y = np.concatenate([xs, np.ones((4, 20, 1))], 2), course.runtime.rows.y.view(4, 20).numpy()
    slopes = np.stack([own.T @ (own @ v - aim) / 20 for own, v, aim in zip(x, w, y)])
    assert abs(slopes).max() > 0.02
    np.testing.assert_allclose(slopes, -mu * np.linalg.solve(omega, w), atol=1e-3)
    assert (omega * np.outer(signs, signs) > 0.4).all()
