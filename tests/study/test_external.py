"""A client that is left out has no say in the model that is scored on it."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import unalike
from unalike.cli.results import print_results
from unalike.config.experiment import Experiment
from unalike.study import external
from unalike.study.external import deal_folds

QUICK = {"target": "ill", "client": "site", "workers": 1, "progress": False, "trees": False}
QUICK |= {"rounds": 2, "model": "linear", "baselines": []}


def make_frame(seed=3):
    draw, site = np.random.default_rng(seed), np.repeat(list("abc"), 120)
    x, job = draw.normal(size=(2, 360)), draw.choice(["cook", "nurse"], 360)
    signal = x[0] - x[1] / 2 + (job == "cook") + draw.logistic(size=360)
    columns = {"site": site, "u": x[0] + (site == "c"), "v": x[1], "job": job}
    return pl.DataFrame(columns | {"ill": (signal > 0.5).astype(int)})


def compare(frame, out, **more):
    keys = {"external": True, "methods": ["fedavg", "ditto"], "grid": {"train.lr": [0.1, 0.5]}}
    return unalike.compare(frame, out, **QUICK, compare=keys, **more)


def test_its_labels_and_inputs_change_nothing_in_the_model(tmp_path, capsys):
    frame, at_c = make_frame(), pl.col("site") == "c"
    other = frame.with_columns(
        ill=pl.when(at_c).then(1 - pl.col("ill")).otherwise("ill"),
        u=pl.when(at_c).then(pl.col("u") * 1.3 - 2).otherwise("u"),
        job=pl.when(at_c & (pl.col("v") > 0)).then(pl.lit("pilot")).otherwise("job"),
        w=pl.when(at_c).then(pl.col("v") ** 2),
    )[:-17]
    first = compare(frame, tmp_path / "first", refit=True)
    second = compare(other, tmp_path / "second", refit=True, report={"html": False})
    before, after = first["external"], second["external"]
    for key in ("digest", "training"):
        assert before["c"][key] == after["c"][key]
    assert before["c"]["score"] > 0.7 > 0.4 > after["c"]["score"]
    assert before["a"]["digest"] != after["a"]["digest"]

    assert [own["rows"] for own in before.values()] == [120] * 3
    for own in before.values():
        assert own["interval"][0] < own["score"] < own["interval"][1]
        assert own["training"]["method"]["name"] in ("fedavg", "ditto")
    scores = [own["score"] for own in before.values()]
    assert first["external_summary"]["mean"] == pytest.approx(np.mean(scores))
    assert pl.read_csv(tmp_path / "first/tables/external.csv")["score"].to_list() == scores
    assert "Outside validation" in (tmp_path / "first/report.html").read_text()
    print_results(first)
    assert "left out" in capsys.readouterr().out


def test_a_regression_is_that_of_all_the_other_clients_rows(tmp_path):
    frame, own = make_frame(), QUICK | {"model": None, "rounds": None, "report": {"html": False}}
    frame = pl.concat([frame, make_frame(seed=4).filter(site="a").with_columns(site=pl.lit("d"))])
    own = {key: value for key, value in own.items() if value is not None}
    found = unalike.run(frame, tmp_path, **own, method="glm", compare={"external": True})
    x = frame.select("u", "v", pl.col("job") == "cook").to_numpy()
    for name, entry in found["external"].items():
        out, y = (frame["site"] == name).to_numpy(), frame["ill"].to_numpy()
        fit = LogisticRegression(C=np.inf, solver="newton-cholesky", tol=1e-10).fit(
            x[~out], y[~out]
        )
        chances = fit.predict_proba(x[out])[:, 1]
        assert entry["score"] == pytest.approx(roc_auc_score(y[out], chances), abs=1e-9)
        assert entry["calibration"]["predicted"] == pytest.approx(chances.mean(), abs=1e-6)
    assert list(found["external"]) == [*"abcd"]


def test_it_leaves_the_run_as_it_was_and_resumes(go, opened, tmp_path, monkeypatch):
    own, frame = {"target": "ill", "client": "site", "model": "linear"}, make_frame()
    plain, whole = go(frame, **own), go(frame, **own, compare={"external": True})
    assert (whole.digests, whole.summary) == (plain.digests, plain.summary)
    write = external.write_json

    def stop(path, content):
        if path.name == "1.json":
            raise KeyboardInterrupt
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(external, "write_json", stop)
        go(frame, **own, compare={"external": True}, out=tmp_path / "stopped")
    unalike.resume(tmp_path / "stopped", frame, workers=1, progress=False)
    assert opened(tmp_path / "stopped").results["external"] == whole.results["external"]
    assert not (tmp_path / "stopped/checkpoints").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"method": "fedper"}, "there is none under"),
        ({"method": "ifca"}, "there is none under"),
        ({"method": "pfedes", "model": ["mlp", "linear"]}, "whose models differ"),
    ],
)
def test_what_gives_a_stranger_no_model_is_refused(go, clouds, tmp_path, changes, words):
    with pytest.raises(unalike.InputError, match=words):
        go(clouds(), compare={"external": True}, out=tmp_path / "out", **changes)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("asked", "clients", "folds"), [(True, 40, 40), (True, 999, 10), (3, 7, 3)]
)
def test_each_client_is_left_out_once_in_few_folds(asked, clients, folds):
    names = [str(number) for number in range(clients)]
    dealt = deal_folds(Experiment().but(compare={"external": asked}), names)
    assert len(dealt) == folds
    assert sorted(name for own in dealt for name in own) == sorted(names)
