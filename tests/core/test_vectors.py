import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from unalike.core.vectors import cosines, flat, minimise_on_simplex, prefixed, unflat, within
from unalike.methods.base.tailoring import group_means


def test_a_vector_does_not_depend_on_the_order_of_names_and_comes_back_whole():
    tensors = {"b": torch.arange(6.0).view(2, 3), "a": torch.tensor(7.0).double()}
    assert torch.equal(flat(tensors), flat(dict(reversed(tensors.items()))))
    torch.testing.assert_close(unflat(flat(tensors), tensors), tensors)


def test_one_prefix_is_not_taken_for_a_longer_one():
    assert within(1, prefixed(1, {"w": 1}) | prefixed(10, {"w": 10})) == {"w": 1}


def test_a_row_of_zeros_is_at_right_angles_to_all():
    found = cosines(torch.tensor([[2.0, 0], [-1, 0], [0, 0]]))
    assert found.tolist() == [[1, -1, 0], [-1, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
@pytest.mark.parametrize(("rank", "low", "high"), [(8, 0.0, 1.0), (2, 0.0, 1.0), (8, 0.15, 0.25)])
def test_the_least_on_a_simplex_is_what_another_solver_finds(scale, rank, low, high):
    rows = np.random.default_rng(0).normal(1, 1, size=(5, rank))
    gram, adding = rows @ rows.T, {"type": "eq", "fun": lambda w: w.sum() - 1}
    theirs = minimize(
        lambda w: w @ gram @ w,
        np.full(5, 0.2),
        bounds=[(low, high)] * 5,
        constraints=adding,
        tol=1e-14,
    )
    ours = minimise_on_simplex(torch.from_numpy(gram * scale), low, high).numpy()
    assert ours.sum() == pytest.approx(1) and low - 1e-6 <= ours.min() <= ours.max() <= high + 1e-6
    assert ours @ gram @ ours == pytest.approx(theirs.fun, abs=1e-6)


def test_any_weights_will_do_where_all_vectors_are_zero():
    assert minimise_on_simplex(torch.zeros(3, 3)).sum() == pytest.approx(1)


def test_a_group_takes_the_mean_of_those_who_answered_or_else_stays():
    models, groups = torch.tensor([[1.0], [5], [9], [2], [3]]), torch.tensor([0, 0, 0, 1, 1])
    means = group_means(models, groups, torch.tensor([3.0, 1, 0, 0, 0]))
    assert means.flatten().tolist() == [2, 2, 2, 2, 3]
