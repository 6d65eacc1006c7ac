import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import SurvfuncRight

import unalike
from unalike.config.reading import experiment_from
from unalike.core.errors import InputError
from unalike.deploy.coordinator.service import CoordinatorService

TERMS = ["age", "smoker", "stage=I", "stage=III"]
INPUTS = ("age", "smoker", "stage")


@pytest.fixture(scope="module")
def followed(patients):
    """Whole weeks, so most times are tied. Only smoking's effect fades with time."""
    draw, count = np.random.default_rng(1), len(patients)
    eta = (
        0.03 * (patients.age - 60) + 0.6 * (patients.stage == "III") + 0.5 * (patients.site == "b")
    )
    time = 40 * (draw.exponential(size=count) / np.exp(eta)) ** np.where(patients.smoker, 1.8, 1)
    end = np.minimum(draw.exponential(150, count), 52)
    seen = np.minimum(time, end)
    return patients.assign(weeks=np.ceil(seen), exact=seen, died=1 * (time <= end))


def design(frame):
    levels = {f"stage={own}": frame.stage == own for own in ("I", "III")}
    return frame.assign(**levels)[TERMS].to_numpy(float)


def pooled(frame, time="weeks", ties="efron", **options):
    model = PHReg(frame[time], design(frame), frame.died, strata=frame.site, ties=ties)
    return model.fit(**options)


def column(results, key):
    found = {own["term"]: own.get(key) for own in results["coefficients"]}
    return [found[term] for term in TERMS]


def run(frame, out, time="weeks", inputs=INPUTS, data=None, method=None, **settings):
    data = {"target": time, "event": "died", "client": "site"} | (data or {})
    roles = [data[key] for key in ("target", "event", "client", "weight", "group") if key in data]
    frame[[*roles, *inputs]].to_csv(file := out.with_suffix(".csv"), index=False)
    usual = {"baselines": [], "report": {"html": False}, "workers": 1, "progress": False}
    unalike.run(file, out, data=data, method={"name": "cox", **(method or {})}, **usual | settings)
    return json.loads((out / "results.json").read_text())


@pytest.fixture(scope="module")
def usual(followed, tmp_path_factory):
    out = tmp_path_factory.mktemp("cox") / "run"
    return out, run(followed, out)


@pytest.fixture
def once(followed, tmp_path):
    """One fit, on all rows."""

    def once(frame=followed, data=None, **settings):
        return run(frame, tmp_path / "run", data={"split": [1, 0, 0]} | (data or {}), **settings)

    return once


def test_with_ties_it_is_the_pooled_fit_and_each_client_has_its_own(usual, followed):
    (_, results), expected = usual, pooled(followed)
    assert column(results, "estimate") == pytest.approx(expected.params, abs=1e-6)
    assert column(results, "se") == pytest.approx(expected.bse, abs=1e-6)
    assert results["regression"]["outcomes"] == {"events": followed.died.sum()}
    own = pooled(followed[followed.site == "a"])
    assert column(results["clients"]["a"], "estimate") == pytest.approx(own.params, abs=1e-6)


@pytest.mark.parametrize(
    ("time", "method", "groups"),
    [("exact", {}, "family"), ("weeks", {"ties": "breslow", "errors": "robust"}, None)],
)
def test_sandwich_errors_are_statsmodels(once, followed, time, method, groups):
    """Its residuals are Breslow's under either rule, so only those or untied times can agree."""
    first = followed[followed.died == 1].groupby("site")[time].min()
    frame = followed[followed[time] >= followed.site.map(first)]  # It gives the others NaN.
    results = once(frame, {"group": groups} if groups else {}, time=time, method=method)
    clusters = frame[groups].to_numpy() if groups else np.arange(len(frame))
    expected = pooled(frame, time, method.get("ties", "efron"), groups=clusters)
    assert results["regression"]["errors"] == ("clustered" if groups else "robust")
    assert column(results, "se") == pytest.approx(expected.bse, abs=1e-6)
    assert [p < 0.01 for p in column(results, "ph_p")] == [False, True, False, False]


def test_a_weight_is_so_many_rows_and_a_penalty_pulls_as_it_says(once, followed):
    frame = followed.assign(w=np.ceil(followed.w))
    results = once(frame, {"weight": "w"}, method={"ties": "breslow", "penalty": 30})
    many, found = frame.loc[frame.index.repeat(frame.w)], np.array(column(results, "estimate"))
    slope = PHReg(many.weeks, design(many), many.died, strata=many.site).score(found)
    assert slope[2:] == pytest.approx(30 * found[2:], abs=1e-4)
    assert slope[0] == pytest.approx(30 * found[0] * frame.age.var(ddof=0), rel=0.01)


def test_the_check_of_hazards_is_the_score_test_of_terms_that_change_with_time(once, followed):
    """statsmodels gets each row cut at every event, with the products as further columns."""
    frame = followed[followed.site > "b"]
    results, pieces = once(frame, {"reference": {"stage": "II"}}), []
    for site, own in frame.groupby("site"):
        ranks = (own.weeks[own.died == 1].rank() - 0.5) / own.died.sum()
        for week, rank in ranks.groupby(own.weeks).first().items():
            at_risk = own[own.weeks >= week]
            died = at_risk.died * (at_risk.weeks == week)
            pieces.append(at_risk.assign(died=died, rank=rank, stratum=f"{site}{week}"))
    cut = pd.concat(pieces)
    x = np.hstack([design(cut), design(cut) * cut[["rank"]].to_numpy()])
    model = PHReg(np.ones(len(x)), x, cut.died, strata=cut.stratum, ties="efron")
    theta = np.r_[column(results, "estimate"), np.zeros(4)]
    slope, information = model.score(theta), -model.hessian(theta)

    def statistic(places):
        return slope[places] @ np.linalg.solve(information[np.ix_(places, places)], slope[places])

    check = results["regression"]["proportional_hazards"]
    assert (check["statistic"], check["degrees"]) == (pytest.approx(statistic(range(8)), 1e-4), 4)
    each = [chi2.sf(statistic([0, 1, 2, 3, 4 + place]), 1) for place in range(4)]
    assert column(results, "ph_p") == pytest.approx(each, rel=1e-3)


def test_terms_without_an_estimate_are_named(once, followed):
    spared = (followed.died == 0) & (followed.index % 5 == 0)
    frame = followed.assign(beds=followed.site.map(ord), spared=1 * spared)
    results = once(frame, inputs=(*INPUTS, "beds", "spared"))
    problems = {own["term"]: own["problem"] for own in results["coefficients"] if "problem" in own}
    assert problems == {"beds": "collinear", "spared": "separation"}
    assert column(results, "estimate") == pytest.approx(pooled(frame[~spared]).params, abs=1e-4)


def test_without_masks_a_client_needs_three_events_for_each_parameter(once, followed):
    """It has 60 people, which would do for `glm`."""
    frame = followed.copy()
    frame.loc[frame[(frame.site == "e") & (frame.died == 1)].index[11:], "died"] = 0
    results = once(frame, uplink={"secure": False})
    assert results["regression"]["withheld_rows"] == 60
    assert any("12 people with an event here" in own for own in results["notices"])
    expected = pooled(frame[frame.site != "e"])
    assert column(results, "estimate") == pytest.approx(expected.params, abs=1e-6)


def test_curves_are_kaplan_meiers(usual, followed):
    _, results = usual
    for curve, rows, error in [
        (results["regression"]["survival"], followed, 0.003),
        (results["clients"]["c"]["survival"], followed[followed.site == "c"], 1e-4),
    ]:
        expected = SurvfuncRight(rows.weeks, rows.died)
        places = np.searchsorted(expected.surv_times, curve["time"], "right")
        assert curve["survival"] == pytest.approx(np.r_[1, expected.surv_prob][places], abs=error)
        assert len(curve["time"]) > 5


def test_risks_by_a_horizon_rest_on_the_clients_own_baseline(usual, followed, tmp_path):
    (out, _), fitted = usual, pooled(followed)
    for place, site in enumerate("ab"):
        rows = followed[followed.site == site]
        found = unalike.predict(
            out, rows[[*INPUTS]], site, horizon=[10, 52], out=tmp_path / "p.csv"
        )
        times, hazard, _ = fitted.baseline_cumulative_hazard[place]
        by_ten = hazard[np.searchsorted(times, 10, "right")] * np.exp(design(rows) @ fitted.params)
        assert found["risk_by_10"].to_numpy() == pytest.approx(1 - np.exp(-by_ten), rel=0.08)
        assert (found["risk_by_52"] > found["risk_by_10"]).all()
    folder = unalike.export(out, "b", tmp_path / "exported", onnx=False)
    baseline = json.loads((folder / "baseline_hazard.json").read_text())
    hazard = np.interp(10, baseline["time"], baseline["hazard"]) * found["prediction"].to_numpy()
    assert 1 - np.exp(-hazard) == pytest.approx(found["risk_by_10"].to_numpy())


@pytest.mark.parametrize("horizon", [53, 0, float("nan"), "soon"])
def test_a_horizon_outside_follow_up_is_refused(usual, followed, horizon):
    with pytest.raises(InputError, match="followed enough people only to 52"):
        unalike.predict(usual[0], followed[[*INPUTS]], "a", horizon=horizon)


def test_a_comparison_across_sites_offers_it_masked():
    experiment = experiment_from({"data": {"target": "weeks", "event": "died"}})
    offer = CoordinatorService.of(experiment, True, {}).plan([*"abcd"])["offer"]
    assert "cox" in offer["masked"] and "glm" not in offer["methods"]


def test_it_is_refused_without_an_event_column(fit):
    with pytest.raises(InputError, match=r"Set data\.event"):
        fit("ill", method={"name": "cox"})
