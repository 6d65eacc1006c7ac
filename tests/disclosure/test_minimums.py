import numpy as np

from unalike.disclosure.minimums import suppressed


def hidden(*counts, people=None):
    cells = np.repeat(np.arange(len(counts)), counts)
    people = np.arange(len(cells)) if people is None else np.array(people)
    return suppressed(cells, people, len(counts)).nonzero()[0].tolist()


def test_large_and_empty_cells_are_shown():
    assert hidden(5, 0, 40) == []


def test_an_empty_cell_looks_like_a_small_one():
    assert hidden(3, 0, 40, 2) == [0, 1, 3]


def test_a_small_cell_cannot_be_worked_out_from_the_total():
    assert hidden(1, 40, 9) == [0, 2]


def test_a_person_counts_once():
    assert hidden(6, 5, 9, people=[0] * 6 + [*range(1, 15)]) == [0, 1]
    assert hidden(*[1] * 5, 7, people=[0] * 5 + [*range(1, 8)]) == [*range(6)]
