"""A regression across real sites."""

import pytest
from deploy.federations import until

pytestmark = pytest.mark.slow


def asked(real, name="a"):
    log = real.lines(name, "log.jsonl")
    return [own.get("op") for own in log if own["event"] == "task-received"]


def test_masked_sites_get_the_simulations_table_through_kills(across, settings, simulated):
    own = settings(method={"name": "glm", "intercept": "site"}, model={"name": None})
    real = across(own)
    for name, op in (("hub", "step"), ("b", "finish")):
        until(lambda op=op: op in asked(real) or not real.alive("hub"))
        real.kill(name)
        real.restart(name)
    expected, hub = simulated(own), real.finish().results("hub")
    assert hub["regression"]["held_out_rows"] > 0
    for found, wanted in zip(hub["coefficients"], expected["coefficients"], strict=True):
        assert found["term"] == wanted["term"]
        for key in ("estimate", "se", "q"):
            assert found.get(key) == pytest.approx(wanted.get(key), rel=1e-9)
    for name in "abcd":
        site, wanted = real.results(name), expected["clients"][name]
        assert site["coefficients"] == hub["coefficients"]
        for key in ("digest", "coefficients", "intercept"):
            assert site["clients"][name][key] == wanted[key]
        assert not {"coefficients", "intercept"} & hub["clients"][name].keys()
        sent = [line for line in real.lines(name, "log.jsonl") if line.get("op") == "step"]
        assert {channel for line in sent for channel in line.get("sends", ())} == {"@secure"}
