import csv

import numpy as np
import polars as pl
import pytest

import unalike
from unalike.aggregation.privacy import PrivacyBudget, Release
from unalike.deploy.https.audit_log import AuditLog


@pytest.fixture
def visits():
    draw = np.random.default_rng(0)
    dose = draw.uniform(1, 9, 200).round(3)
    return pl.DataFrame(
        {
            "id": [f"{row:04}" for row in range(200)],
            "site": draw.choice(["North", "South"], 200),
            "dose": dose,
            "seen": pl.Series(draw.integers(19000, 20000, 200)).cast(pl.Date),
            "job": draw.choice(["cook", "nurse"], 200),
            "state": np.where(dose > 5, "=high", "low"),
        }
    )


@pytest.fixture
def run(go, visits):
    return go(visits, target="state", client="site").path


def test_new_rows_keep_their_order_and_identifiers(run, visits, tmp_path, caplog):
    whole = unalike.predict(run, visits, "North")
    assert whole.columns[:2] == ["id", "prediction"] and whole["id"].equals(visits["id"])
    assert unalike.predict(run, visits.reverse(), "north").equals(whole.reverse())

    lines = ["JOB;Seen;Dose;ID;@note;prediction", "spy;;2,5;007;=1+1;x", ";;;;;", "cook;;?;-8;ok;y"]
    (tmp_path / "new.csv").write_text("\n".join(lines))
    frame = unalike.predict(run, tmp_path / "new.csv", "North", out=tmp_path / "out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header[:4] == ["ID", "'@note", "input_prediction", "prediction"]
    assert [row[:2] for row in rows] == [["007", "'=1+1"], ["", ""], ["-8", "ok"]]
    assert {row[3] for row in rows} <= {"'=high", "low"}
    assert frame["@note"][0] == "=1+1" and frame["p_low"].is_finite().all()
    assert '"spy"' in caplog.text


@pytest.mark.parametrize(
    "content",
    [
        b"name,dose\nAda,2\n",
        b"id,prediction,p_a,p_b,checked\n1,a,1,0,yes\n",
        b"prediction,p_value\n1,0.05\n",
        b"PAR1\x00\xff\xfe",
        b'"' + b"x" * 200_000,
    ],
    ids=["data", "annotated", "like-named", "binary", "one-long-cell"],
)
def test_a_file_that_is_not_predictions_is_replaced_only_when_asked(run, visits, tmp_path, content):
    (out := tmp_path / "other.csv").write_bytes(content)
    with pytest.raises(unalike.InputError, match="--overwrite"):
        unalike.predict(run, visits, "North", out=out)
    assert out.read_bytes() == content
    unalike.predict(run, visits, "North", out=out, overwrite=True)
    assert len(pl.read_csv(out)) == 200


@pytest.mark.parametrize("content", ["", "prediction\n1.5\n", '"a\nb",prediction,p_x,p_y\n'])
def test_an_empty_file_and_earlier_predictions_are_replaced(run, visits, tmp_path, content):
    (out := tmp_path / "out.csv").write_text(content)
    for rows in (200, 3):
        unalike.predict(run, visits[:rows], "North", out=out)
        assert len(pl.read_csv(out)) == rows


def test_the_input_a_log_and_a_budget_are_never_replaced(run, visits, tmp_path):
    visits.write_csv(source := tmp_path / "new.csv")
    AuditLog.open(tmp_path / "log.jsonl").add("sent")
    PrivacyBudget.open(tmp_path / "0.json", 8, 1e-5).spend(Release(5.0, 1.0))
    (tmp_path / "link.csv").symlink_to("log.jsonl")
    for name in ("new.csv", "log.jsonl", "log.head", "0.json", "link.csv", run / "results.json"):
        before = (out := tmp_path / name).read_bytes()
        with pytest.raises(unalike.InputError, match="Change --out"):
            unalike.predict(run, source, "North", out=out, overwrite=True)
        assert out.read_bytes() == before


def test_one_row_is_read_by_what_it_shows_or_by_a_key(run, tmp_path):
    def predicted(text, **data):
        (tmp_path / "new.csv").write_text(text)
        return unalike.predict(run, tmp_path / "new.csv", "North", data=data)["p_low"].item()

    clean = predicted("dose,seen,job\n1.25,2024-02-01,cook")
    assert predicted("dose;seen;job\n1,25;01.02.2024;Cook") == clean
    doubtful = "dose;seen;job\n1,250;01/02/2024;cook"
    with pytest.raises(unalike.InputError, match=r'line 2: "dose".*data\.decimal'):
        predicted(doubtful)
    assert predicted(doubtful, decimal=",", dates="day-first") == clean
    with pytest.raises(unalike.InputError, match='no column "dose"'):
        predicted("seen,job\n2024-02-01,cook")
