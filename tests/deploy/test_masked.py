"""Masked sums under default settings, when sites fail, leave or are small."""

from functools import partial

import polars as pl
import pytest
from deploy.federations import until
from deploy.hooks import crashing_before_the_reply, diverging, impatient

import unalike

pytestmark = pytest.mark.slow

NETS = """
from unalike.kit import Averaging, Channel

class Open(Averaging):
    def uploads(self, op, layout):
        return super().uploads(op, layout) | {"extra": Channel(None, "sum")}

    def client(self, op, client, message):
        return super().client(op, client, message) | {"extra": {"y": client.y.double().sum()}}

def build():
    return Open()
"""


def digests(results):
    return {name: own["digest"] for name, own in results["clients"].items()}


def sent(real, name, op):
    lines = [own for own in real.lines(name, "log.jsonl") if own["event"] == "reply-sent"]
    return [(own.get("round"), *own["sends"]) for own in lines if own.get("op") == op]


def test_a_round_is_one_trip_and_a_sites_fault_costs_one_more(federation, settings, files):
    real = federation().serve(settings(), files)
    for name, file in files.items():
        real.join(name, file, before=partial(diverging, 2) if name == "b" else None)
    real.finish()
    assert sent(real, "a", "train") == [(round, "@secure") for round in (1, 2, 3)]
    assert sent(real, "a", "@secure-vector") == [(2, "@secure")]
    assert ["".join(sorted(own["answered"])) for own in real.lines()] == ["abcd", "acd", "abcd"]


def test_a_channel_without_a_declared_form_is_masked_too(across, settings, simulated, tmp_path):
    (file := tmp_path / "own.py").write_text(NETS)
    own = settings(method=f"{file}:build")
    real = across(own, joining=("--code", file))
    assert real.finish().digests() == digests(simulated(own))
    assert sent(real, "a", "train") == [(1,), (2,), (3,)]
    assert len(sent(real, "a", "@secure-vector")) == 3


def test_with_two_sites_left_it_waits_and_sums_nothing(federation, settings, files):
    real = federation().serve(settings(rounds=4), "abc")
    for name in "abc":
        real.join(
            name, files[name], before=partial(crashing_before_the_reply, 2) if name == "c" else None
        )
    assert real.ended("c") == 9
    unalike.drop(real.hub, "c")
    until(lambda: len(real.lines()) == 2 and unalike.status(real.hub)["waiting"])
    assert len(real.lines()) == 2
    real.restart("c")
    real.finish()
    assert [len(own["answered"]) for own in real.lines()] == [3, 0, 3, 3]
    assert not sent(real, "a", "@secure-vector")


@pytest.mark.parametrize("secure", ["auto", False])
def test_a_site_of_eight_people_sends_its_update_only_under_a_mask(
    across, settings, simulated, files, secure
):
    pl.read_csv(files["d"]).head(12).write_csv(files["d"])
    own = settings(uplink={"secure": secure}, baselines=["alone"])
    real = across(own, joining=["--share-scores"])
    assert real.finish().digests() == digests(simulated(own))
    assert 5 <= real.results("d")["clients"]["d"]["rows"]["train"] < 10
    assert {own[1:] for own in sent(real, "d", "train")} == {(), ("@secure",) if secure else ()}
    assert ("only receives" in str(real.results("d")["notices"])) == (not secure)
    theirs = real.results("hub")["clients"]["d"]
    assert (theirs["score"], theirs["rows"]["validation"], theirs["rows"]["test"]) == (None, 0, 0)


def test_a_deadline_waits_for_three_sites_before_the_first_sum(federation, settings, files):
    own = settings(rounds=1, schedule={"kind": "deadline", "deadline": 30})
    real = federation().serve(own, files, before=impatient)
    for name in "ab":
        real.join(name, files[name])
    until(lambda: unalike.status(real.hub)["waiting"] == ["c", "d"] or not real.alive("hub"))
    for name in "cd":
        real.join(name, files[name])
    real.finish("hub")
    assert len(real.lines()[0]["answered"]) >= 3


def test_a_site_without_training_rows_is_named_where_the_rest_are_too_few(
    federation, settings, files
):
    pl.read_csv(files["c"]).head(4).with_columns(ill=pl.lit("other")).write_csv(files["c"])
    real = federation().serve(settings(), "abc")
    for name in "abc":
        real.join(name, files[name])
    assert real.ended("hub") == 2
    assert 'No training row is left at "c"' in real.said("hub")


def test_trees_and_a_blended_alone_end_as_in_the_simulation_through_kills(
    across, settings, simulated
):
    own = settings(method={"name": "trees", "depth": 3, "trees_a_round": 4}, baselines=["alone"])
    own["trees"] = True
    real = across(own)
    for goal, name in ((150, "b"), (250, "hub"), (400, "c")):
        until(lambda goal=goal: len(real.lines(file="log.jsonl")) > goal or not real.alive("hub"))
        real.check()
        real.kill(name)
        real.restart(name)
    expected = simulated(own | {"engine": {"stack": True}})
    assert real.finish().digests() == digests(expected)
    assert {own[1:] for own in sent(real, "a", "level-1")} == {("@secure",)}
    alone = simulated(own)["clients"]["a"]["alone"]
    assert real.results("a")["clients"]["a"]["alone"] == alone
