import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.stats import trim_mean

from unalike.aggregation.robust import CONTRARY, TOO_LONG, DecodedReply, aggregate
from unalike.config.experiment import Robust
from unalike.core.channels import Channel

RULES = ("median", "trimmed-mean", "krum", "multi-krum", "geometric-median")


def ruled(rows, weights=None, awaited=None, kind="update", **settings):
    channels = {"c": Channel(None, kind=kind, sliced=True)}
    sizes = [1] * len(rows) if weights is None else weights
    entries = [
        DecodedReply(str(i), int(size), float(size), {"c": {"w": torch.tensor(row)}}, channels)
        for i, (row, size) in enumerate(zip(rows, sizes))
    ]
    return aggregate(Robust(**settings), entries, awaited or len(rows))


def centre(*arguments, **settings):
    return ruled(*arguments, **settings).inbox.mean("c")["w"].numpy()


def cases(count=10):
    draw = np.random.default_rng(0)
    for _ in range(count):
        clients = int(draw.integers(7, 16))
        yield draw.standard_t(2, (clients, 4)), draw.integers(1, 50, clients), -(-clients // 5)


def test_the_median_and_the_trimmed_mean_are_scipys_whatever_the_weights():
    for rows, weights, f in cases():
        assert centre(rows, weights, rule="median") == pytest.approx(np.median(rows, 0))
        wanted = trim_mean(rows, (f + 0.01) / len(rows))
        assert centre(rows, weights, rule="trimmed-mean") == pytest.approx(wanted)


def test_krum_is_the_papers_by_brute_force():
    for rows, weights, f in cases():
        scores = [
            sum(sorted(((row - r) ** 2).sum() for r in np.delete(rows, i, 0))[: len(rows) - f - 2])
            for i, row in enumerate(rows)
        ]
        best, worst = np.split(np.argsort(scores), [-f])
        assert centre(rows, weights, rule="krum") == pytest.approx(rows[best[0]])
        wanted = np.average(rows[best], 0, weights[best])
        assert centre(rows, weights, rule="multi-krum") == pytest.approx(wanted)
        assert set(ruled(rows, weights, rule="multi-krum").outvoted) == set(map(str, worst))


def test_the_geometric_median_has_the_least_weighted_distance():
    def cost(point, rows, weights):
        return weights @ np.linalg.norm(rows - point, axis=1)

    for rows, weights, _ in cases(4):
        best = minimize(cost, rows.mean(0), (rows, weights))
        found = centre(rows, weights, rule="geometric-median")
        assert cost(found, rows, weights) == pytest.approx(best.fun, rel=1e-5)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kind", ["update", "value"])
def test_a_fifth_who_collude_far_away_move_no_rule_far_and_are_named(rule, kind):
    rows = np.random.default_rng(0).normal(1, 0.1, (10, 50)).astype(np.float32)
    rows[:2] = -1e12
    ruling = ruled(rows, kind=kind, rule=rule)
    assert (ruling.inbox.mean("c")["w"] - 1).abs().max() < 0.4
    assert ruling.outvoted == ["0", "1"]


def test_an_entry_that_some_slices_lack_is_the_median_of_the_others():
    rows = [[1.0, 10.0], [2.0, 30.0], [3.0, 20.0], [4.0], [5.0]]
    assert centre(rows, rule="median").tolist() == [3, 20]


def test_clipping_on_paper():
    rows = [[3.0, 4.0], [0.0, 2.0], [0.0, 0.0]]
    assert centre(rows, clip=1.0) == pytest.approx([0.2, 0.6])
    assert centre(rows, clip="adaptive") == pytest.approx([0.4, 1.2])
    assert centre([[10.0], [11.0], [50.0]], kind="value", clip=2.0) == pytest.approx([34 / 3])


@pytest.mark.parametrize(("rule", "fewest"), [("multi-krum", 7), ("trimmed-mean", 5)])
def test_the_count_is_checked_again_after_dropouts(rule, fewest):
    rows = np.random.default_rng(0).normal(size=(fewest, 3))
    assert ruled(rows, awaited=10, rule=rule).shortfall is None
    short = ruled(rows[1:], awaited=10, rule=rule)
    assert f"needs {fewest} replies, and had {fewest - 1}" in short.shortfall
    assert short.inbox.clients == []


def test_more_replies_than_were_awaited_may_hold_more_corrupt_ones():
    rows = [[1e6], [1e6], *([1.0] for _ in range(8))]
    assert centre(rows, awaited=5, rule="trimmed-mean") == [1]


def test_a_small_client_with_seven_times_the_norm_is_named_and_large_ones_are_not():
    for seed in range(5):
        draw, sizes = np.random.default_rng(seed), np.geomspace(40, 2000, 16).round()
        rows = draw.normal(0.5, 1, (16, 40)) * sizes[:, None] ** 0.8
        lengths = np.linalg.norm(rows, axis=1)
        assert lengths.max() > 3 * np.median(lengths)
        assert ruled(rows, sizes, screen=True).screened == {}
        rows[2] *= 7 * np.delete(lengths, 2).mean() / lengths[2]
        ruling = ruled(rows, sizes, screen=True)
        assert ruling.screened == {"2": TOO_LONG}
        wanted = np.average(np.delete(rows, 2, 0), 0, np.delete(sizes, 2))
        assert ruling.inbox.mean("c")["w"].numpy() == pytest.approx(wanted)


def test_a_contrary_update_is_named_however_long_and_never_a_majority():
    rows = np.random.default_rng(0).normal(1, 0.5, (6, 30))
    rows[4] *= -1000
    assert ruled(rows, screen={"cosine": 0}).screened == {"4": CONTRARY}
    assert len(ruled(np.eye(6), screen={"cosine": 0.5}).screened) == 2
    assert ruled(rows[3:5], screen={"cosine": 0, "norm": 2}).screened == {}
