"""The audit of both sides of a private run across real sites."""

import pytest

from unalike.api.auditing import audit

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
