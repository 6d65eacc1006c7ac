"""Secure randomness has no seed, so each bound here fails by chance less than once in 1e9 runs."""

import random

import numpy as np
import pytest
import torch
from scipy import stats

from unalike.aggregation.privacy import gaussian, poisson_sample


def test_noise_is_normal_with_the_given_spread_and_never_repeats():
    noise = gaussian((400, 500), 3.0)
    assert noise.shape == (400, 500) and noise.dtype == torch.float64
    values = noise.flatten().numpy() / 3
    assert stats.kstest(values, "norm").pvalue > 1e-10
    assert abs(values.var() - 1) < 7 * (2 / len(values)) ** 0.5
    assert abs(values[1:] @ values[:-1]) < 7 * len(values) ** 0.5
    assert len(np.unique(values)) > len(values) - 5


def test_odd_shapes():
    assert gaussian((), 1).shape == () and gaussian((0, 3), 1).shape == (0, 3)
    assert not gaussian((5,), 0).any()


def test_no_seed_repeats_a_draw():
    def drawn():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        return gaussian((4,), 1).tolist(), poisson_sample(500, 0.5).tolist()

    assert all(one != other for one, other in zip(drawn(), drawn()))


def test_every_subset_is_as_likely_as_independent_picks_make_it():
    subsets = [(1 << poisson_sample(3, 0.3)).sum() for _ in range(4000)]
    chances = [0.3 ** s.bit_count() * 0.7 ** (3 - s.bit_count()) for s in range(8)]
    assert stats.chisquare(np.bincount(subsets), 4000 * np.array(chances)).pvalue > 1e-11


def test_a_large_samples_size_is_binomial():
    samples = [poisson_sample(10_000, 0.1) for _ in range(400)]
    assert all(s.dtype == np.int64 and (np.diff(s) > 0).all() and s[-1] < 10_000 for s in samples)
    scores = (np.array([len(sample) for sample in samples]) - 1000) / 30
    assert abs(scores.mean()) < 7 / 20 and 0.55 < scores.var() < 1.6
    assert scores.max() > 1


def test_the_ends_of_the_range():
    assert poisson_sample(3, 1).tolist() == [0, 1, 2]
    assert not any(len(poisson_sample(*case)) for case in [(3, 0), (0, 0.5), (3, 1e-300)])
    with pytest.raises(ValueError, match="not a chance"):
        poisson_sample(3, float("nan"))
