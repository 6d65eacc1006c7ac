import numpy as np
import pytest
from scipy import signal, stats

from unalike.data.encoding.encoding import ABSENT, UNKNOWN, Category, Number
from unalike.inspection.drift import _test_scores, find_drift
from unalike.inspection.reference import Column, Profile, measure_inflation, profile_columns

JOB = Category(name="job", values=["cook", "nurse", "pilot"], indicator=True)


def number(name, cells, **keys):
    kind = Number(**{"name": name, "mean": 0, "scale": 1, "indicator": True} | keys)
    return Column(kind, np.float32(cells))


def people(draw, count, shift=0, spread=1, units=1, jobs=(0.5, 0.3, 0.2, 0), gaps=0.05):
    return [
        number("age", shift + spread * draw.normal(size=count)),
        number("dose", units * draw.lognormal(size=count)),
        number("pulse", np.where(draw.random(count) < gaps, np.nan, draw.poisson(0.2, count))),
        Column(JOB, draw.choice([0, 1, 2, UNKNOWN], count, p=jobs)),
    ]


def profile(columns, least, series):
    return {name: Profile(**own) for name, own in profile_columns(columns, least, series).items()}


def compare(before, now, chance=0.02, series=False, **keys):
    profiles = profile(before, 5, series)
    drifts = find_drift(now, profiles, len(before[0].cells), 5, chance, **keys)
    return {(own.column.kind.name, c.kind): c for own in drifts for c in own.changes}


@pytest.mark.parametrize(
    ("planted", "column", "kind", "sign"),
    [
        ({"shift": -0.5}, "age", "level", -1),
        ({"spread": 1.6}, "age", "spread", 1),
        ({"spread": 0.6}, "age", "spread", -1),
        ({"units": 38.67}, "dose", "level", 1),
        ({"gaps": 0.2}, "pulse", "gaps", 1),
        ({"jobs": (0.4, 0.2, 0.4, 0)}, "job", "mix", 1),
        ({"jobs": (0.475, 0.285, 0.19, 0.05)}, "job", "new values", 1),
    ],
)
def test_a_planted_drift_is_found_by_its_name_and_nothing_else_is(planted, column, kind, sign):
    draw = np.random.default_rng(0)
    found = compare(people(draw, 400), people(draw, 400, **planted))
    assert np.sign(found[column, kind].size) == sign
    # New values take their share from the others.
    assert found.keys() <= {(column, kind), (column, "mix")}


@pytest.mark.parametrize(("before", "now"), [(20, 2000), (300, 12), (200, 200)])
def test_unchanged_samples_raise_no_more_alarms_than_allowed(before, now):
    draw = np.random.default_rng(before)
    alarms = [bool(compare(people(draw, before), people(draw, now), 0.2)) for _ in range(60)]
    assert np.mean(alarms) <= 0.2


def test_a_share_is_judged_by_fishers_exact_test():
    before, now = (number("x", np.arange(n) < k) for k, n in ((30, 100), (45, 70)))
    (change,) = compare([before], [now]).values()
    one_sided = stats.fisher_exact([[45, 25], [30, 70]], "greater").pvalue
    assert change.p == pytest.approx(2 * one_sided / 0.55)
    assert change.size == pytest.approx(2 * (np.arcsin((45 / 70) ** 0.5) - np.arcsin(0.3**0.5)))


@pytest.mark.parametrize("now", [[24, 3, 3], [20, 6, 4], [22, 8, 0]])
def test_a_sum_of_skewed_scores_has_a_tail_no_thinner_than_that_of_all_possible_draws(now):
    scores, pooled = np.array([0, 1.0, 2.0]), np.array([950, 40, 10])
    draws = np.array([(30 - a - b, a, b) for a in range(31) for b in range(min(11, 31 - a))])
    chances = stats.multivariate_hypergeom(pooled, 30).pmf(draws)
    exact = 2 * chances[draws @ scores >= scores @ now].sum()
    p, _ = _test_scores(scores, np.array([pooled - now, now], float))
    assert 0.9 * exact < p < 20 * exact


def test_a_change_too_small_to_matter_is_no_alarm_however_many_rows_show_it():
    draw = np.random.default_rng(0)
    before, now = ([number("x", draw.normal(mean, size=50_000))] for mean in (0, 0.05))
    (drift,) = find_drift(now, profile(before, 5, False), 50_000, 5, 0.02)
    assert drift.p < 1e-6 and not drift.changes


def test_a_column_of_nearly_one_value_may_move_either_way():
    before = [number("x", np.arange(500) > 4)]
    assert compare(before, [number("x", np.arange(500) > 60)])["x", "level"].size < 0
    assert compare(before, [number("x", 1 + (np.arange(500) < 60))])["x", "level"].size > 0


def test_times_may_move_but_not_go_missing():
    def times(start, gaps):
        cells = np.where(np.arange(200) < gaps, np.nan, start + np.arange(200))
        return [number("seen", cells, kind="date"), number("visit_year", cells)]

    assert not compare(times(0, 0), times(200, 0))
    assert {*compare(times(0, 0), times(200, 50))} == {("seen", "gaps"), ("visit_year", "gaps")}


def test_a_series_counts_as_fewer_rows():
    draw = np.random.default_rng(0)

    def series(count):
        return signal.lfilter([0.19**0.5], [1, -0.9], draw.normal(size=count + 50))[50:]

    assert 1.9 / 0.1 <= measure_inflation(series(50_000)[:, None])[0] < 25
    pairs = [([number("x", series(1000))], [number("x", series(500))]) for _ in range(20)]
    assert sum(bool(compare(*pair)) for pair in pairs) > 6
    assert sum(bool(compare(*pair, series=True)) for pair in pairs) <= 1
    assert compare(pairs[0][0], [number("x", series(500) + 2)], series=True)


def test_a_model_with_another_encoding_is_compared_in_the_references():
    draw = np.random.default_rng(0)
    raw, jobs = draw.integers(0, 4, 2000) / 10, draw.choice([0, 1, ABSENT], 2000)
    before = [number("x", (raw - 0.17) / 0.3, mean=0.17, scale=0.3), Column(JOB, jobs)]
    blind = Column(JOB.model_copy(update={"indicator": False}), np.maximum(jobs, UNKNOWN))
    now = [number("x", (raw - 0.11) / 0.7, mean=0.11, scale=0.7), blind]
    drifts = find_drift(now, profile(before, 5, False), 2000, 5, 0.02)
    assert [own.p for own in drifts] == [1, 1]


def test_a_profile_has_no_single_persons_value():
    cells = np.random.default_rng(0).lognormal(size=40)
    jobs = np.array([0] * 36 + [1] * 4)
    profiles = profile([number("x", cells), Column(JOB, jobs)], 5, False)
    assert not np.isclose(np.array(profiles["x"].edges)[:, None], cells, rtol=1e-5).any()
    assert profiles["x"].edges[-1] == pytest.approx(np.sort(cells)[-5:].mean())
    assert profiles["job"].values == {"cook": 36}
