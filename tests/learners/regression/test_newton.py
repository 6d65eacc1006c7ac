import numpy as np
import pytest

from unalike.learners.regression import newton
from unalike.learners.regression.newton import Derivatives, Objective, minimise


def hyperbola(theta, last):
    """From beyond 1, Newton's full steps move away from its minimum."""
    root = np.sqrt(1 + theta**2)
    return Derivatives(root.sum(), theta / root, np.diag(root**-3))


def test_a_step_that_overshoots_is_cut_back():
    solution = minimise(Objective(hyperbola, np.zeros(1), 1, 1), np.array([4.0]))
    assert solution.converged and solution.theta == pytest.approx([0], abs=1e-9)


def test_running_out_of_steps_is_no_convergence(monkeypatch):
    monkeypatch.setattr(newton, "MOST_STEPS", 3)
    assert not minimise(Objective(hyperbola, np.zeros(1), 1, 1), np.array([4.0])).converged


def test_the_later_of_collinear_columns_are_found_with_their_partners():
    draw = np.random.default_rng(0)
    for _ in range(50):
        x = draw.normal(size=(40, 6)) * 10.0 ** draw.integers(-1, 2, 6)
        *parts, whole = np.sort(draw.choice(6, 3, replace=False))
        x[:, whole] = x[:, parts] @ draw.uniform(1, 2, 2)
        free = newton.find_free(x.T @ x, 40)
        assert np.flatnonzero(~free).tolist() == [whole]
        assert np.flatnonzero(newton.find_partners(x.T @ x, free)).tolist() == parts
