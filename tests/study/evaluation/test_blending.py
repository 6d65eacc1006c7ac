import numpy as np
import pytest

from unalike.study.evaluation.blending import BlendClient, choose


def federation(errors, rows, seed=0):
    """`errors[i]` has the spread of each candidate's error at client i."""
    draw = np.random.default_rng(seed)
    return {
        str(i): BlendClient([draw.normal(0, spread, count) for spread in own], np.zeros(count))
        for i, (own, count) in enumerate(zip(errors, rows))
    }


def test_independent_errors_are_blended_by_their_inverse_variance():
    shares = choose(federation([(1, 2)] * 3, [20_000] * 3), [], blend=True)
    assert shares == pytest.approx(np.array([[0.8, 0.2]] * 3), abs=0.01)


def test_small_clients_follow_the_others_where_clients_are_alike():
    shares = choose(federation([(1.3, 1)] * 40, [300] * 4 + [2] * 35 + [0]), [0], blend=False)
    assert shares[:, 1].all()


def test_a_client_that_differs_goes_its_own_way():
    shares = choose(federation([(3, 1)] * 8 + [(1, 5)] * 2, [40] * 10), [0], blend=True)
    assert (shares[:8, 1] > 0.75).all() and (shares[8:, 0] > 0.85).all()


def test_one_client_that_is_clearly_harmed_stays_alone_whatever_the_others_gain():
    # Of 400 clients every other one says how much to borrow, so this one has no say in that.
    errors, rows = [(2, 1), (1, 1.6), *[(2, 1)] * 398], [3, 100, *[3] * 398]
    shares = choose(federation(errors, rows), [0], blend=False)
    assert shares[1].tolist() == [1, 0] and shares[:, 1].mean() > 0.95


def test_a_candidate_that_blew_up_gets_no_share():
    clients = federation([(1, 1)] * 3, [50] * 3)
    clients["bad"] = BlendClient([np.ones(3), np.full(3, np.nan)], np.zeros(3))
    shares = choose(clients, [], blend=True)
    assert shares[-1].tolist() == [1, 0] and shares.sum(1) == pytest.approx(1)


def test_a_method_that_adds_next_to_nothing_is_used_by_nobody():
    draw, clients = np.random.default_rng(0), {}
    for i in range(30):
        own, shared = draw.normal(size=(2, 2000))
        twin = 0.995 * shared + draw.normal(0, 0.1, 2000)
        clients[str(i)] = BlendClient([own, shared, twin], np.zeros(2000))
    assert choose(clients, [0], blend=True).any(0).tolist() in ([1, 1, 0], [1, 0, 1])
