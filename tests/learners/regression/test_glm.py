"""`glm` as a user gets it, against statsmodels on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.integrate import quad
from scipy.optimize import approx_fprime

import unalike
from unalike import InputError
from unalike.config.reading import experiment_from
from unalike.study.context import load_context
from unalike.study.search_spaces import list_contenders

pytestmark = pytest.mark.filterwarnings("ignore::statsmodels.tools.sm_exceptions.ModelWarning")
FAMILIES = {"ill": sm.families.Binomial(), "visits": sm.families.Poisson()}
ONCE = {"split": [1, 0, 0]}


def design(frame, reference="II", sites=False):
    terms = {name: frame[name] for name in ("age", "income", "smoker")}
    terms |= {f"stage={own}": frame.stage == own for own in ("I", "II", "III") if own != reference}
    if sites:
        return pd.DataFrame(terms | dict(pd.get_dummies(frame.site))).astype(float)
    return pd.DataFrame({"intercept": 1, **terms}).astype(float)


def pooled(frame, target, x, data=(), errors="nonrobust"):
    weights = frame.w if "weight" in data else np.ones(len(frame))
    options = {"cov_type": errors}
    if "group" in data:
        options = {"cov_type": "cluster", "cov_kwds": {"groups": frame.family.to_numpy()}}
    if target == "cost":
        return sm.WLS(frame.cost, x, weights).fit(**options)
    exposure = frame.years if "exposure" in data else None
    model = sm.GLM(frame[target], x, FAMILIES[target], exposure=exposure, var_weights=weights)
    return model.fit(tol=1e-12, **options)


def by_term(table):
    return {own["term"]: own for own in table}


def assert_equal(table, expected, tolerance=1e-6):
    terms = [name for name in expected.params.index if len(name) > 1]
    assert sorted(by_term(table)) == sorted(terms)
    for term in terms:
        own, error = by_term(table)[term], expected.bse[term]
        assert own["estimate"] == pytest.approx(
            expected.params[term], abs=tolerance * min(error, 1)
        )
        assert own["se"] == pytest.approx(error, abs=tolerance * min(error, 1))


@pytest.mark.parametrize(
    "target, data, method",
    [
        ("cost", {"weight": "w"}, {}),
        ("cost", {"weight": "w", "group": "family", **ONCE}, {"intercept": "site"}),
        ("ill", {"weight": "w", "group": "family"}, {}),
        ("ill", {"balance": True, **ONCE}, {"intercept": "site", "errors": "robust"}),
        ("visits", {"exposure": "years", "weight": "w"}, {}),
        ("visits", {"exposure": "years", "group": "family", **ONCE}, {"intercept": "site"}),
    ],
)
def test_it_equals_statsmodels_on_all_pooled_rows(fit, patients, target, data, method):
    results = fit(target, data=data, method=method, recalibrate=False)
    x = design(patients, sites="intercept" in method)
    expected = pooled(patients, target, x, data, "HC0" if "errors" in method else "nonrobust")
    assert_equal(results["coefficients"], expected)
    assert results["regression"]["rows"] == len(patients)
    as_frequencies = any("right for frequencies" in own for own in results["notices"])
    assert as_frequencies == (target == "visits" and "weight" in data)
    if "group" not in data:
        own = by_term(results["coefficients"])["age"]
        assert own["interval"] == pytest.approx(list(expected.conf_int().loc["age"]), rel=1e-3)
    for site in "ae" * ("intercept" in method):
        (own,) = results["clients"][site]["intercept"]
        assert own["estimate"] == pytest.approx(expected.params[site], rel=1e-4)
    rows = patients[patients.site == "b"]
    predicted = unalike.predict(fit.out, rows, client="b")
    found = predicted["p_1" if target == "ill" else "prediction"].to_numpy()
    assert found == pytest.approx(expected.fittedvalues[rows.index].to_numpy(), rel=1e-4)


@pytest.mark.parametrize("intercept", ["common", "site"])
def test_more_classes_are_each_set_against_a_baseline(fit, patients, intercept):
    data = {"reference": {"stage": "i", "care": "home"}, **ONCE}
    # With nothing held out, the usual baseline cannot be tuned, and is left out.
    results = fit("care", data=data, method={"intercept": intercept}, baselines=["alone"])
    x = design(patients, "I", intercept == "site")
    y = patients.care.map({"home": 0, "icu": 1, "ward": 2})
    expected = sm.MNLogit(y, x).fit(disp=False, tol=1e-12)
    for at, outcome in enumerate(["icu", "ward"]):
        one = pd.Series({"params": expected.params[at], "bse": expected.bse[at]})
        assert_equal([own for own in results["coefficients"] if own["outcome"] == outcome], one)
    assert results["regression"]["references"] == {"stage": "I"}


def test_each_site_has_its_own_estimates_and_q_is_cochrans(fit, patients):
    results = fit("ill", data={"reference": {"smoker": "1"}})
    frame = patients.assign(smoker=1 - patients.smoker)
    x = design(frame).rename(columns={"smoker": "smoker=0"})
    assert_equal(results["coefficients"], pooled(frame, "ill", x))
    each = {site: pooled(rows, "ill", x.loc[rows.index]) for site, rows in frame.groupby("site")}
    for site, expected in each.items():
        assert_equal(results["clients"][site]["coefficients"], expected, 1e-4)
    values, errors = np.array([(own.params.age, own.bse.age) for own in each.values()]).T
    q = (((values - np.average(values, weights=errors**-2)) / errors) ** 2).sum()
    own = by_term(results["coefficients"])["age"]
    assert (own["sites"], own["q"]) == (5, pytest.approx(q, rel=1e-4))
    assert own["i2"] == pytest.approx(max(1 - 4 / q, 0), abs=1e-4)


def test_a_column_of_splits_says_which_rows_the_coefficients_rest_on(fit, patients):
    frame = patients.assign(part=np.resize(["train", "train", "validation", "test"], len(patients)))
    results, train = fit("ill", frame, data={"split": "part"}), frame[frame.part == "train"]
    assert_equal(results["coefficients"], pooled(train, "ill", design(train)))
    assert "450 rows" in (said := results["regression"]["statement"][0]) and "refit" in said


def test_random_intercepts_equal_a_linear_mixed_model(fit, patients):
    results = fit("cost", data=ONCE, method={"intercept": "random"})
    x = design(patients) / [1, 1, 1e4, 1, 1, 1]
    model = sm.MixedLM(patients.cost / 1000, x, patients.site)
    expected = model.fit(reml=False, method="powell", ftol=1e-14)
    units = np.array([1000, 1000, 0.1, 1000, 1000, 1000])
    scaled = pd.Series({"params": expected.fe_params * units, "bse": expected.bse_fe * units})
    for term, own in by_term(results["coefficients"]).items():
        assert own["estimate"] == pytest.approx(scaled.params[term], abs=1e-3 * own["se"])
        assert own["se"] == pytest.approx(scaled.bse[term], rel=1e-3)
    spread = 1000 * expected.cov_re.iloc[0, 0] ** 0.5
    assert results["regression"]["site_sd"] == pytest.approx(spread, rel=1e-3)


def test_random_intercepts_maximise_the_integrated_likelihood(fit, patients):
    frame = patients.groupby("site").head(40)
    results = fit("visits", frame, ["age"], ONCE, {"intercept": "random"})
    table, sites = by_term(results["coefficients"]), [own for _, own in frame.groupby("site")]

    def integrate(theta):
        def density(u, y, eta):
            return np.exp((y * (eta + u) - np.exp(eta + u)).sum() - (u / theta[2]) ** 2 / 2)

        each = [(own.visits.to_numpy(), theta[0] + theta[1] * own.age.to_numpy()) for own in sites]
        return sum(np.log(quad(density, -3, 3, own, epsabs=0)[0] / theta[2]) for own in each)

    theta = [table["intercept"]["estimate"], table["age"]["estimate"]]
    theta = np.array([*theta, results["regression"]["site_sd"]])
    slope = approx_fprime(theta, integrate, 1e-7) + approx_fprime(theta, integrate, -1e-7)
    assert np.abs(slope * [table["intercept"]["se"], table["age"]["se"], 0.1]).max() < 1e-4


def test_incomplete_rows_are_left_out_and_counted_though_they_are_rare(fit, patients):
    frame = patients.copy()
    frame.loc[[3, 400, 700], "age"], frame.loc[[3, 850], "stage"] = np.nan, None
    results, complete = fit("ill", frame), frame.dropna()
    assert_equal(results["coefficients"], pooled(complete, "ill", design(complete)))
    assert results["regression"]["incomplete_rows"] == 4
    assert any("missing value: 4 of 900" in own for own in results["notices"])


def test_where_most_rows_are_incomplete_their_gaps_get_a_term(fit, patients):
    frame = patients.assign(age=patients.age.mask(patients.index % 3 > 0))
    results = fit("ill", frame, data=ONCE)
    x = design(frame.fillna({"age": frame.age.mean()})).assign(
        **{"age=(missing)": frame.age.isna()}
    )
    assert_equal(results["coefficients"], pooled(frame, "ill", x.astype(float)))
    assert any("600 of 900 rows have a missing value" in own for own in results["notices"])


def test_separation_and_collinearity_are_named_and_other_terms_stand(fit, patients):
    frame = patients.assign(
        months=12 * patients.age + 6, ill=patients.ill * (patients.stage != "I")
    )
    results = fit("ill", frame, ["age", "income", "smoker", "stage", "months"], ONCE)
    table, said = by_term(results["coefficients"]), " ".join(results["notices"])
    for term, problem in {"months": "collinear", "stage=I": "separation"}.items():
        own = table.pop(term)
        assert (own["problem"], own["estimate"], own["se"], own["p"]) == (problem, None, None, None)
    assert 'no finite estimate for "stage=I"' in said and 'it follows from "age"' in said
    rest = frame[frame.stage != "I"]
    expected = pooled(rest, "ill", design(rest).drop(columns="stage=I"))
    assert_equal(table.values(), expected, 1e-4)


def test_complete_separation_leaves_no_estimate_until_a_penalty_is_set(fit, patients):
    frame = patients.assign(ill=1 * (patients.age + patients.income / 1e4 > 66))
    table = fit("ill", frame, data=ONCE)["coefficients"]
    assert {own["problem"] for own in table} == {"separation"}
    from sklearn.linear_model import LogisticRegression

    results = fit("ill", frame, ["age", "income"], ONCE, {"penalty": 2})
    x = frame[["age", "income"]]
    ridge = LogisticRegression(C=0.5, solver="newton-cholesky", tol=1e-10)
    slopes = ridge.fit((x - x.mean()) / x.std(ddof=0), frame.ill).coef_[0] / x.std(ddof=0)
    assert [own["estimate"] for own in results["coefficients"][1:]] == pytest.approx(list(slopes))


def test_a_tiny_site_is_in_masked_totals_and_out_of_bare_ones(fit, patients):
    frame = patients[:854]
    assert (frame.site == "e").sum() == 14
    masked, bare = (fit("ill", frame, data=ONCE, uplink={"secure": own}) for own in ("auto", False))
    assert_equal(masked["coefficients"], pooled(frame, "ill", design(frame)))
    assert "coefficients" not in masked["clients"]["e"]
    assert_equal(bare["coefficients"], pooled(frame[:840], "ill", design(frame[:840])))
    assert any('"e"' in own and "needs 18 people" in own for own in bare["notices"])


@pytest.mark.parametrize(
    "target, settings, words",
    [
        ("ill", {"data": {"reference": {"stage": "IV"}}}, 'has no level "IV"'),
        ("ill", {"data": {"reference": {"stag": "I"}}}, "is not among the inputs"),
        ("ill", {"data": {"reference": {"age": "60"}}}, "data.categories"),
        ("ill", {"schedule": {"fraction": 0.6}}, "schedule.fraction"),
        ("care", {"method": {"intercept": "random"}}, 'method.intercept to "site"'),
    ],
)
def test_what_cannot_work_is_refused_before_round_one(fit, target, settings, words):
    with pytest.raises(InputError, match=words):
        fit(target, **settings)
    assert not fit.out.exists()


def test_a_refit_adds_no_level_that_few_held_out_people_have(fit, patients):
    """The two fits' sums for that level would differ by just those people's rows."""
    frame = patients.assign(part=np.where(patients.index % 4, "train", "test"))
    rare = frame.index[(frame.part == "test") & (frame.stage == "I")]
    frame.loc[rare[2:], "part"] = "train"
    results = fit("ill", frame, data={"split": "part"}, refit=True)
    kept = frame.drop(rare[:2])
    assert_equal(results["coefficients"], pooled(kept, "ill", design(kept)))
    assert any("2 of 900 rows are left out" in own for own in results["notices"])


def test_compare_starts_it_from_settings_that_bear_collinearity_and_separation(patients, tmp_path):
    frame = patients.assign(months=12 * patients.age, ill=patients.ill * (patients.stage != "I"))
    data = {"target": "ill", "client": "site"}
    columns = ["site", "ill", "age", "months", "stage"]
    context = load_context(experiment_from({"data": data}), frame[columns], {})
    (space,) = (own for own in list_contenders(context) if own.name == "glm")
    assert space.values.keys() == {"method.penalty", "method.intercept"}
    assert "glm" not in [own.method.name for own in context.learners()]
    quick = {"workers": 1, "progress": False, "baselines": [], "report": {"html": False}}
    method = space.at(space.first).method.model_dump(exclude_none=True)
    results = unalike.run(frame[columns], tmp_path / "run", data=data, method=method, **quick)
    assert not any("problem" in own for own in results["coefficients"])
    assert results["summary"]["weighted"] > 0.7


@pytest.mark.parametrize("secure, usual", [("auto", 0), (False, 0), (False, 2)])
def test_a_number_that_few_people_differ_in_does_not_single_them_out(fit, patients, secure, usual):
    """Otherwise the Hessian's line for it would be a multiple of that person's row."""
    frame = patients.assign(part=np.where(patients.index % 4, "train", "test"), stays=usual)
    common = (frame.part == "train") if secure else (frame.site != "a")
    frame.loc[common, "stays"] = frame.index[common] % 3
    frame.loc[4, "stays"] = 7
    inputs, data = ["age", "stays"], {"split": "part"}
    results = fit("ill", frame, inputs, data, refit=True, uplink={"secure": secure})
    kept = frame.drop(4)
    assert results["regression"]["withheld_rows"] == 1
    assert_equal(results["coefficients"], pooled(kept, "ill", kept[inputs].assign(intercept=1)))


def test_a_site_whose_target_is_the_same_for_all_but_few_sends_no_bare_sums(fit, patients):
    frame = patients.assign(
        cost=patients.cost.where((patients.site != "e") | (patients.index == 850), 0)
    )
    results = fit("cost", frame, data=ONCE, uplink={"secure": False})
    assert_equal(results["coefficients"], pooled(frame[:840], "cost", design(frame[:840])))


def test_an_exposure_that_is_rare_at_every_site_is_still_a_term(fit, patients):
    exposed = patients.groupby("site").cumcount() < 4
    frame = patients.assign(drug=1 * exposed, intercept=patients.income)
    results = fit("ill", frame, ["age", "drug", "intercept"], ONCE)
    x = frame[["age", "drug"]].assign(intercept=1, **{"intercept (column)": frame.income})
    assert_equal(results["coefficients"], expected := pooled(frame, "ill", x))
    found = unalike.predict(fit.out, frame[exposed], client="b")["p_1"].to_numpy()
    assert found == pytest.approx(expected.fittedvalues[exposed].to_numpy(), rel=1e-4)
