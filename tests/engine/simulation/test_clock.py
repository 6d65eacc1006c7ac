"""The virtual clock, against arithmetic on paper."""

import pytest
from drill import NAMES
from pytest import approx

from unalike import InputError
from unalike.engine.requests import NO_MEMORY
from unalike.engine.simulation.clock import DROPPED, NO_BATTERY, OFFLINE, read_trace


def test_a_trip_is_its_rows_over_its_speed_and_its_bits_over_its_bandwidth(drill):
    clock, train = {"speed": 20, "bandwidth": 0.001}, {"epochs": 2}
    run = drill([1, 2], [10, 35], clock=clock, train=train).run(2)
    link = 8 * sum(run.lines[0]["bytes"]["a"]) / 1000
    assert run.figures("seconds") == approx({"a": 1 + link, "b": 3.5 + link}, rel=1e-4)
    assert run.figures("waited") == approx({"a": 2.5, "b": 0})
    assert [line["clock"] for line in run.lines] == approx([3.5 + link, 7 + 2 * link])


def test_memory_must_hold_three_copies_of_the_model(drill):
    run = drill([1, 2], trace="client,memory\na,0.000025\nb,0.000023\n").run(1)
    assert run.lines[0]["lost"] == {"b": NO_MEMORY} and run.w == 0.5


def test_a_battery_runs_out_in_mid_round_and_is_back_after_recharging(drill):
    run = drill([1, 2], trace="client,battery\nb,2.5\n", clock={"recharge": 2}).run(6)
    assert ["".join(line["answered"]) for line in run.lines] == ["ab", "ab", "a", "a", "a", "ab"]
    assert run.lines[2]["lost"] == {"b": NO_BATTERY} and run.figures("seconds", 3)["b"] == 0.5
    assert run.lines[3]["offline"] == run.lines[4]["offline"] == ["b"]


def test_a_trace_takes_clients_off_and_the_clock_waits_for_the_first_to_return(drill):
    rows = ["a,1.5,0,", "b,2,0,", "b,50,,0", "a,70,0,", "b,100,1,", "a,500,1,"]
    run = drill([1, 2], trace="client,time,availability,dropout\n" + "\n".join(rows)).run(4)
    assert run.lines[1]["lost"] == {"a": OFFLINE, "b": OFFLINE}
    assert [line["clock"] for line in run.lines] == approx([1, 2, 100, 101])
    assert run.lines[3]["answered"] == ["b"]


def test_bad_luck_does_not_skip_to_a_far_change_in_the_trace(drill):
    run = drill([1, 2], trace="client,time,availability\na,0,1e-9\nb,0,0\nb,9000,1\n").run(1)
    assert run.lines[0]["clock"] == 60


def test_chances_come_true_and_each_retry_sends_the_reply_again(drill):
    settings = {"clock": {"availability": 0.75}, "faults": {"dropout": 0.5}}
    lines = drill([1] * 16, schedule={"retries": 1}, **settings).run(12).lines
    asked, lost = (sum(len(line.get(key, ())) for line in lines) for key in ("asked", "lost"))
    assert asked / (16 * 12) == approx(0.75, abs=0.09) and lost / asked == approx(0.25, abs=0.1)
    assert {why for line in lines for why in line.get("lost", {}).values()} == {DROPPED}
    sent = {
        (line["ledger"][name].get("retries", 0), up)
        for line in lines
        for name, (up, _) in line["bytes"].items()
    }
    assert sent == {(0, once := min(sent)[1]), (1, 2 * once)}


@pytest.mark.parametrize(
    ("more", "order"),
    [
        ({"follows": "size"}, "bdca"),
        ({"follows": "label"}, "abcd"),
        ({"follows": "label", "correlation": -1}, "dcba"),
    ],
)
def test_a_spread_is_even_in_logarithms_and_follows_the_data(drill, more, order):
    sizes = dict(zip(NAMES, [9, 3, 7, 5]))
    clock = {"speed": {"low": 1, "high": 1000} | more}
    seconds = drill([1, 2, 3, 4], sizes.values(), clock=clock).run(1).figures("seconds")
    assert [sizes[name] / seconds[name] for name in order] == approx([1, 10, 100, 1000])


def test_jitter_varies_the_time_and_repeats_with_the_seed(drill):
    one = drill([1, 2], clock={"jitter": 0.5}).run(2)
    assert len({s for round in (1, 2) for s in one.figures("seconds", round).values()}) == 4
    assert one.again("b").run(2).lines[1]["clock"] == one.lines[1]["clock"]


def test_a_trace_is_read_as_spreadsheets_save_it(tmp_path):
    text = "Client;Time;Speed\r\nb;60;0,5\r\nb;;2\r\n\r\n007;0;\r\n"
    (tmp_path / "t.csv").write_text(text, encoding="utf-8-sig")
    assert read_trace(str(tmp_path / "t.csv"), ["007", "b"]) == {("speed", 1): [(0, 2), (60, 0.5)]}


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("client,sped\na,1\n", 'Did you mean "speed"'),
        ("name,speed\na,1\n", '"client"'),
        ("client,time\na,1\n", "gives no value"),
        ("client,speed\na,1\nnorht,2\n", 'line 3.*no client. Did you mean "north"'),
        ("client,speed\na,1\nnorth,fast\n", "line 3.*fast.*leave it empty"),
        ("client,speed\na,0\n", "line 2.*above 0"),
        ("client,dropout\na,20\n", "line 2.*from 0 to 1"),
        ("client,time,speed\na,-1,1\n", "line 2.*from 0 on"),
        ("client,speed\na,1\na,2\n", "line 3.*Keep one"),
        (None, "t.csv"),
    ],
)
def test_a_bad_trace_is_refused_with_the_place(tmp_path, text, said):
    if text:
        (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=f"^clock.trace: .*{said}"):
        read_trace(str(tmp_path / "t.csv"), ["a", "north"])
