import numpy as np
import pytest
from statsmodels.duration.survfunc import SurvfuncRight

from unalike.core.outcomes import Outcomes
from unalike.learners.regression.survival_curves import LifeTable, choose_grid, estimate_baseline

GRID = choose_grid(100)


def made_up(seed, rows, rate=0.01, whole=False):
    """A constant hazard, and follow-up that ends at 100 at the latest."""
    draw = np.random.default_rng(seed)
    scores = draw.normal(1, 0.7, rows)
    time = draw.exponential(np.exp(1 - scores) / rate)
    end, ones = np.minimum(draw.exponential(300, rows), 100), np.ones(rows)
    seen = np.minimum(time, end)
    return scores, Outcomes(np.ceil(seen) if whole else seen, ones, ones, 1.0 * (time <= end))


def kaplan_meier(outcomes, times):
    found = SurvfuncRight(outcomes.target, outcomes.event, freq_weights=outcomes.weight)
    return np.r_[1, found.surv_prob][np.searchsorted(found.surv_times, times, "right")]


def test_a_baseline_gives_the_true_risk_up_to_the_end_of_follow_up():
    scores, outcomes = made_up(0, 20_000)
    baseline = estimate_baseline(scores, outcomes, np.arange(len(scores)), 5)
    assert baseline.time[-1] == 100 and len(baseline.time) < 205
    for horizon in (5, 50, 100):
        truth = 1 - np.exp(-0.01 * horizon * np.exp([-1.0, 0, 1]))
        assert baseline.risk(np.array([0.0, 1, 2]), horizon) == pytest.approx(truth, rel=0.06)


@pytest.mark.parametrize("seed", range(5))
def test_a_baseline_holds_nobodys_time_and_goes_by_people(seed):
    scores, outcomes = made_up(seed, 80)
    times = outcomes.target[outcomes.event > 0]
    baseline = estimate_baseline(scores, outcomes, np.arange(80), 5)
    assert 3 < len(baseline.time) <= len(times) // 5 + 2
    assert not set(baseline.time) & {float(f"{own:.4g}") for own in times}
    assert (np.diff(baseline.time) > 0).all() and (np.diff(baseline.hazard) >= 0).all()
    assert estimate_baseline(scores, outcomes, np.arange(80) % 4, 5) is None


@pytest.mark.parametrize("seed", range(8))
def test_a_curve_is_kaplan_meiers_at_times_between_which_enough_had_an_event(seed):
    _, outcomes = made_up(seed, 70, whole=seed % 2)
    outcomes = outcomes._replace(weight=np.random.default_rng(seed).uniform(1, 3, 70))
    curve = LifeTable.of(outcomes, np.arange(70), GRID).to_curve(GRID, 5)
    assert curve["survival"] == pytest.approx(kaplan_meier(outcomes, curve["time"]), abs=1e-4)
    so_far = [(outcomes.event * (outcomes.target <= own)).sum() for own in curve["time"]]
    assert len(so_far) > 3 and all(own == 0 or own >= 5 for own in np.diff(so_far))
    at_risk = [(outcomes.target >= own).sum() for own in curve["time"]]
    assert min(at_risk) >= 5 and curve["at_risk"] == [own // 5 * 5 for own in at_risk]


def test_a_few_events_give_no_curve_and_add_nothing_without_masks():
    _, outcomes = made_up(0, 70)
    outcomes = outcomes._replace(event=1.0 * (np.arange(70) < 3))
    table = LifeTable.of(outcomes, np.arange(70), GRID)
    assert table.to_curve(GRID, 5) is None and not table.smooth(5).to_sums(1.0).any()


@pytest.mark.parametrize(("sites", "masked"), [(4, True), (4, False), (200, True)])
def test_the_joint_curve_is_close_to_that_of_the_pooled_rows(sites, masked):
    parts = [made_up(own, 2000 // sites, 0.004 * (1 + own % 4))[1] for own in range(sites)]
    tables = [LifeTable.of(own, np.arange(len(own.target)), GRID) for own in parts]
    sums = sum((own if masked else own.smooth(5)).to_sums(1.0) for own in tables)
    curve = LifeTable.join(sums).to_curve(GRID, 5)
    pooled = Outcomes(*map(np.concatenate, zip(*parts)))
    assert curve["time"][-1] == 100 and len(curve["time"]) > 15
    assert curve["survival"] == pytest.approx(kaplan_meier(pooled, curve["time"]), abs=0.005)
