"""Options together: state counts only with its reply, and a resume changes nothing."""

from dataclasses import replace

import numpy as np
import pytest
from drill import taking

import unalike
from unalike import InputError
from unalike.aggregation.compression import PACKED
from unalike.aggregation.robust import TOO_LONG
from unalike.core.messages import decode, encode
from unalike.engine.client.runtime import ClientRuntime
from unalike.engine.storage import journal
from unalike.kit import Averaging

STATEFUL = {
    "model": {"name": "mlp-4"},
    "method": {"name": "fedper", "correction": "spc"},
    "train": {"lr": 0.02},
    "uplink": {"compress": {"top_k": 0.3}},
    "downlink": {"compress": {"bits": 4}},
}


def test_a_late_lost_or_screened_reply_leaves_no_trace_even_after_a_resume(drill):
    settings = STATEFUL | {"uplink": STATEFUL["uplink"] | {"robust": {"screen": {"norm": 20}}}}
    run = drill(
        [1] * 6,
        trace="client,time,speed,dropout\na,0.5,0.1,\nb,0.5,,1\n",
        schedule={"kind": "deadline", "deadline": 2},
        faults={"corrupt": {"clients": ["c"], "kind": "scale", "factor": 1e3}},
        **settings,
    ).run(1)
    before = {name: run.state(name) for name in "abcd"}
    assert before["c"] == {} and {"weights", "variate", "@residual.update"} < before["a"].keys()
    line = run.run(2).lines[1]
    assert (line["late"], list(line["lost"]), line["screened"]) == (["a"], ["b"], {"c": TOO_LONG})
    for opened in (run, run.again("").run(2)):
        assert [n for n in "abcd" if encode(opened.state(n)) != encode(before[n])] == ["d"]


@pytest.mark.parametrize("kind", ["deadline", "async"])
def test_mirrors_agree_under_lost_replies_and_a_resume_after_every_round_is_exact(drill, kind):
    schedule = {"kind": kind, "adapt": "steps"}
    settings = STATEFUL | {"clock": {"jitter": 0.3, "battery": 4, "recharge": 2}}
    whole = drill([1, 2, 0, 1], None, taking(1, 1.5, 2, 3), **settings, schedule=schedule,
                  faults={"dropout": 0.3}).run(5)  # fmt: skip
    broken = whole.again("broken")
    for until in range(1, 6):
        broken.run(until)
        for number, name in enumerate("abcd"):
            theirs = {k: v for k, v in broken.state(name).items() if k.startswith("@mirror.")}
            assert encode(broken.training.coordinator.store.mirror(number)) == encode(theirs)
    assert any("lost" in line for line in whole.lines) and "@mirror.model" in whole.state("a")
    assert encode(broken.server) == encode(whole.server)
    assert [encode(broken.state(n)) for n in "abcd"] == [encode(whole.state(n)) for n in "abcd"]
    assert [o | {"seconds": 0} for o in broken.lines] == [o | {"seconds": 0} for o in whole.lines]


def test_a_rule_that_is_left_too_few_replies_changes_nothing(drill):
    settings = {"uplink": {"robust": {"rule": "krum"}, "compress": {"bits": 8}}}
    run = drill([1] * 5, trace="client,dropout\ne,1\n", **settings).run(1)
    assert run.w == 0 and run.state("a") == {} and "krum needs 5" in run.lines[0]["note"]


def test_a_reply_that_cannot_be_unpacked_is_named_and_the_round_goes_on(drill, monkeypatch):
    real = ClientRuntime.handle_batch

    def cut(runtime, batch):
        (reply,) = real(runtime, batch)
        if batch[0].name == "b":
            reply.content = encode(
                {"update": {PACKED: decode(reply.content)["update"][PACKED][:2]}}
            )
        return [reply]

    monkeypatch.setattr(ClientRuntime, "handle_batch", cut)
    run = drill([1, 9], uplink={"compress": {"bits": 8}}).run(1)
    assert "cut short" in run.lines[0]["screened"]["b"] and run.w == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("kind", "w"), [("sign-flip", -0.25), ("scale", 5.25), ("label-flip", -0.25), ("nan", 0.5)]
)
def test_only_the_corrupt_client_is_corrupt(drill, kind, w):
    assert drill([1, 2], faults={"corrupt": {"clients": ["b"], "kind": kind}}).run(1).w == w


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"schedule": {"deadline": 5}}, 'is for schedule.kind = "deadline"'),
        ({"schedule": {"kind": "async", "buffer": 5}}, "only 4 clients"),
        ({"schedule": {"kind": "deadline", "overselect": 2}}, "Lower schedule.fraction"),
        ({"method": {"name": "fedbuff", "correction": "dyn"}}, "Remove method.correction"),
        ({"method": {"name": "fedasync"}, "uplink": {"robust": {"clip": 1}}}, "add clients.$"),
        ({"uplink": {"robust": {"rule": "krum"}}}, "needs 5 replies"),
        ({"uplink": {"secure": True, "robust": {"clip": 1}}}, "single replies"),
        ({"uplink": {"secure": True, "compress": {"bits": 8}}}, "random_k"),
    ],
)
def test_options_that_cannot_work_together_are_refused(drill, settings, said):
    with pytest.raises(InputError, match=said):
        drill([1] * 4, **settings)


def test_a_corrupt_client_must_be_one_of_the_clients(go, clouds):
    with pytest.raises(InputError, match='clients: no client is "z"'):
        go(clouds(), faults={"corrupt": {"clients": ["z"]}})


class Adding(Averaging):
    def uploads(self, op, layout):
        return {n: replace(own, reduce="sum") for n, own in super().uploads(op, layout).items()}


def test_a_rule_for_means_is_refused_where_a_sum_would_pass_it_unguarded(drill):
    with pytest.raises(InputError, match='adds up "update"'):
        drill([1] * 4, method={"name": lambda: Adding()}, uplink={"robust": {"rule": "median"}})


COMMON = """
rounds = 8
baselines = []
model = "mlp-8"
train = { lr = 0.05 }
report = { html = false }
data = { source = "sites.csv", target = "ill", client = "site", ignore = ["cost", "part"] }
clock = { speed = { low = 100, high = 1000 }, jitter = 0.3 }
faults = { dropout = 0.2 }
"""
FILES = {
    "fedrep": """
method = { name = "fedrep", correction = "spc" }
schedule = { kind = "deadline", deadline = 2.0 }
uplink = { compress = { top_k = 0.1 } }
""",
    "fedbuff": """
method = "fedbuff"
schedule = { buffer = 2, max_staleness = 3 }
uplink = { compress = { top_k = 0.1, bits = 8 } }
downlink = { compress = { top_k = 0.3, bits = 8 } }
""",
    "fedper in flight": """
method = { name = "fedper", correction = "spc" }
schedule = { kind = "async", max_staleness = 4 }
uplink = { compress = { random_k = 0.3 } }
downlink = { compress = { bits = 6 } }
""",
}


class Crash(BaseException):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_one_file_gives_the_same_results_after_crashes_and_with_two_workers(
    sites, tmp_path, opened, monkeypatch, name
):
    (file := tmp_path / "experiment.toml").write_text(COMMON + FILES[name])
    whole = unalike.run(file, tmp_path / "whole", workers=1, progress=False)
    lines = opened(tmp_path / "whole").lines()
    assert all(any(line.get(key) for line in lines) for key in ("answered", "late", "lost"))
    assert unalike.run(file, tmp_path / "two", workers=2, progress=False) == whole
    real, fatal = journal.Journal.append, {2, 3, 7}

    def mortal(log, record):
        real(log, record)
        if record.get("round") in fatal:
            fatal.remove(record["round"])
            raise Crash

    monkeypatch.setattr(journal.Journal, "append", mortal)
    with pytest.raises(Crash):
        unalike.run(file, tmp_path / "broken", workers=1, progress=False)
    while fatal:
        with pytest.raises(Crash):
            unalike.resume(tmp_path / "broken", workers=1, progress=False)
    assert unalike.resume(tmp_path / "broken", workers=2, progress=False) == whole


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"uplink": {"compress": {"top_k": 0.5, "bits": 8}}},
        {"uplink": {"compress": {"random_k": 0.5}}, "downlink": {"compress": {"bits": 4}}},
    ],
)
def test_scaffold_reaches_the_optimum_with_lost_replies_and_compression(go, settings):
    draw, clients = np.random.default_rng(0), {}
    for i, size in enumerate([8, 12, 20, 40, 90, 300]):
        x = draw.normal(size=(size, 3)) * draw.uniform(0.6, 1.6, 3) + 0.3 * draw.normal(size=3)
        clients[str(i)] = {"train": (x, x @ draw.normal(size=3) + draw.normal())}
    x, y = (np.concatenate([own["train"][i] for own in clients.values()]) for i in (0, 1))
    optimum = np.linalg.lstsq(np.c_[x, np.ones(len(x))], y, rcond=None)[0]

    def distance(method, rounds):
        train = {"lr": 0.02, "epochs": 5, "batch_size": 1000, "dtype": "float64"}
        run = go(clients, rounds=rounds, model="linear", method=method, train=train,
                 faults={"dropout": 0.2}, data={"min_count": 1}, **settings)  # fmt: skip
        at = unalike.predict(run.path, np.eye(4, 3), "0")["prediction"].to_numpy()
        return np.linalg.norm(np.r_[at[:3] - at[3], at[3]] - optimum)

    assert distance("scaffold", 300) < 1e-6 and distance("fedavg", 100) > 1e-3
