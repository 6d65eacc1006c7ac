"""A result is a function of the settings and the seed: not of workers, stops or test rows."""

import os
import random
import signal
import subprocess
import sys
import time

import polars as pl
import pytest
from threadpoolctl import threadpool_info, threadpool_limits
from torch import nn

import unalike
from unalike.engine.executors.selection import repeatable
from unalike.engine.server import rounds
from unalike.engine.storage import journal
from unalike.engine.storage import state_store as store
from unalike.study import flow


def noisy():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 9), nn.BatchNorm1d(9), nn.Dropout(), nn.Linear(9, 3)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"method": {"name": "fedrep", "correction": "spc"}, "schedule": {"fraction": 0.9}},
        {"method": "pfedes", "model": ["lenet", "mlp", noisy], "rounds": 2},
        {"method": "fedavg-ft", "model": noisy},
    ],
)
def test_workers_change_no_digest_and_the_seed_does(go, clouds, settings):
    data = clouds(range(5, 25), (1, 8, 8))
    one, two, three = (go(data, workers=workers, **settings) for workers in (1, 2, 3))
    assert one.results == two.results == three.results
    assert one.digests["c0"] != go(data, seed=1, **settings).digests["c0"]


@pytest.mark.slow
def test_spawned_workers_give_the_same_digests(go, clouds, monkeypatch):
    data, settings = (
        clouds(shape=(64,)),
        {"model": lambda: nn.Sequential(nn.Dropout(), nn.Linear(64, 3))},
    )
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none=False: "spawn")
    assert go(data, workers=2, **settings).digests == go(data, **settings).digests


def test_test_labels_choose_nothing(go, sites, ill, tmp_path):
    """Everything is left to the search, and still nothing moves."""
    frame, test = pl.read_csv(sites), pl.col("part") == "test"
    shuffled = pl.when(test).then(pl.col("ill").shuffle(0).over("part")).otherwise("ill")
    frame.with_columns(shuffled.alias("ill")).write_csv(tmp_path / "shuffled.csv")
    settings = {"data": ill, "rounds": 6, "model": None, "method": None, "train": {"lr": None}}
    settings["baselines"] = ["alone"]
    true, false = go(sites, **settings), go(tmp_path / "shuffled.csv", **settings)
    assert true.digests == false.digests
    assert true.lines("trials.jsonl") == false.lines("trials.jsonl") != []
    assert true.summary["weighted"] > false.summary["weighted"] + 0.1


class Crash(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (store, "write"),
        (rounds, "write_checked_json"),
        (journal.Journal, "append"),
        (store.StateStore, "sweep"),
        (flow, "write_json"),
    ],
)
def test_a_crash_beside_any_write_resumes_to_the_same_results(
    go, opened, sites, ill, tmp_path, monkeypatch, owner, name
):
    settings = {"data": ill, "method": {"name": "fedper", "correction": "spc"}, "rounds": 4}
    settings |= {"schedule": {"fraction": 0.6}, "baselines": ["alone"], "train": {"lr": None}}
    settings["trees"] = name == "append"
    real, calls, fatal = getattr(owner, name), [], {}

    def mortal(*arguments, **keywords):
        calls.append(1)
        if fatal.get(len(calls)) == "before":
            raise Crash
        real(*arguments, **keywords)
        if len(calls) in fatal:
            raise Crash

    monkeypatch.setattr(owner, name, mortal)
    whole, draw = go(sites, **settings), random.Random(name)
    for i, call in enumerate(draw.choices(range(1, len(calls) + 1), k=4)):
        calls.clear()
        fatal[call] = ("before", "after")[i % 2]
        with pytest.raises(Crash):
            go(sites, out=tmp_path / str(i), **settings)
        fatal.clear()
        assert unalike.resume(tmp_path / str(i), workers=1, progress=False) == whole.results
        assert opened(tmp_path / str(i)).lines("trials.jsonl") == whole.lines("trials.jsonl")
        assert [line["round"] for line in opened(tmp_path / str(i)).lines()] == [1, 2, 3, 4]


EXPERIMENT = """
rounds = 60
model = ["linear", "mlp"]
method = { name = "pfedes", correction = "spc", server_momentum = 0.5 }
train = { lr = 0.05 }
schedule = { fraction = 0.8 }
data = { source = "sites.csv", target = "ill", client = "site", ignore = ["cost", "part"] }
"""


def stopped(arguments, out, lines, stop):
    """Run a command until its log has `lines`, and a random moment more, and then stop it."""
    process = subprocess.Popen(
        [sys.executable, "-m", "unalike", *map(str, arguments), "--workers", "2"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # Tests that run in a shell's background have Ctrl-C ignored, and pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    log = out / "rounds.jsonl"
    while not log.exists() or log.read_bytes().count(b"\n") < lines:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    time.sleep(random.Random(lines).uniform(0, 0.05))
    stop(process.pid)
    # This returns only once the workers, which hold the pipe too, are gone.
    said = process.communicate(timeout=60)[1]
    assert not (out / "results.json").exists()
    return process.returncode, said


@pytest.mark.exhaustive
@pytest.mark.slow
def test_sigkill_and_ctrl_c_both_leave_a_run_that_resumes(sites, tmp_path):
    file, out = tmp_path / "experiment.toml", tmp_path / "out"
    file.write_text(EXPERIMENT)
    status, _ = stopped(
        ["run", file, "--out", out], out, 7, lambda pid: os.kill(pid, signal.SIGKILL)
    )
    assert status == -signal.SIGKILL
    status, said = stopped(["resume", out], out, 30, lambda pid: os.killpg(pid, signal.SIGINT))
    assert status == 1 and f"unalike resume {out}" in said and "Traceback" not in said
    whole = unalike.run(file, tmp_path / "whole", workers=1, progress=False)
    assert unalike.resume(out, workers=1, progress=False) == whole


def test_numpy_and_scipy_add_on_one_thread_and_get_theirs_back():
    def threads():
        return {own["num_threads"] for own in threadpool_info() if own["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        with repeatable():
            assert threads() == {1}
        assert threads() == {2}
