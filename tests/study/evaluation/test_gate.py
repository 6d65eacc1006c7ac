import pytest

from unalike.config.experiment import GateSettings
from unalike.core.metrics import METRICS
from unalike.core.results import Scores
from unalike.study.evaluation.scores import spread
from unalike.study.evaluation.verdict import check_gate

SCORES = {"a": (0.9, 0.1), "b": (0.85, -0.01), "c": (0.5, -0.2), "d": (None, None)}


def judged(metric="auc", scores=SCORES, **limits):
    clients = {name: {"score": score, "gain": gain} for name, (score, gain) in scores.items()}
    summary = spread([own["score"] for own in clients.values()], [1] * 4, METRICS[metric])
    return check_gate(
        GateSettings(**limits), Scores(clients=clients, summary=summary), METRICS[metric]
    )


@pytest.mark.parametrize(
    ("metric", "limits", "named"),
    [
        ("auc", {"worst": 0.87}, ["c", "b"]),
        ("rmse", {"worst": 0.87}, ["a"]),
        ("auc", {"spread": 0.17}, ["c"]),
        ("auc", {"loss": 0.05}, ["c"]),
        ("auc", {"loss": 0.0}, ["c", "b"]),
    ],
)
def test_a_failure_names_the_clients_the_worst_first(metric, limits, named):
    found = judged(metric, **limits)
    assert not found["passed"] and [own["clients"] for own in found["failures"]] == [named]


def test_limits_that_are_met_pass_and_an_undefined_score_is_listed():
    found = judged(worst=0.5, spread=0.2, loss=0.2)
    assert found == {"passed": True, "failures": [], "unjudged": ["d"]}
    assert judged() is None


def test_a_gate_that_can_judge_nobody_fails():
    assert not judged(scores={"d": (None, None)}, worst=0.5, spread=0.1)["passed"]


def test_the_worst_tenth_is_a_mean_from_the_bad_end():
    scores = list(range(20))
    assert spread(scores, [1] * 20, METRICS["auc"])["worst_tenth"] == 0.5
    assert spread(scores, [1] * 20, METRICS["mae"])["worst_tenth"] == 18.5
