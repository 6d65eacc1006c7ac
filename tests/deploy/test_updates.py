"""Updates across real sites: consent, the privacy budget, and leaving. See also test_year.py."""

import json
from functools import partial

import polars as pl
import pytest
from deploy.federations import until
from deploy.hooks import paced

import unalike
from unalike import InputError

pytestmark = pytest.mark.slow

COLUMNS = {"age": [18, 30], "dose": [0, 3], "job": ["cook", "nurse", "pilot"]}


def serve_from(real, before, *options):
    real.start("hub", "serve", "--from", before.hub, "--out", real.hub, *options)
    until(lambda: (real.hub / "log.head").exists() or not real.alive("hub"))
    return real


def join_from(real, before, names, *options):
    for name in names:
        own = ("--from", before.folder / name, "--out", real.folder / name, *options)
        real.start(name, "join", *own)
    return real


def test_a_raised_budget_needs_consent_anew_and_is_carried_on(federation, settings, files):
    private = {"uplink": {"privacy": {"level": "record", "epsilon": 2}}, "model": "linear"}
    private["train"] = {"batch_size": 1000}
    private["data"] = {"schema": {"classes": ["no", "yes"], "columns": COLUMNS}}
    first = federation().serve(settings(rounds=2, **private), "ab")
    for name in "ab":
        first.join(name, files[name])
    first.finish()
    with pytest.raises(InputError, match="and 2 is allowed for all together"):
        unalike.serve(None, first.folder / "refused", earlier=first.hub)

    raised = ("--set", "uplink.privacy.epsilon=3")
    second = serve_from(federation(), first, *raised)
    join = partial(unalike.join, None, None, second.folder / "a", progress=False)
    changes = join(earlier=first.folder / "a", check=True)["changes"]
    assert changes == ["uplink.privacy.epsilon is 3.0, and was 2.0."]
    with pytest.raises(InputError, match="Nothing was sent"):
        join(earlier=first.folder / "a")
    # The old invite alone would start a second budget, and test on trained rows.
    with pytest.raises(InputError, match="join --from"):
        unalike.join(first.invite("a"), files["a"], second.folder / "plain", yes=True)
    assert not [line for line in second.lines(file="log.jsonl") if "reply" in line["event"]]
    join_from(second, first, "ab", "--yes").finish()
    was, now = (own.results("a")["privacy"]["clients"]["a"] for own in (first, second))
    assert was["epsilon"] <= 2 < now["epsilon"] <= 3
    assert all(own in now["releases"] for own in was["releases"])
    assert second.results("a")["training"]["warm_start"]

    # The coordinator cannot know what a second update of the first run has left. The site does.
    sibling = serve_from(federation(), first, *raised)
    with pytest.raises(InputError, match="and 3 is allowed for all together"):
        unalike.join(None, None, sibling.folder / "a", earlier=first.folder / "a", yes=True)


def test_leaving_in_mid_run_and_revoking_between_runs_are_recorded_and_heeded(
    federation, settings, files, simulated, tmp_path
):
    (pace := tmp_path / "pace").write_text("1")
    own = settings(uplink={"secure": False})
    first = federation().serve(own, files)
    for name, file in files.items():
        first.join(name, file, before=partial(paced, pace))
    until(lambda: first.lines() or first.check())
    assert unalike.leave(first.folder / "c")
    pace.write_text("9")
    assert first.ended("c") == 2 and "has left" in first.said("c")
    first.finish("hub", *"abd")
    for name in ("hub", "a"):
        lineage = first.results(name)["lineage"]
        assert (lineage["sites"], lineage["withdrawn"]) == ([*"abcd"], {"c": "left"})
    sent = [line for line in first.lines("c", "log.jsonl") if line["event"] == "reply-sent"]
    assert max(line.get("round", 0) for line in sent) == 1
    assert {"event": "left", "site": "c"}.items() <= next(
        line for line in first.lines(file="log.jsonl") if line["event"] == "left"
    ).items()

    unalike.revoke(first.hub, "d")
    record = json.loads((first.hub / "wire/withdrawals.json").read_text())["withdrawals"]
    assert [(own["site"], own["how"]) for own in record] == [("c", "left"), ("d", "revoked")]
    with pytest.raises(InputError, match="name https"):
        unalike.serve(None, tmp_path / "moved", earlier=first.hub, listen="127.0.0.1:1")
    second = serve_from(federation(), first)
    pl.read_csv(files["a"]).with_columns(bmi=pl.col("age")).write_csv(wider := tmp_path / "a.csv")
    shown = unalike.join(None, wider, earlier=first.folder / "a", check=True)
    assert shown["changes"] == ['The file has new columns: "bmi".']
    for name, words in (("c", "has left"), ("d", "does not accept the secret")):
        with pytest.raises(InputError, match=words):
            unalike.join(None, None, second.folder / name, earlier=first.folder / name, yes=True)
    join_from(second, first, "ab").finish()
    assert second.results("a")["lineage"]["withdrawn"] == {"c": "left", "d": "revoked"}
    for name in "cd":
        files[name].unlink()
    assert second.digests() == {n: own["digest"] for n, own in simulated(own)["clients"].items()}
