"""Whole runs under a secure sum, against plain ones that lose the same clients."""

import pytest
import torch

from unalike.core.errors import InputError
from unalike.core.phase import Phase
from unalike.core.vectors import flat
from unalike.disclosure.declarations import STAGES
from unalike.engine.simulation.backend import SimulatedTransport
from unalike.methods.base.averaging import Averaging

NAMES = [f"c{i}" for i in range(10)]
SIZES = [20, 9, 14, 30, 11, 8, 17, 25, 12, 10]
CASES = {
    "fedavg": {},
    "pfedes": {"method": {"name": "pfedes", "width": 8}},
    "fedper+spc": {"method": {"name": "fedper", "correction": "spc"}},
    "fedproto": {"method": "fedproto"},
    "heterofl": {"method": "heterofl"},
    "random-k": {"uplink": {"compress": {"random_k": 0.3}}},
}


@pytest.fixture
def run(go, clouds):
    def run(secure, uplink=None, **settings):
        small = {"model": {"name": "mlp", "hidden": [8]}, "train": {"dtype": "float64"}}
        small["data"] = {"disclosure_control": False}
        uplink = (uplink or {}) | {"secure": secure}
        return go(clouds(SIZES), uplink=uplink, **small | settings)

    return run


@pytest.fixture
def leaving(monkeypatch):
    """By (round, client), the stages that it stays for. Its reply counts if it sent its vector."""
    stays, run = {}, SimulatedTransport._run

    def struck(self, question, members):
        for result in run(self, question, members):
            stages = stays.get((question.round, result.member.name))
            if stages is not None and question.op == "train":
                if self.plan.experiment.uplink.secure:
                    result.reply.stages = stages
                elif stages < len(STAGES) - 1:
                    result.lost = "it left"
            yield result

    monkeypatch.setattr(SimulatedTransport, "_run", struck)
    return stays


def assert_alike(one, other):
    for name in NAMES:
        ours, theirs = (flat(own.weights(name)) for own in (one, other))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-10)


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c != "fedper+spc")) for c in CASES]
)
def test_three_in_ten_may_leave_at_any_stage(run, leaving, case):
    for round, stages in enumerate([(0, 1, 2), (3, 3, 2), (1, 2, 2)], 1):
        leaving.update({(round, NAMES[3 * round - i]): own for i, own in enumerate(stages)})
    secure, plain = run(True, **CASES[case]), run(False, **CASES[case])
    assert [len(line["answered"]) for line in secure.lines()] == [7, 9, 7]
    assert_alike(secure, plain)


@pytest.mark.slow
def test_dropouts_strike_at_every_stage_and_change_no_sum(run, leaving, monkeypatch):
    seen, secure_sum = set(), SimulatedTransport.secure_sum

    def watched(self, question, results, count):
        seen.update(result.reply.stages for result in results)
        return secure_sum(self, question, results, count)

    monkeypatch.setattr(SimulatedTransport, "secure_sum", watched)
    secure = run(True, rounds=10, faults={"dropout": 0.2}, schedule={"evaluate_every": 0})
    for line in secure.lines():
        leaving.update({(line["round"], n): 0 for n in NAMES if n not in line["answered"]})
    assert seen == {None, 1, 2, 3}
    assert_alike(secure, run(False, rounds=10, schedule={"evaluate_every": 0}))


@pytest.mark.parametrize("stages", [0, 3])
def test_below_the_threshold_a_round_changes_nothing(run, leaving, stages):
    same = {"method": "fedper", "schedule": {"evaluate_every": 0}}
    leaving.update({(2, name): stages for name in NAMES[:4]})
    short = run(True, rounds=2, **same)
    assert not short.lines()[1]["answered"] and "too few" in short.lines()[1]["note"]
    assert_alike(short, run(False, rounds=1, **same))


def test_a_secure_run_stops_once_every_client_has_diverged(run):
    def doomed():
        return Averaging(phases=[Phase(loss=lambda net, batch: batch.loss(net(batch.x)) / 0)])

    with pytest.raises(InputError, match="NaN or infinite in round 1"):
        run(True, method=doomed)
