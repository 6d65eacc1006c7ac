"""What the two ends book, up and down."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from unalike.aggregation.compression import Downlink
from unalike.aggregation.robust import corrupt_among, corrupted, flipped
from unalike.aggregation.uplink import Uplink
from unalike.config.experiment import Compression, Corruption, UplinkSettings
from unalike.core.channels import Channel
from unalike.core.messages import decode, encode
from unalike.core.task import Task

LIKE = {"w": torch.zeros(12, 20, dtype=torch.float64), "n": torch.tensor(0)}
CHAINS = [{"top_k": 0.1, "bits": 2}, {"random_k": 0.2}, {"rank": 1, "bits": 4}]


def noise(seed):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal((12, 20)))


def arrives(compress, kind, tick, tensor, state):
    channels = {"c": Channel(LIKE, kind=kind)}
    uplink = Uplink(UplinkSettings(compress=compress), channels, 0, tick)
    packed, error = uplink.send({"c": {"w": tensor, "n": torch.tensor(2**40 + 1)}}, state)
    back = uplink.restore(decode(encode(packed)))["c"]
    assert back["n"].item() == 2**40 + 1
    return back["w"], error


@pytest.mark.parametrize("chain", CHAINS, ids="+".join)
def test_what_arrived_and_what_is_owed_add_up_to_what_was_meant(chain):
    state = {}
    total = sum(arrives(chain, "update", tick, noise(tick), state)[0] for tick in range(12))
    owed = state["@residual.c"]["w"]
    torch.testing.assert_close(total + owed, sum(map(noise, range(12))))
    assert owed.norm() > 1


def test_without_feedback_nothing_is_kept_and_the_error_is_the_share_left_out():
    state = {}
    back, error = arrives({"top_k": 0.1, "feedback": False}, "update", 1, noise(0), state)
    assert state == {} and error == pytest.approx(float((back - noise(0)).norm() / noise(0).norm()))


@pytest.mark.parametrize("chain", CHAINS, ids="+".join)
def test_a_clients_ledger_total_is_just_what_the_server_has_booked(chain):
    state, booked = {"c": {"w": LIKE["w"]}}, 0
    for tick in range(6):
        increment, state["c"] = noise(tick) - state["c"]["w"], {"w": noise(tick)}
        booked += arrives(chain, "ledger", tick, increment, state)[0]
        torch.testing.assert_close(state, {"c": {"w": booked}})


def test_values_travel_whole():
    assert torch.equal(arrives({"bits": 1}, "value", 1, noise(0), {})[0], noise(0))


@pytest.mark.parametrize("chain", CHAINS, ids="+".join)
def test_the_downlinks_mirrors_agree_and_catch_up_with_a_model_at_rest(chain):
    layout, ours, theirs = SimpleNamespace(buffers={"norm.var"}), {}, {}
    for tick in range(70):
        exact = {"norm.var": torch.full((5,), 1e-3 / (tick + 1)), "n": torch.tensor(tick)}
        exact["share"] = torch.tensor(tick / 7)
        message = {"model": {"w": noise(min(tick, 1))} | exact}
        link = Downlink(Compression(**chain), layout, (0, tick))
        content = encode(link.pack(message, ours))
        got = link.unpack(decode(content), theirs)["model"]
        assert encode(ours) == encode(theirs)
        assert all(torch.equal(got[name], own) for name, own in exact.items())
        assert (len(content) < len(encode(message)) / 2) == (tick > 0)
    assert (got["w"] - noise(1)).norm() < 0.02 * noise(1).norm()


def spoiled(**settings):
    channels = {"update": Channel(LIKE, kind="update"), "loss": Channel(None)}
    reply = {"update": {"w": noise(0), "n": torch.tensor(3)}, "loss": {"x": torch.tensor(0.5)}}
    found = corrupted(reply, channels, Corruption(fraction=1, **settings), np.random.default_rng(1))
    assert found["update"]["n"] == 3 and found["loss"]["x"] == 0.5
    return found["update"]["w"]


def test_each_corruption_does_what_it_is_named_for():
    assert torch.equal(spoiled(kind="sign-flip"), -noise(0))
    assert torch.equal(spoiled(kind="sign-flip", factor=4), -4 * noise(0))
    assert torch.equal(spoiled(kind="scale"), 10 * noise(0))
    added = spoiled(kind="noise", factor=3) - noise(0)
    assert added.norm() / noise(0).norm() == pytest.approx(3, rel=0.15)
    assert abs(torch.cosine_similarity(added.flatten(), noise(0).flatten(), dim=0)) < 0.2
    assert spoiled(kind="nan").isnan().all()
    assert torch.equal(spoiled(kind="label-flip"), noise(0))
    assert flipped(torch.arange(4), Task((1,), 4)).tolist() == [3, 2, 1, 0]
    assert flipped(torch.tensor([1.5]), Task((1,), None)).tolist() == [-1.5]


def test_who_is_corrupt_follows_from_the_seed_and_not_from_the_order():
    names, fifth = [f"c{i}" for i in range(20)], Corruption(fraction=0.2)
    found = corrupt_among(fifth, names, 0)
    assert len(found) == 4 and found == corrupt_among(fifth, names[::-1], 0)
    assert found != corrupt_among(fifth, names, 1)
    assert len(corrupt_among(Corruption(fraction=0.001), names, 0)) == 1
