from fractions import Fraction
from math import comb

import numpy as np
import pytest

from unalike.aggregation.secure.graph import FAILURE, graph_for, risks
from unalike.aggregation.secure.vector import MOST_CLIENTS, NARROW, WIDE


def counted_risk(clients, neighbours, threshold):
    """The union bound, by counting in whole numbers."""
    dropping, colluding, others = clients * 3 // 10, clients // 10, clients - 1

    def ways(marked, counts):
        return sum(comb(marked, i) * comb(others - marked, neighbours - i) for i in counts)

    lost = ways(others - dropping, range(threshold))
    exposed = ways(colluding, range(threshold, neighbours + 1))
    split = Fraction(comb(dropping + colluding, neighbours), comb(clients, neighbours))
    return Fraction(clients * (lost + exposed), comb(others, neighbours)) + comb(clients, 2) * split


@pytest.mark.parametrize("clients", [21, 50, 100, 1000])
def test_the_neighbours_are_the_fewest_that_meet_the_bound(clients):
    graph = graph_for(clients)
    assert counted_risk(clients, graph.neighbours, graph.threshold) <= FAILURE
    fewer = graph.neighbours - 2
    assert all(counted_risk(clients, fewer, t) > FAILURE for t in range(1, fewer + 1))


def test_the_bound_covers_simulated_seatings_and_is_not_far_above_them():
    clients, neighbours, threshold, trials = 100, 20, 7, 4000
    nodes = np.random.default_rng(0).permuted(np.tile(np.arange(clients), (trials, 1)), axis=1)
    around = [np.roll(nodes, by, axis=1) for by in range(-10, 11) if by]
    lost = sum(other >= 30 for other in around) < threshold
    exposed = sum(other >= 90 for other in around) >= threshold
    failed = (lost | exposed).any(axis=1).mean()
    assert failed < risks(clients, neighbours)[threshold - 1] < 10 * failed


@pytest.mark.parametrize("clients", [1, 2, 3, 4, 20, 21, 50])
def test_neighbours_are_mutual(clients):
    graph = graph_for(clients)
    for node in range(clients):
        neighbourhood = graph.neighbourhood(node)
        assert node in neighbourhood and len(set(neighbourhood)) == graph.neighbours + 1
        assert all(
            graph.neighbourhood(other)[graph.place(node, of=other)] == node
            for other in neighbourhood
        )


def test_a_complete_graph_needs_a_majority_of_the_shares():
    assert all(graph_for(clients).threshold > clients / 2 for clients in range(1, 21))


@pytest.mark.parametrize("code", [NARROW, WIDE])
def test_the_most_clients_at_the_edge_of_the_range_do_not_wrap(code):
    edge = np.nextafter(code.limit, 0)
    numbers = np.array([edge, -edge, code.step * 2**47, -code.step * 2**47, code.step])
    total = code.decode(code.encode(numbers) * MOST_CLIENTS)
    np.testing.assert_allclose(total, numbers * MOST_CLIENTS, rtol=3e-16)
    with pytest.raises(OverflowError):
        code.encode(np.array([code.limit]))


def test_rounding_loses_at_most_half_a_step():
    numbers = np.random.default_rng(0).normal(size=300) * np.logspace(-15, 15, 300)
    assert np.abs(NARROW.decode(NARROW.encode(numbers)) - numbers).max() <= NARROW.step / 2
