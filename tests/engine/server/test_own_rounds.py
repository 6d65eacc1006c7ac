import numpy as np
import pytest

import unalike
from unalike.engine.server.coordinator import RoundServer


def uneven():
    """A large, noisy client that is done in a round, and a small, clean one that needs many."""
    draw = np.random.default_rng(0)
    weights = draw.normal(size=5)

    def rows(count, noise):
        x = draw.normal(size=(count, 5))
        return x, x @ weights + noise * draw.normal(size=count)

    big = {"train": rows(1500, 3), "validation": rows(3000, 3), "test": rows(50, 3)}
    return {
        "big": big,
        "small": {"train": rows(30, 0.3), "validation": rows(20, 0.3), "test": rows(200, 0.3)},
    }


SETTINGS = {"model": "linear", "method": "alone", "rounds": None, "train": {"lr": 0.05}}


def test_a_small_client_alone_is_not_stopped_by_a_large_one(go):
    run, small = go(uneven(), **SETTINGS), uneven()["small"]
    (x, y), (test_x, test_y) = small["train"], small["test"]
    fitted = np.linalg.lstsq(np.c_[x, np.ones(30)], y, rcond=None)[0]
    best = np.sqrt(np.mean((np.c_[test_x, np.ones(200)] @ fitted - test_y) ** 2))
    assert run.results["training"]["own_rounds"] == 1
    assert run.clients["small"]["score"] < 1.15 * best


def test_own_rounds_survive_a_stop(go, tmp_path, monkeypatch):
    whole, begin = go(uneven(), **SETTINGS), RoundServer.begin

    def interrupted(simulation, round):
        if round == whole.results["training"]["rounds"]:
            raise KeyboardInterrupt
        begin(simulation, round)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RoundServer, "begin", interrupted)
        go(uneven(), out=tmp_path / "out", **SETTINGS)
    assert unalike.resume(tmp_path / "out", uneven(), workers=1) == whole.results
