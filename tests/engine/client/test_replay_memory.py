from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from unalike.engine.client import replay_memory
from unalike.engine.client.replay_memory import ReplayMemory, alarms, detect_change


def rows(draw, count=40, shift=0.0, sign=1, numbers=False):
    x = draw.normal(size=(count, 3))
    y = sign * x[:, 0] if numbers else (sign * x[:, 0] > 0).astype(int)
    return torch.from_numpy(x + shift), torch.from_numpy(y)


def test_a_steady_stream_raises_alarms_no_more_often_than_promised():
    draw = np.random.default_rng(0)
    raised = sum(bool(detect_change(rows(draw, 15), rows(draw, 10), 0.1, draw)) for _ in range(400))
    assert 20 <= raised <= 52  # 40 are expected, with a standard deviation of 6.


@pytest.mark.parametrize("numbers", [False, True])
def test_it_tells_other_inputs_from_other_labels_for_like_inputs(numbers):
    draw = np.random.default_rng(1)
    old = rows(draw, numbers=numbers)
    found = [
        detect_change(old, rows(draw, numbers=numbers, **planted), 1e-3, draw)
        for planted in ({}, {"shift": 1.5}, {"sign": -1})
    ]
    assert found == [None, "inputs", "labels"]


def test_the_p_value_is_the_share_of_all_splits_with_a_larger_discrepancy():
    draw = np.random.default_rng(2)
    points = draw.normal(size=6)
    kernel = np.exp(-np.square(points[:, None] - points))

    def discrepancy(a):
        b = np.setdiff1d(range(6), a)
        return (
            kernel[np.ix_(a, a)].mean()
            + kernel[np.ix_(b, b)].mean()
            - 2 * kernel[np.ix_(a, b)].mean()
        )

    every = np.array([discrepancy(own) for own in combinations(range(6), 2)])
    assert replay_memory._chance(2, draw, kernel[None], 720) == pytest.approx(
        np.mean(every >= every[0])
    )


def test_rows_that_are_too_few_or_all_the_same_raise_nothing():
    draw, same = np.random.default_rng(3), (torch.ones(30, 2), torch.zeros(30, dtype=torch.int64))
    assert detect_change(rows(draw, 4), rows(draw, 4, shift=9), 1e-4, draw) is None
    assert detect_change(same, same, 1e-4, draw) is None


def after(memory, periods):
    """A client that has met these periods, and has the last one's rows and its memory's."""
    client = SimpleNamespace(state={}, key=(0, "a"), task=SimpleNamespace(classes=2))
    for period, (client.x, client.y) in enumerate(periods):
        for round in (1, 2):
            memory.meet(client, period, 2 * period + round)
    new = len(client.y)
    memory.replay(client, len(periods) - 1)
    return client, client.x[new:]


def test_a_memory_is_bounded_and_samples_a_steady_stream_evenly():
    periods = [(torch.full((300, 1), float(n)), torch.zeros(300).long()) for n in range(4)]
    client, replayed = after(ReplayMemory(200, 0), periods)
    assert len(client.state["remembered rows"]["y"]) == 200
    assert replayed.long().flatten().bincount().tolist() == pytest.approx([50] * 3, abs=18)


def test_a_long_regime_leaves_a_short_one_half_of_the_memory():
    draw = np.random.default_rng(4)
    client, replayed = after(
        ReplayMemory(60, 1e-3), [rows(draw, shift=s) for s in (20, 0, 0, 0, 0, 0)]
    )
    assert alarms(client.state).tolist() == [[3, 1, 0]] and (replayed[:, 0] > 10).sum() == 30


def test_rows_whose_labels_are_contradicted_are_not_replayed():
    draw = np.random.default_rng(5)
    periods = [rows(draw), rows(draw, sign=-1)]
    assert [len(after(ReplayMemory(80, rate), periods)[1]) for rate in (0, 1e-3)] == [40, 0]
