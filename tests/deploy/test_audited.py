"""The audit of both sides of a private run across real sites."""

import polars as pl
import pytest

from unalike.api.audit import audit

SCHEMA = {"classes": ["no", "yes"], "columns": {"age": [18, 30], "dose": [0, 2]}}


@pytest.mark.slow
def test_both_logs_list_the_same_replies_and_a_site_attacks_its_own_model(across, settings):
    privacy = {"level": "record", "epsilon": 1.0}
    own = settings(rounds=2, data={"schema": SCHEMA}, train={"batch_size": 500})
    real = across(own | {"uplink": {"privacy": privacy, "secure": True}}).finish()
    site = audit(real.folder / "a", witness=real.hub, confidence=1 - 1e-7)
    hub = audit(real.hub, witness=real.folder / "a")
    messages = site["sent"]["sites"]["a"]["messages"]
    assert messages == hub["sent"]["sites"]["a"]["messages"] and hub["leakage"] is None
    # The secure sum sends each update under a mask, and never on its own channel.
    assert not any("update" in own["channels"] for own in messages)
    assert [own["replies"] for own in messages if own["op"] == "train"] == [2]
    attacked, inverted = site["leakage"]["models"]["shared"], site["leakage"]["reconstruction"]
    assert attacked["membership"]["epsilon_at_least"] < attacked["epsilon_allowed"] <= 1
    assert inverted["hidden_by_secure_sum"] and inverted["views"]["sent"]["error"] > 0.01


@pytest.mark.slow
def test_a_site_that_chose_alone_has_all_that_it_sent_judged(across, settings, files):
    # With its labels the wrong way round, the others' models are of no use to "a".
    pl.read_csv(files["a"]).with_columns(
        pl.col("ill").replace({"yes": "no", "no": "yes"})
    ).write_csv(files["a"])
    compare = {"methods": ["fedavg", "fedavgm"], "trials": 1, "blend": False}
    real = across(settings(method=None, compare=compare, rounds=10), "--compare").finish()
    assert real.results("a")["clients"]["a"]["choice"] == {"alone": 1}
    found = audit(real.folder / "a")
    assert found["leakage"]["inverted"] == ["fedavg", "fedavgm"]
    assert found["leakage"]["reconstruction"]["hidden_by_secure_sum"]
    assert "send nothing" not in str(found)
    assert all(own["holds"] for own in found["sent"]["sites"]["a"]["messages"])
