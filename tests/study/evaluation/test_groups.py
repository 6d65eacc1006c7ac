import polars as pl
import pytest
from sklearn.metrics import recall_score

import unalike


def test_true_positive_rates_by_column_and_by_named_clients_are_scikit_learns(go, sites, ill):
    data = ill | {"report_by": ["job"], "ignore": ["cost", "job"], "positive": "yes"}
    groups = {"north": ["a", "b"], "south": ["c"]}
    run = go(sites, rounds=8, model="linear", data=data, report={"groups": groups})
    tests = pl.read_csv(sites).filter(part="test").partition_by("site")
    rows = pl.concat(
        own.with_columns(unalike.predict(run.path, own, own["site"][0])["prediction"])
        for own in tests
    )

    def rate(picked):
        own = rows.filter(picked)
        return recall_score(own["ill"], own["prediction"], pos_label="yes")

    named, by_job = run.results["groups"]
    rates = {job: rate(pl.col("job") == job) for job in ("cook", "nurse", "pilot")}
    assert {job: own["tpr"] for job, own in by_job["groups"].items()} == pytest.approx(rates)
    assert by_job["tpr_gap"] == pytest.approx(max(rates.values()) - min(rates.values()))
    assert named["groups"]["north"]["tpr"] == pytest.approx(rate(pl.col("site").is_in(["a", "b"])))
    assert named["groups"]["south"]["score"] == pytest.approx(run.clients["c"]["score"])


def test_a_column_with_too_many_values_is_refused(go, sites, ill):
    with pytest.raises(unalike.InputError, match="Add a column with fewer"):
        go(sites, data=ill | {"report_by": ["cost"]})
