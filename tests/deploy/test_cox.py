"""Cox regression across real sites."""

import polars as pl
import pytest

import unalike

pytestmark = pytest.mark.slow


def test_masked_sites_get_the_simulations_fit_and_keep_their_own_times(
    across, settings, simulated, files
):
    for file in files.values():
        rows = pl.read_csv(file)
        rows.with_columns(days=1 + pl.int_range(len(rows)) * 37 % 90).write_csv(file)
    data = {"target": "days", "event": "ill"}
    own = settings(method={"name": "cox"}, model={"name": None}, data=data)
    real, expected = across(own), simulated(own)
    hub = real.finish().results("hub")
    assert hub["regression"]["survival"] == expected["regression"]["survival"] is not None
    for found, wanted in zip(hub["coefficients"], expected["coefficients"], strict=True):
        for key in ("estimate", "se", "ph_p"):
            assert found.get(key) == pytest.approx(wanted.get(key), rel=1e-8)
    assert real.results("a")["clients"]["a"]["survival"] == expected["clients"]["a"]["survival"]
    assert "survival" not in hub["clients"]["a"]
    assert "Hazard ratios" in real.said("hub") and "here alone" in real.said("a")
    sent = [line for line in real.lines("a", "log.jsonl") if line.get("op") == "finish"]
    assert {channel for line in sent for channel in line.get("sends", ())} == {"@secure"}
    risks = unalike.predict(real.folder / "a", files["a"], "a", horizon=45)["risk_by_45"]
    assert 0 < risks.min() < risks.max() < 1
