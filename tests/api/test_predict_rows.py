import csv

import numpy as np
import polars as pl
import pytest

import unalike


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
