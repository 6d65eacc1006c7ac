"""Kills, full disks, and sites that come late, leave and return."""

import json
import random
import signal
from functools import partial

import pytest
from deploy.federations import until
from deploy.hooks import crashing_before_the_reply, paced, patient, short_of_disk

import unalike
from unalike.deploy.https import audit_log

pytestmark = pytest.mark.slow

STATEFUL = {"method": {"name": "fedrep", "correction": "spc"}, "baselines": ["alone"]}


def digests(results):
    return {name: own["digest"] for name, own in results["clients"].items()}


class Pace:
    """The last round that a site which is started with `hook` may train."""

    def __init__(self, path, round, training="method"):
        self._path, self.hook = path, partial(paced, path, training)
        self.allow(round)

    def allow(self, round=10**6):
        self._path.write_text(str(round))


def seen(real, name):
    return next(own for own in unalike.status(real.hub)["sites"] if own["name"] == name)


def rounds_asked(real, name):
    """Of the method and its baseline, with those that had to be done again."""
    log = real.lines(name, "log.jsonl")
    return sum((own["event"], own.get("op")) == ("task-received", "train") for own in log)


def test_random_kills_change_no_digest(across, settings, simulated):
    own = settings(**STATEFUL, rounds=20, downlink={"compress": {"bits": 6}})
    real, draw, kills = across(own), random.Random(0), 0
    while kills < 12 and (living := [name for name in real.processes if real.alive(name)]):
        goal = len(real.lines(file="log.jsonl")) + draw.randrange(40)
        until(lambda goal=goal: len(real.lines(file="log.jsonl")) >= goal or not real.alive("hub"))
        name = "hub" if kills % 3 == 0 else draw.choice(living)
        real.kill(name)
        real.restart(name)
        kills += 1
    assert kills == 12
    expected = simulated(own)
    assert real.finish().digests() == digests(expected)
    assert real.results("a")["clients"]["a"]["alone"] == expected["clients"]["a"]["alone"]
    assert [line["round"] for line in real.lines()] == list(range(1, 21))
    for name in "abcd":
        assert 2 * 20 <= rounds_asked(real, name) <= 2 * 20 + kills
        assert audit_log.verify(real.folder / name / "log.jsonl", real.hub / "log.jsonl")


def test_a_full_disk_or_sigterm_stops_cleanly_and_loses_at_most_the_round(
    federation, settings, simulated, files
):
    own = settings(**STATEFUL, rounds=12)
    real = federation().serve(own, files, before=partial(short_of_disk, 60_000))
    for name, file in files.items():
        real.join(name, file, before=partial(short_of_disk, 9_000) if name == "b" else None)
    for name in ("b", "hub"):
        assert real.ended(name) == 1
        assert "Go on with: unalike resume" in real.said(name)
        real.restart(name)
    done = len(real.lines())
    until(lambda: len(real.lines()) > done)
    for name in ("c", "hub"):
        real.kill(name, signal.SIGTERM)
        assert (real.ended(name), "Stopped." in real.said(name)) == (1, True)
    for name in ("c", "hub"):
        real.restart(name)
    assert real.finish().digests() == digests(simulated(own))
    for name, stops in {"a": 2, "b": 3, "c": 3, "d": 2}.items():
        assert 2 * 12 <= rounds_asked(real, name) <= 2 * 12 + stops
    assert not any("Traceback" in real.said(name) for name in real.processes)


def test_a_site_that_missed_rounds_of_training_alone_trains_by_itself(
    federation, settings, files, tmp_path
):
    real = federation().serve(settings(rounds=4, baselines=["alone"]), "ab")
    pace = Pace(tmp_path / "pace", 2, "alone")
    real.join("a", files["a"], before=pace.hook)
    real.join("b", files["b"], before=partial(crashing_before_the_reply, 2, "alone"))
    assert real.ended("b") == 9
    unalike.drop(real.hub, "b")
    real.restart("b")
    until(lambda: seen(real, "b")["state"] == "active")
    pace.allow()
    real.finish()
    log = real.folder / "b" / "baselines" / "alone.jsonl"
    assert [json.loads(line)["answered"] for line in log.read_text().splitlines()] == [["b"]] * 4


def test_sync_waits_until_a_site_is_dropped_and_sites_come_and_go(
    federation, settings, files, tmp_path
):
    real = federation().serve(settings(rounds=12, method="fedper", uplink={"secure": False}), "abc")
    pace = Pace(tmp_path / "pace", 3)
    real.join("a", files["a"], before=pace.hook)
    real.join("b", files["b"])
    real.join("c", files["c"], before=partial(crashing_before_the_reply, 3))
    assert real.ended("c") == 9
    until(lambda: unalike.status(real.hub)["waiting"] == ["c"])
    status, scores = unalike.status(real.hub), [own["validation"]["score"] for own in real.lines()]
    assert (status["stage"], status["round"], status["rounds"]) == ("fedper", 3, 12)
    assert len(scores) == 2
    assert status["score"] in scores
    unalike.drop(real.hub, "c")
    until(lambda: len(real.lines()) == 3)
    assert sorted(real.lines()[-1]["answered"]) == list("ab")

    real.restart("c")
    assert unalike.invite(real.hub, "d") == real.invite("d")
    real.join("d", files["d"])
    until(lambda: seen(real, "c")["state"] == "active")
    # A latecomer is greeted in one round, is given the encoding in the next, and then trains.
    for round in range(4, 10):
        until(lambda round=round: unalike.status(real.hub)["round"] == round)
        until(lambda: not seen(real, "d")["tasks"])
        pace.allow(round)
        until(lambda round=round: len(real.lines()) == round)
    assert sorted(real.lines()[-1]["answered"]) == list("abcd")

    unalike.revoke(real.hub, "b")
    assert real.ended("b") == 2
    assert "secret" in real.said("b")
    pace.allow()
    real.finish("hub", *"acd")
    assert sorted(real.lines()[-1]["answered"]) == list("acd")
    found = real.results("hub")
    last = max(line["round"] for line in real.lines() if "b" in line["answered"])
    assert sorted(found["withheld"]) == list("acd")
    assert f'"b" left after round {last} of fedper' in " ".join(found["verdict"]["text"])
    assert found["left"]["b"]["in_model"] and not any(found["verdict"]["clients"].values())
    rounds = {name: real.results(name)["clients"][name]["rounds"] for name in "acd"}
    assert 0 < rounds["d"] < rounds["c"] < rounds["a"] == 12


@pytest.fixture
def with_a_slow_site(federation, settings, files, tmp_path):
    """The log of 12 rounds. "d" is stuck in its first until five are over, and back by round 9."""

    def with_a_slow_site(**schedule):
        changes = {"schedule": schedule, "downlink": {"compress": {"bits": 8}}}
        schedule["evaluate_every"] = 0
        own = settings(rounds=12, method="fedper", **changes)
        real = federation().serve(own, files, before=patient)
        slow, others = Pace(tmp_path / "slow", 0), Pace(tmp_path / "others", 8)
        for name, file in files.items():
            real.join(name, file, before=(slow if name == "d" else others).hook)
        until(lambda: len(real.lines()) >= 5)
        slow.allow()
        until(lambda: any(own.get("op") == "train" for own in accepted(real, "d")))
        others.allow()
        assert len(set(real.finish().digests().values())) == 4
        return real.lines()

    def accepted(real, name):
        return [own for own in real.lines(name, "log.jsonl") if own["event"] == "reply-accepted"]

    return with_a_slow_site


def test_a_deadline_leaves_a_slow_site_behind_until_it_is_back(with_a_slow_site):
    lines = with_a_slow_site(kind="deadline", deadline=0.1, quorum=0.75)
    assert [(sorted(own["answered"]), own["late"]) for own in lines[:5]] == [([*"abc"], ["d"])] * 5
    assert any("d" in own["answered"] for own in lines[5:])


def test_asynchronous_rounds_take_a_slow_sites_reply_as_stale(with_a_slow_site):
    lines = with_a_slow_site(kind="async", buffer=2)
    assert not any("d" in own["answered"] for own in lines[:5])
    assert max(own["ledger"].get("d", {}).get("staleness", 0) for own in lines) > 3
