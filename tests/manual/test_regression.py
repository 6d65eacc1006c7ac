"""The how-to page on regression, followed from top to bottom."""

import polars as pl
import pytest
from manual.pages import ROOT, blocks, follow

PAGE = ROOT / "docs/regression.md"
TRUTH = {"age": 1.04, "smoker": 2, "stage=II": 1.5, "stage=III": 3}


@pytest.mark.slow
def test_four_files_lead_to_ratios_calibration_outside_validation_and_risks(tmp_path):
    follow(PAGE, tmp_path)
    said = " ".join((tmp_path / "said.txt").read_text().split())
    assert [own for own in blocks(PAGE, "text") if " ".join(own.split()) not in said] == []
    for run in ("odds", "survival"):
        table = pl.read_csv(tmp_path / run / "tables/coefficients.csv")
        found = {own["term"]: own for own in table.to_dicts()}
        for term, ratio in TRUTH.items():
            assert found[term]["ratio"] == pytest.approx(ratio, rel=3 * found[term]["se"])
    assert "<h2>Calibration</h2>" in (tmp_path / "odds/report.html").read_text()
    assert pl.read_csv(tmp_path / "odds/tables/external.csv")["score"].min() > 0.6
    risks, known = (pl.read_csv(tmp_path / file) for file in ("risks.csv", "hospitals/chur.csv"))
    observed = ((known["days"] <= 365) & (known["died"] == 1)).mean()
    assert risks["risk_by_365"].mean() == pytest.approx(observed, abs=0.05)
