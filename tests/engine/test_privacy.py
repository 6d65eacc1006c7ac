"""Whole runs under differential privacy. Bounds on chance are at six deviations or more."""

import importlib
import json
import math
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

import unalike
from unalike.aggregation.privacy import NoisySum, PrivacyBudget, noise_for
from unalike.aggregation.uplink import UNCLIPPED, Uplink
from unalike.config.experiment import Privacy, UplinkSettings
from unalike.core.channels import Channel, Inbox
from unalike.core.errors import InputError
from unalike.core.phase import Phase
from unalike.core.results import Results
from unalike.core.vectors import flat, scalar, squared_norm
from unalike.engine.server.rounds import Training
from unalike.methods.base.averaging import Averaging
from unalike.study.guarantee import qualify_guarantee

SCHEMA = {"schema": {"classes": ["0", "1", "2"], "shape": [6]}}
LEVELS = ["client", "record"]


def private(level, epsilon=4.0, clip=None, **uplink):
    privacy = {"level": level, "epsilon": epsilon} | ({"clip": clip} if clip else {})
    return {"data": SCHEMA, "uplink": {"privacy": privacy, **uplink}}


def nothing(net, batch):
    return 0 * batch.loss(net(batch.x))


def idle():
    """Every gradient is zero, so that all that moves is noise."""
    return Averaging(phases=[Phase(loss=nothing)])


@pytest.fixture
def releases(monkeypatch):
    """For each round: the sum before noise, and the mean that the method is given."""
    seen, noised = [], NoisySum.noised

    def watched(self, sums, declared, clients):
        inbox = noised(self, sums, declared, clients)
        seen.append((sums.sum("update"), flat(inbox.mean("update")).double()))
        return inbox

    monkeypatch.setattr(NoisySum, "noised", watched)
    return seen


@pytest.fixture
def googles():
    load = importlib.import_module if os.environ.get("CI") else pytest.importorskip
    library = load("dp_accounting")

    def epsilon(releases, delta):
        accountant = library.rdp.RdpAccountant()
        for own in releases:
            event = library.GaussianDpEvent(own["noise"])
            accountant.compose(library.PoissonSampledDpEvent(own["rate"], event), own["count"])
        return accountant.get_epsilon(delta)

    return epsilon


def assert_spread(values, claimed):
    values = values.double() / claimed
    assert abs(values.mean()) < 6 / math.sqrt(len(values))
    assert abs(values.std() - 1) < 6 / math.sqrt(2 * len(values))


@pytest.mark.parametrize(("clip", "secure"), [(2, False), ("adaptive", False), (2, True)])
def test_the_shared_model_gets_the_noise_that_is_claimed(go, clouds, traffic, clip, secure):
    run = go(
        clouds(),
        method=idle,
        model={"name": "mlp", "hidden": [1500]},
        **private("client", clip=clip, secure=secure),
    )
    claim, sent = run.results["privacy"], {r: flat(down["model"]) for r, _, down, _ in traffic}
    models = [sent[1], sent[2], sent[3], flat(run.weights("c0"))]
    for line, before, after in zip(run.lines(), models, models[1:]):
        assert_spread(after - before, claim["sum_multiplier"] * line["clip"] / claim["denominator"])
    assert claim["denominator"] == 4 and claim["clip"] == run.lines()[-1]["clip"]
    assert clip == "adaptive" or claim["clip"] == 2
    parts = claim["sum_multiplier"] ** -2 + (2 * (claim["count_noise"] or math.inf)) ** -2
    assert parts == pytest.approx(claim["releases"][0]["noise"] ** -2)


def test_each_clients_update_has_the_noise_that_is_claimed(go, clouds, traffic, googles):
    run = go(
        clouds((200, 150)),
        rounds=2,
        method=idle,
        model={"name": "mlp", "hidden": [1500]},
        train={"lr": 0.1, "batch_size": 32, "steps": 2},
        **private("record", clip=0.5),
    )
    claim = run.results["privacy"]
    assert len(traffic) == 4
    for _, name, _, up in traffic:
        own = claim["clients"][name]
        _, steps = own["releases"]
        assert steps["count"] == 4 and steps["rate"] == 32 / own["noised_rows"]
        assert_spread(flat(up["update"]), 0.1 * math.sqrt(2) * steps["noise"] * claim["clip"] / 32)
        assert float(up["@weight"]["score"]) == own["noised_rows"]
        assert own["epsilon"] == pytest.approx(googles(own["releases"], 1e-5), rel=0.01)
    assert 3.8 < claim["epsilon"] == max(own["epsilon"] for own in claim["clients"].values()) <= 4


UPLINKS = {
    "plain": {},
    "bits": {"compress": {"top_k": 0.5, "bits": 1}},
    "secure": {"secure": True},
    "secure-random-k": {"secure": True, "compress": {"random_k": 0.5}},
}


@pytest.mark.parametrize("uplink", UPLINKS)
def test_an_extreme_client_moves_no_sum_by_more_than_the_clip(
    go, clouds, releases, monkeypatch, uplink
):
    # Both runs must see the same models, so each release is replaced by zeros after it is noted.
    noised = NoisySum.noised
    monkeypatch.setattr(NoisySum, "noised", lambda *given: noised(*given) and Inbox())
    clients = clouds((12, 12, 12, 12))
    x, y = clients["c3"]["train"]
    clients["c3"]["train"] = (1e6 * x, y)
    for some in (clients, {name: clients[name] for name in ("c0", "c1", "c2")}):
        go(some, **private("client", clip=0.01, **UPLINKS[uplink]))
    moves = [(flat(a[0]) - flat(b[0])).norm() for a, b in zip(releases[:3], releases[3:])]
    assert len(moves) == 3 and all(0.005 < move <= 0.01 * (1 + 1e-5) for move in moves)


@pytest.mark.slow
def test_cohorts_are_poisson_and_owe_nothing_to_the_seed(go, clouds, googles, monkeypatch):
    run = go(clouds([3] * 40), rounds=4, schedule={"fraction": 0.5}, **private("client"))
    again = go(clouds([3] * 40), rounds=4, schedule={"fraction": 0.5}, **private("client"))
    assert run.lines()[0]["asked"] != again.lines()[0]["asked"]
    claim = run.results["privacy"]
    assert [(own["rate"], own["count"]) for own in claim["releases"]] == [(0.5, 4)]
    assert 3.98 < claim["epsilon"] <= 4
    assert claim["epsilon"] == pytest.approx(googles(claim["releases"], 1e-5), rel=0.01)
    # The sampler's own law is tested with it. Here: whatever it draws is the cohort, uncut.
    draws, rates = iter([range(37), [5]]), []
    monkeypatch.setattr(
        "unalike.aggregation.privacy.poisson_sample",
        lambda *given: rates.append(given) or np.array(next(draws)),
    )
    run = go(clouds([3] * 40), rounds=2, schedule={"fraction": 0.5}, **private("client"))
    assert [len(line["answered"]) for line in run.lines()] == [37, 1] and rates == [(40, 0.5)] * 2


@pytest.mark.parametrize("secure", [False, True])
def test_an_empty_cohort_is_paid_for_and_noised(go, clouds, releases, monkeypatch, secure):
    monkeypatch.setattr(
        "unalike.aggregation.privacy.poisson_sample", lambda *_: np.array([], dtype=int)
    )
    wide = {"name": "mlp", "hidden": [500]}
    run = go(clouds(), rounds=2, model=wide, **private("client", clip=1, secure=secure))
    claim = run.results["privacy"]
    assert claim["releases"][0]["count"] == len(releases) == 2
    assert_spread(releases[1][1], claim["sum_multiplier"] / 4)
    assert claim.get("failed_sums") == (2 if secure else None)


def test_sums_that_dropouts_can_fail_get_no_credit_for_sampling(go, clouds, monkeypatch):
    rates = []
    monkeypatch.setattr(
        "unalike.aggregation.privacy.poisson_sample", lambda _, q: rates.append(q) or np.arange(4)
    )
    sampled = {"rounds": 2, "schedule": {"fraction": 0.8}}
    settings = sampled | private("client", clip=1, secure=True)
    steady = go(clouds([3] * 20), **settings).results["privacy"]
    assert steady["amplified"] and steady["releases"][0]["rate"] == 0.8

    results = go(clouds([3] * 20), faults={"dropout": 0.99}, **settings).results
    claim = results["privacy"]
    assert claim["failed_sums"] and not claim["amplified"] and 3.98 < claim["epsilon"] <= 4
    assert claim["releases"] == [{"noise": noise_for(4, 1e-5, 1.0, 2), "rate": 1.0, "count": 2}]
    assert rates == [0.8] * 4 and claim["denominator"] == 16
    assert "as if all clients" in " ".join(results["notices"])


def test_a_rare_failure_is_counted_in_delta(tmp_path):
    def server(failing):
        return NoisySum(Privacy(level="client", epsilon=1), 0.1, 9, tmp_path / "s", {}, failing)

    assert server(1e-6).budget.delta == pytest.approx(1e-5 - (1 + math.e) * 1e-6)
    assert server(1e-6).release.noise > server(0).release.noise
    assert [server(failing).release.rate for failing in (1e-6, 2e-6)] == [0.1, 1]


def test_a_clients_data_cannot_fail_a_private_sum(go, clouds):
    broken = {"corrupt": {"kind": "nan", "clients": ["c0"]}}
    run = go(clouds((12, 12, 12)), rounds=1, faults=broken, **private("client", secure=True))
    assert run.results["privacy"]["failed_sums"] == 0


def test_a_failed_sum_is_paid_for_by_each_client_at_record_level(go, clouds):
    broken = {"corrupt": {"kind": "nan", "clients": ["c0"]}}
    run = go(clouds((30, 30, 30)), rounds=2, faults=broken, **private("record", secure=True))
    assert not any(line["answered"] for line in run.lines())
    assert all(own["epsilon"] > 3 for own in run.results["privacy"]["clients"].values())


@pytest.mark.slow
def test_the_adaptive_clip_finds_the_median(tmp_path):
    norms = np.random.default_rng(0).lognormal(2, 1, 20_000)
    server = NoisySum(Privacy(level="client", epsilon=8.0), 1.0, 120, tmp_path / "spend.json", {})
    for _ in range(120):
        votes = Inbox()
        votes.settle(UNCLIPPED, {"vote": scalar(((norms <= server.clip) - 0.5).sum())})
        server.noised(votes, [], len(norms))
    assert server.clip == pytest.approx(np.median(norms), rel=0.2)


@pytest.mark.parametrize(("lr", "sign"), [(1e-4, -1), (30.0, 1)])
def test_clients_vote_the_clip_toward_their_norms(go, clouds, monkeypatch, lr, sign):
    monkeypatch.setattr(
        "unalike.aggregation.privacy.gaussian", lambda shape, _: torch.zeros(shape).double()
    )
    run = go(clouds(), rounds=2, train={"lr": lr}, **private("client"))
    first, second = (line["clip"] for line in run.lines())
    assert second / first == pytest.approx(math.exp(sign * 0.1))


def spent_in(folder):
    files = sorted((folder / "checkpoints").glob("*/spend*/*.json"))
    files += (folder / "checkpoints").glob("*/spend.json")
    return [PrivacyBudget.open(file, 1e4, 1e-5).spent for file in files]


@pytest.fixture
def interrupted(go, clouds, tmp_path, monkeypatch):
    """A run of four rounds, stopped after paying for one of them and before its checkpoint."""

    def interrupted(level, round, **settings):
        save = Training._save

        def stopping(training, outdated):
            if training.checkpoint.round == round:
                raise KeyboardInterrupt
            save(training, outdated)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Training, "_save", stopping)
            go(
                clouds((30, 30, 30)),
                out=tmp_path / "stopped",
                rounds=4,
                train={"batch_size": 100},
                schedule={"evaluate_every": 0},
                **private(level, **settings),
            )
        return tmp_path / "stopped"

    return interrupted


@pytest.mark.parametrize(
    ("level", "round", "secure"),
    [("client", 1, False), ("client", 4, False), ("record", 2, False), ("record", 4, True)],
)
def test_a_round_that_was_undone_stays_paid_for(interrupted, clouds, opened, level, round, secure):
    folder = interrupted(level, round, secure=secure)
    before = max(spent_in(folder))
    found = unalike.resume(folder, clouds((30, 30, 30)), workers=1, progress=False)
    assert 0 < before <= found["privacy"]["epsilon"] <= 4
    assert sum(bool(line["answered"]) for line in opened(folder).lines()) == 3
    assert any("privacy budget stopped" in notice for notice in found["notices"])
    assert found["training"]["validation"] is not None


@pytest.mark.parametrize("level", LEVELS)
def test_a_lost_record_of_spend_is_not_a_fresh_budget(interrupted, clouds, level):
    folder = interrupted(level, 3)
    (
        folder / "checkpoints/method" / {"client": "spend.json", "record": "spend/1.json"}[level]
    ).unlink()
    with pytest.raises(InputError, match="record of privacy spent"):
        unalike.resume(folder, clouds((30, 30, 30)), workers=1, progress=False)


@pytest.mark.slow
def test_a_killed_run_keeps_its_spend(tmp_path):
    settings = ["rounds=60", "method.name=fedavg", "model.name=mlp", "train.lr=0.1"]
    settings += ["baselines=[]", "report.html=false", 'uplink.privacy={level="client",epsilon=3}']
    command = [sys.executable, "-m", "unalike", "run", "digits", "--out", tmp_path, "--workers=1"]
    log = tmp_path / "rounds.jsonl"
    with subprocess.Popen([*command, *(f"--set={own}" for own in settings)]) as process:
        while process.poll() is None and not (log.exists() and log.read_text().count("\n") > 3):
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    (before,) = spent_in(tmp_path)
    paid = json.loads((tmp_path / "checkpoints/method/spend.json").read_text())["releases"][0]
    kept = json.loads((tmp_path / "checkpoints/method/checkpoint.json").read_text())["round"]
    found = unalike.resume(tmp_path, workers=1, progress=False)
    assert 0 < before < found["privacy"]["epsilon"] <= 3
    undone = found["privacy"]["releases"][0]["count"] - found["training"]["rounds"]
    assert undone == paid["count"] - kept


OPTIONS = {
    "compressed": {"uplink": {"compress": {"top_k": 0.5, "bits": 8}}},
    "secure": {"uplink": {"secure": True}},
    "dropping": {"faults": {"dropout": 0.2}},
}


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("method", ["fedavg", "fedper", "pfedes"])
@pytest.mark.parametrize("level", LEVELS)
def test_a_lavish_budget_still_learns(go, clouds, level, method, option):
    own = OPTIONS[option]
    run = go(
        clouds([60] * 4),
        rounds=5,
        method=method,
        train={"lr": 0.5, "batch_size": 100, "epochs": 2},
        faults=own.get("faults", {}),
        **private(level, 1000.0, clip=1, **own.get("uplink", {})),
    )
    assert run.summary["weighted"] > 0.55 and 0 < run.results["privacy"]["epsilon"] <= 1000


@pytest.mark.slow
def test_workers_share_the_records_of_spend(go, clouds):
    run = go(clouds(), workers=2, method="fedper", train={"batch_size": 100}, **private("record"))
    clients = run.results["privacy"]["clients"]
    assert [own["releases"][-1]["count"] for own in clients.values()] == [3] * 4


@pytest.mark.slow
def test_scores_choose_no_round(go, clouds):
    run = go(clouds(), rounds=12, **private("client", epsilon=0.1, clip=10))
    assert run.results["training"]["kept_round"] == 12


CLIENT, RECORD = ({"privacy": {"level": level, "epsilon": 4.0}} for level in LEVELS)
SECURE, MEDIAN = {"secure": True}, {"robust": {"rule": "median"}}
UNSOUND = [
    (SECURE | MEDIAN, {}, "needs single replies"),
    (SECURE | {"robust": {"screen": True}}, {}, "needs single replies"),
    (SECURE, {"method": "pcgrad"}, "which a secure sum hides"),
    (SECURE | {"compress": {"top_k": 0.1}}, {}, "do not add up"),
    (SECURE | {"compress": {"bits": 8}}, {}, "do not add up"),
    (SECURE | {"least": 5}, {}, "needs 5 clients"),
    (SECURE, {"schedule": {"fraction": 0.5}}, "needs 3 clients"),
    (SECURE | CLIENT, {"schedule": {"fraction": 0.9}}, "may be too small"),
    (CLIENT, {"method": "scaffold"}, "noise would set apart"),
    (RECORD, {"method": {"name": "fedper", "correction": "spc"}}, "noise would set apart"),
    (CLIENT, {"method": "fedproto"}, "it also releases"),
    (CLIENT, {"method": "qffl"}, "it also releases"),
    (RECORD, {"method": "fedproto"}, "reads its training rows"),
    (RECORD, {"method": "pfedme"}, "steps of its own"),
    (CLIENT, {"model": "mlp-bn"}, "BatchNorm's statistics"),
    (RECORD, {"model": "mlp-bn"}, "statistics mix rows"),
    (CLIENT, {"data": {}}, "needs data.schema"),
    (RECORD, {"data": {}}, "needs data.schema"),
    (RECORD, {"method": "fedmd"}, "would be made public"),
    (RECORD, {"method": {"name": "fedavg", "weighting": "validation"}}, "validation score"),
    (CLIENT, {"method": {"name": "fedavg", "weighting": "size"}}, "no bound"),
    (CLIENT | MEDIAN, {}, "sized for a sum"),
    (CLIENT, {"schedule": {"kind": "async"}}, "Poisson cohorts"),
    (CLIENT, {"schedule": {"kind": "deadline"}}, "Poisson cohorts"),
    (MEDIAN, {"method": "scaffold"}, "keep a total"),
    ({"robust": {"rule": "krum", "fraction": 0.25}}, {}, "needs 5 replies"),
    ({"privacy": {"level": "record", "epsilon": 1e-4}}, {}, "No noise keeps"),
]


@pytest.mark.parametrize(("uplink", "settings", "reason"), UNSOUND, ids=[u[2] for u in UNSOUND])
def test_what_is_unsound_is_refused_before_anything_is_written(
    go, clouds, tmp_path, uplink, settings, reason
):
    with pytest.raises(InputError, match=reason):
        go(clouds(), out=tmp_path / "out", uplink=uplink, **{"data": SCHEMA} | settings)
    assert not (tmp_path / "out").exists()


def test_class_weights_from_counts_are_refused(go):
    with pytest.raises(InputError, match="each class's count"):
        go("digits", data={"balance": True}, uplink=CLIENT)


def test_results_say_what_the_guarantee_leaves_out():
    bare = {"format": 1, "metric": "auc", "method": "fedavg", "clients": {"a": {}}, "summary": {}}

    def told(level, tuned, real, **more):
        results = Results(**bare, privacy={"level": level}, sites=3 if real else None, **more)
        privacy, notices = qualify_guarantee(results, tuned)
        return privacy["tuned_on_private_data"], " ".join(privacy["outside"]), " ".join(notices)

    tuned, outside, notices = told("client", False, False)
    assert not tuned and "cohorts" in outside and "personal" in outside and "row counts" in outside
    assert "not counted" not in notices
    tuned, outside, notices = told("record", True, True)
    assert tuned and "not counted" in notices and "row counts" not in outside
    tuned, outside, notices = told("record", False, False, methods={"fedavg": {}})
    assert tuned and "contenders" in outside and "budget of its own" in notices
    assert qualify_guarantee(Results(**bare), True) == (None, [])


@pytest.mark.parametrize("size", [3e38, math.inf, math.nan])
def test_the_server_bounds_any_update_that_it_is_sent(size):
    update = {"w": torch.full((1000,), size)}
    uplink = Uplink(UplinkSettings(), {"update": Channel(update, kind="update")}, clip=7.5e-5)
    assert (
        squared_norm(
            {n: t.double() for n, t in uplink.bounded({"update": update})["update"].items()}
        )
        <= 7.5e-5**2
    )
