import json
import shutil
import sys

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import mean_poisson_deviance, roc_auc_score, root_mean_squared_error

import unalike
from unalike.cli.main import main

QUICK = {"rounds": 4, "baselines": [], "model": "linear", "method": "fedavg", "workers": 1}
QUICK |= {"train": {"lr": 0.3}, "report": {"html": False}, "trees": False, "progress": False}
DOSE = "<b>dose</b>"


def patients(count, seed, sites="a", first_day=19_000):
    draw = np.random.default_rng(seed)
    site = draw.choice(list(sites), count)
    age, dose = draw.normal(50 + 15 * (site == "b"), 10), draw.lognormal(1, 0.3, count)
    risk = (age - 55) / 5 + draw.logistic(size=count)
    columns = {"site": site, "age": age.round(3), DOSE: dose.round(4)}
    columns["job"] = draw.choice(["cook", "nurse", "pilot"], count)
    columns["seen"] = pl.Series(draw.integers(first_day, first_day + 90, count)).cast(pl.Date)
    return pl.DataFrame(columns | {"ill": np.where(risk > 0, "yes", "no")})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    patients(900, 0, "ab").write_csv(folder / "rows.csv")
    unalike.run(folder / "rows.csv", folder / "run", target="ill", client="site", **QUICK)
    return folder / "run"


@pytest.fixture
def later():
    return patients(300, 1, first_day=19_400)


def kinds(findings):
    return {(own["column"], own["kind"]) for own in findings}


def test_training_rows_among_the_new_ones_are_counted(run, later):
    trained = json.loads((run / "results.json").read_text())["clients"]["a"]["rows"]["train"]
    so_far = pl.concat([patients(900, 0, "ab"), later])
    assert f"{trained} of these rows were" in " ".join(
        unalike.evaluate(run, so_far, "a")["notices"]
    )
    assert not unalike.evaluate(run, later, "a")["notices"]


def test_unchanged_rows_get_the_score_of_predict_and_no_alarm(run, later):
    files = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    found = unalike.evaluate(run, later, "A")
    said = unalike.predict(run, later, "a")
    auc = roc_auc_score(later["ill"] == "yes", said["p_yes"])
    assert (found["metric"], found["score"]) == ("auc", pytest.approx(auc))
    assert found["score_interval"][0] < auc < found["score_interval"][1] < auc + 0.06
    trained = json.loads((run / "results.json").read_text())["clients"]["a"]["score"]
    assert found["at_training"]["score"] == trained
    assert found["metrics"]["accuracy"]["score"] == pytest.approx(
        (said["prediction"] == later["ill"]).mean()
    )
    assert found["calibration"]["predicted"] == pytest.approx(said["p_yes"].mean())
    assert found["at_training"]["calibration"]["rows"] == found["at_training"]["test_rows"]
    assert (found["drift"], found["outcomes"], found["alarm"]) == ([], [], False)
    age = next(own for own in found["columns"] if own["column"] == "age")
    assert age["now"]["mean"] == pytest.approx(later["age"].mean(), abs=0.01)
    assert files == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


def test_the_reference_is_the_clients_own_rows_and_so_are_the_new_ones(run, later):
    assert ("age", "level") in kinds(unalike.evaluate(run, later.drop("site"), "b")["drift"])
    both = patients(500, 2, "ab")
    found = unalike.evaluate(run, both, "b")
    assert (found["rows"], found["alarm"]) == ((both["site"] == "b").sum(), False)


def test_a_file_that_predict_refuses_is_a_finding_with_or_without_labels(run, later):
    rows = later.with_columns(pl.col(DOSE) * 1000).drop("ill")
    with pytest.raises(unalike.InputError, match="outside what training saw"):
        unalike.predict(run, rows, "a")
    found = unalike.evaluate(run, rows, "a")
    assert kinds(found["drift"]) == {(DOSE, "level"), (DOSE, "range")}
    assert found["score"] is None and found["alarm"] and "its units" in found["drift"][0]["text"]
    assert not unalike.evaluate(run, rows, "a", data={"confirm": [DOSE]})["alarm"]


def test_gaps_are_seen_where_the_model_has_no_input_for_them(run, later):
    rows = later.with_columns(later["age"].scatter(range(40), None))
    assert kinds(unalike.evaluate(run, rows, "a")["drift"]) == {("age", "gaps")}


def test_a_fallen_score_and_other_outcomes_are_told_apart(run, later):
    shuffled = unalike.evaluate(run, later.with_columns(pl.col("ill").shuffle(0)), "a")
    assert kinds(shuffled["outcomes"]) == {(None, "score")} and not shuffled["drift"]
    rows = later.with_columns(
        ill=pl.when(pl.col("age") > 45).then(pl.lit("y")).otherwise(pl.lit("n"))
    )
    assert kinds(unalike.evaluate(run, rows, "a")["outcomes"]) == {("ill", "mix")}


def test_labels_may_be_missing_or_spelled_otherwise_but_not_unknown(run, later):
    some = later.with_columns(later["ill"].scatter(range(100), "").scatter(100, "maybe"))
    found = unalike.evaluate(run, some, "a")
    assert (found["rows"], found["labelled"]) == (300, 199)
    assert found["score"] == unalike.evaluate(run, later[101:], "a")["score"]
    other = later.with_columns(pl.col("ill").replace("yes", "sick"))
    with pytest.raises(unalike.InputError, match=r'row \d+: "ill" is "sick".*data.labels'):
        unalike.evaluate(run, other, "a")
    found = unalike.evaluate(run, other, "a", data={"labels": {"sick": "yes"}})
    assert found["score"] == unalike.evaluate(run, later, "a")["score"]
    assert unalike.evaluate(run, later.filter(ill="no"), "a")["score"] is None


def test_a_persons_rows_count_once(run, later):
    visits = (
        later[:25]
        .with_columns(patient_id=pl.int_range(25))
        .select(pl.all().repeat_by(40).explode())
    )
    found = unalike.evaluate(run, visits, "a")
    assert (found["rows"], found["people"], found["alarm"]) == (1000, 25, False)
    alone = unalike.evaluate(run, visits.drop("patient_id"), "a")
    assert alone["alarm"] and np.ptp(alone["score_interval"]) < np.ptp(found["score_interval"]) / 3


def test_the_command_tells_a_scheduler_and_writes_a_page_without_cells(
    run, later, tmp_path, monkeypatch, capsys
):
    def status(rows, *options):
        rows.write_csv(tmp_path / "new.csv")
        arguments = ["evaluate", run, tmp_path / "new.csv", "--client", "a", *options]
        monkeypatch.setattr(sys, "argv", ["unalike", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, capsys.readouterr().out

    page = tmp_path / "page.html"
    code, said = status(later, "--out", page)
    assert code == 0 and said.startswith("No alarm")
    drifted = later.with_columns(later["job"].scatter(range(60), "zookeeper"), pl.col(DOSE) + 1)
    code, said = status(drifted, "--json", "--out", page)
    assert code == 3 and ("job", "new values") in kinds(json.loads(said)["drift"])
    text = page.read_text()
    assert "&lt;b&gt;dose" in text and DOSE not in text and "zookeeper" not in text + said
    assert status(later.drop("age"))[0] == status(later[:0])[0] == 2
    (tmp_path / "notes.html").write_text("mine")
    for taken in (tmp_path / "notes.html", tmp_path / "new.csv", run / "models/reference.jsonl"):
        assert status(later, "--out", taken)[0] == 2


def test_a_run_without_a_reference_reads_its_data_again_if_that_is_unchanged(run, later, tmp_path):
    copy = shutil.copytree(run.parent, tmp_path / "copy")
    (copy / "run/models/reference.jsonl").unlink()
    rows = later.with_columns(pl.col("age") + 6)
    assert unalike.evaluate(copy / "run", rows, "a") == unalike.evaluate(run, rows, "a")
    patients(900, 5, "ab").write_csv(copy / "rows.csv")
    found = unalike.evaluate(copy / "run", rows, "a")
    assert found["score"] and not found["columns"] and "no reference" in found["notices"][0]
    (copy / "run/models/reference.jsonl").write_text('{"client": "a", "peo')
    with pytest.raises(unalike.InputError, match="damaged"):
        unalike.evaluate(copy / "run", rows, "a")


def test_arrays_with_a_numeric_target(go, tmp_path):
    x = np.random.default_rng(0).normal(size=(600, 3)).astype(np.float32)
    y = 100 + 10 * x[:, 0] + x[:, 1] ** 2
    run = go({"a": (x[:200], y[:200]), "b": (x[200:400], y[200:400])}, model="linear").path
    x, y = x[400:] + np.float32([0, 0, 1]), y[400:]
    np.savez(tmp_path / "new.npz", x=x, y=y)
    error = root_mean_squared_error(y, unalike.predict(run, x, "a")["prediction"])
    for source in ((x, y), tmp_path / "new.npz"):
        found = unalike.evaluate(run, source, "a")
        assert found["score"] == pytest.approx(error, rel=1e-5)
        assert kinds(found["drift"]) == {("x[2]", "level")}


def follow_up(count, seed, rate=1.0, years=2.0):
    draw = np.random.default_rng(seed)
    x, exposure = draw.normal(size=count), draw.uniform(0.2, 1, count) * years
    time = draw.exponential(np.exp(-x) / rate)
    columns = {"site": draw.choice(["a", "b"], count), "x": x, "years": exposure}
    columns |= {
        "claims": draw.poisson(rate * exposure * np.exp(x / 2)),
        "w": draw.uniform(1, 3, count),
    }
    return pl.DataFrame(columns | {"days": np.minimum(time, exposure), "died": time < exposure})


def test_counts_go_by_their_rate_and_their_weights_and_not_by_their_exposure(go):
    columns, keys = ["site", "x", "years", "claims", "w"], {"exposure": "years", "weight": "w"}
    data = {"target": "claims", "client": "site", "task": "count"} | keys
    run = go(follow_up(1200, 0)[columns], data=data, model="linear").path
    rows = follow_up(900, 1, years=0.5).filter(site="a")
    found = unalike.evaluate(run, rows, "a")
    said = unalike.predict(run, rows.with_columns(years=1), "a")["prediction"] * rows["years"]
    deviance = mean_poisson_deviance(rows["claims"], said, sample_weight=rows["w"])
    assert found["score"] == pytest.approx(deviance) and not found["alarm"]
    assert found["calibration"]["predicted"] == pytest.approx(np.average(said, weights=rows["w"]))
    halved = unalike.evaluate(run, follow_up(900, 1, rate=0.5), "a")
    assert kinds(halved["outcomes"]) == {("claims per years", "level")}
    with pytest.raises(unalike.InputError, match='no column "years"'):
        unalike.evaluate(run, rows.drop("years"), "a")


def test_survival_is_scored_on_a_shorter_follow_up_without_an_alarm(go):
    data = {"target": "days", "event": "died", "client": "site"}
    run = go(follow_up(900, 0)["site", "x", "days", "died"], data=data, model="linear").path
    rows = follow_up(600, 1, years=0.4).filter(site="a")
    found, (x, days, died) = (
        unalike.evaluate(run, rows, "a"),
        rows["x", "days", "died"].to_numpy().T,
    )
    pairs = (days[:, None] < days) & (died[:, None] == 1)
    assert found["score"] == pytest.approx((x[:, None] > x)[pairs].mean()) and not found["alarm"]
    assert (
        unalike.evaluate(run, rows.with_columns(-pl.col("x")), "a")["outcomes"][0]["kind"]
        == "score"
    )


def test_a_clients_mapping_applies_to_its_inputs_and_its_labels(go, run, later):
    def exported(rows):
        return rows.with_columns(pl.col("age") / 8, pl.col("ill").replace("yes", "sick")).rename(
            {"ill": "CAD"}
        )

    keys = {"rename": {"CAD": "ill"}, "scale": {"age": 8}, "recode": {"ill": {"sick": "yes"}}}
    rows = pl.read_csv(run.parent / "rows.csv").drop("seen")
    a, b = (rows.filter(site=own).drop("site") for own in "ab")
    mapped = go({"a": exported(a), "b": b}, data={"target": "ill", "sites": {"a": keys}}).path
    clean = go({"a": a, "b": b}, target="ill").path
    found = unalike.evaluate(mapped, exported(later), "a")
    assert found["score"] and found | {"run": ""} == unalike.evaluate(clean, later, "a") | {
        "run": ""
    }
