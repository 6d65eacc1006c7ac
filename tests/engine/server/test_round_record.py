import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

import unalike
from unalike.core.vectors import flat
from unalike.engine.server import round_record


def test_diagnostics_thin_out():
    diagnosed = [r for r in range(1, 50) if round_record.is_diagnosed(r)]
    assert diagnosed == [1, 2, 4, 6, 8, 12, 16, 24, 32, 48]


def test_drift_is_each_updates_length_and_its_cosine_with_the_others(go, clouds, traffic):
    data = clouds()
    run = go(data, rounds=2, method="fedavg-ft", report={"html": True})
    updates = {name: flat(up["update"]) for round, name, _, up in traffic if round == 2}
    others = sum(len(data[name]["train"][1]) * u for name, u in updates.items() if name != "c1")
    expected = [updates["c1"].norm(), torch.cosine_similarity(updates["c1"], others, 0)]
    assert run.lines()[1]["drift"]["c1"] == pytest.approx(list(map(float, expected)), rel=1e-3)
    assert run.lines()[1]["loss"] < run.lines()[0]["loss"]
    assert run.digests == go(data, rounds=2, method="fedavg-ft").digests


def test_features_are_drawn_on_their_principal_axes():
    x = torch.randn(10, 5, generator=torch.Generator().manual_seed(0))
    own = [{"loss": torch.tensor(1.0), "features": f, "y": torch.arange(5)} for f in x.split(5)]
    drawn = round_record.summarise_diagnostics(dict(zip("ab", own)))["feature_means"]
    found = np.array(drawn["a"] + drawn["b"])[:, :2]
    np.testing.assert_allclose(abs(found), abs(PCA(2).fit_transform(x)), atol=2e-3)


def test_a_run_that_blows_up_in_float64_still_gets_its_advice(go, sites, cost):
    train = {"lr": 1e6, "dtype": "float64"}
    with pytest.raises(unalike.InputError, match="Lower train.lr"):  # noqa: RUF043
        go(sites, data=cost, rounds=30, model="linear", train=train, report={"html": True})
