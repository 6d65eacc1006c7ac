"""Deadlines, buffers and adaptive work, on a model of one number."""

import pytest
import torch
from drill import taking
from pytest import approx
from torch import nn

from unalike import InputError
from unalike.core.messages import encode
from unalike.engine.requests import NO_MEMORY
from unalike.engine.schedule import NO_QUORUM

TARGETS, TIMES = [1, 2, 4, 8], taking(1, 2, 3, 10)


@pytest.mark.parametrize(
    ("schedule", "used", "closed"),
    [
        ({"deadline": 3.5}, 3, 3.5),
        ({"deadline": 99}, 4, 10),
        ({"deadline": 1.5}, 2, 2),
        ({"deadline": 1.5, "quorum": 0.25}, 1, 1.5),
        ({"quorum": 0.75}, 3, 3),
        ({"fraction": 0.5, "overselect": 2}, 2, 2),
    ],
)
def test_a_round_closes_at_its_deadline_its_quorum_or_its_full_count(drill, schedule, used, closed):
    run = drill(TARGETS, trace=TIMES, schedule={"kind": "deadline"} | schedule).run(1)
    (line,) = run.lines
    assert (line["answered"], line["late"]) == (list("abcd"[:used]), list("abcd"[used:]))
    assert line["clock"] == approx(closed) and run.w == approx(sum(TARGETS[:used]) / used / 2)
    assert all(line["bytes"][name][0] == 0 < line["bytes"][name][1] for name in line["late"])


def test_without_a_quorum_nothing_changes_and_the_log_says_why(drill):
    schedule, trace = {"kind": "deadline", "quorum": 0.75}, "client,dropout\nc,1\nd,1\n"
    run = drill(TARGETS, trace=trace, schedule=schedule, method={"name": "scaffold"}).run(1)
    assert run.w == 0 and run.state("a") == {} and NO_QUORUM in run.lines[0]["note"]


def buffered(drill, method="fedbuff", **schedule):
    """Client a lands at 1, 2, 3 and so on, and b at 2.5, when the server is two steps on."""
    method = {"name": method} | ({"alpha": 0.5, "mu": 0.0} if method == "fedasync" else {})
    return drill([4, -8], trace=taking(1, 2.5), method=method, schedule=schedule).run(2)


@pytest.mark.parametrize(("power", "discount"), [(None, 3**-0.5), (0, 1), (2, 1 / 9)])
def test_fedbuff_discounts_an_update_by_its_staleness(drill, power, discount):
    run = buffered(drill, staleness=power)
    second = 2 + (4 - 2) / 2
    assert run.figures("staleness", 2) == {"b": 2, "a": 1}
    of_a = 2 ** -(0.5 if power is None else power)
    assert run.w == approx(second + discount * -4 + of_a * (4 - second) / 2)
    assert [line["clock"] for line in run.lines] == approx([2, 3])


def test_a_reply_beyond_the_bound_is_late_and_makes_no_step(drill):
    run = buffered(drill, max_staleness=1)
    assert run.lines[1]["late"] == ["b"] and run.w == approx(4 * (1 - 0.5**4))


def test_fedasync_mixes_in_each_model_by_alpha_times_its_discount(drill):
    w = 0.5 * 2
    w = second = (w + (w + 4) / 2) / 2
    for theirs, share in ((-4, 0.5 / 3**0.5), ((second + 4) / 2, 0.5 / 2**0.5)):
        w = (1 - share) * w + share * theirs
    assert buffered(drill, "fedasync").w == approx(w)


def test_fedasync_mixes_statistics_as_it_does_weights(drill):
    model = {"name": nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))}
    whole = drill([1], model=model).run(1).server["model"]
    mixed = drill([1], model=model, method={"name": "fedasync", "alpha": 0.25}).run(1)
    (name,) = (name for name in whole if name.endswith("running_mean"))
    torch.testing.assert_close(mixed.server["model"][name], whole[name] / 4)


def test_fedbuff_with_a_buffer_of_all_is_fedavg(drill):
    settings = {"sizes": [5, 30, 12, 7], "trace": TIMES, "model": {"name": "mlp-4"}}
    settings["train"] = {"lr": 0.05}
    ours = drill(TARGETS, method={"name": "fedbuff"}, schedule={"buffer": 4}, **settings).run(3)
    assert encode(ours.server) == encode(drill(TARGETS, **settings).run(3).server)


def test_the_default_buffer_is_large_enough_for_the_rule_and_a_given_one_must_be(drill):
    settings = {"method": {"name": "fedbuff"}, "uplink": {"robust": {"rule": "multi-krum"}}}
    assert drill([1] * 8, **settings).run(1).training.coordinator.sizes.awaited == 5
    with pytest.raises(InputError, match=r"needs 5 replies.*Raise schedule\.buffer"):
        drill([1] * 8, schedule={"buffer": 4}, **settings)


def test_a_slow_client_gets_the_steps_that_fit_four_fifths_of_the_deadline(drill):
    schedule = {"kind": "deadline", "deadline": 2.4, "adapt": "steps"}
    run = drill([0, 1], trace=taking(1, 10), schedule=schedule, train={"batch_size": 1}).run(2)
    assert [line["late"] for line in run.lines] == [["b"], []]
    assert run.figures("effort", 2) == approx({"b": 0.192})


def test_fewer_steps_are_really_taken_and_without_a_deadline_aim_at_the_median(drill):
    train, schedule = {"batch_size": 1, "lr": 0.1}, {"adapt": "steps"}
    run = drill([0, 0, 3], trace=taking(1, 1.9, 10), schedule=schedule, train=train).run(2)
    first = 1 - 0.9**10
    assert run.figures("seconds", 2) == approx({"a": 1, "b": 1.9, "c": 2})
    assert run.w == approx((2 * first * 0.9**10 + 3 + (first - 3) * 0.9**2) / 3)


def nested(drill, trace, widths, **schedule):
    settings = {"model": {"name": "mlp-32"}, "train": {"lr": 0.01, "batch_size": 1}}
    method = {"name": "heterofl", "widths": widths}
    return drill([1, 2, 3], trace=trace, method=method, schedule=schedule, **settings).run(3)


def test_a_slow_or_small_device_gets_a_width_that_it_can_manage(drill):
    trace = "client,speed,memory\nb,2.5,\nc,,0.003\n"
    run = nested(drill, trace, [1.0], kind="deadline", deadline=2, quorum=0.3, adapt="width")
    first, _, last = run.lines
    assert first["late"] == ["b"] and first["lost"] == {"c": NO_MEMORY}
    assert last["answered"] == ["a", "b", "c"]
    assert max(last["bytes"][name][1] for name in "bc") < last["bytes"]["a"][1] / 1.5


def test_a_narrow_client_that_is_in_time_keeps_all_its_steps(drill):
    run = nested(drill, taking(1, 4, 1), [1.0, 0.25], kind="deadline", deadline=2, adapt="steps")
    assert run.figures("effort", 3) == {} and run.lines[2]["late"] == []
