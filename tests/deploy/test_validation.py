"""Refitting and outside validation across real sites."""

import pytest

pytestmark = pytest.mark.slow


def test_a_refit_ends_as_in_the_simulation(across, settings, simulated):
    own = settings(refit=True, fallback=True, baselines=["alone"])
    real = across(own)
    expected = simulated(own)
    assert real.finish().digests() == {n: c["digest"] for n, c in expected["clients"].items()}
    assert real.results("a")["refitted"] == real.results("hub")["refitted"] == ["fedavg", "alone"]
    assert "validation and test rows too" in " ".join(real.said("a").split())
