import numpy as np
import pytest

from unalike.core.outcomes import Outcomes
from unalike.learners.regression.design import Observations
from unalike.learners.regression.gate import Limits

LIMITS = Limits(5, 4, np.array([False, False, False, True, True]))


@pytest.mark.parametrize("grouped", [False, True])
def test_no_admitted_part_shows_a_cell_of_few_people(grouped):
    draw, admitted = np.random.default_rng(0), []
    for _ in range(150):
        count = int(draw.integers(5, 200))
        cells = draw.random((count, 5)) < [0.03, 0.1, 0.3, draw.choice([0.05, 0.4]), 1]
        people = draw.integers(0, count // 3, count) if grouped else np.arange(count)
        rows = Observations(cells, Outcomes(*np.ones((4, count))), people if grouped else None)
        kept = LIMITS.admit(rows, cells, held_out := people % 5 > 2)
        admitted.append(kept.mean())
        assert not kept.any() or len(set(people[kept])) >= 12
        for part in (kept & held_out, kept & ~held_out):
            assert all(len(set(people[part & own])) not in range(1, 5) for own in cells.T)
    assert 0 in admitted and max(admitted) > 0.95


def test_a_rare_outcome_keeps_a_whole_part_out_and_a_rare_level_only_its_rows():
    barred = LIMITS.bar(np.array([[3, 40, 40, 20, 80], [9, 20, 20, 2, 50]]))
    assert barred[:, 0].tolist() == [True, False] and barred[:, -1].tolist() == [False, True]
