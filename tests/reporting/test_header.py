import pytest

from unalike.core.metrics import METRICS
from unalike.core.results import TrainingSummary
from unalike.reporting.page import find_alarms
from unalike.reporting.run import LoggedRound, TrainingLog

FALLING, RISING = [0.7, 0.6, 0.5, 0.4, 0.3, 0.2], [0.5, 0.6, 0.7, 0.75, 0.8, 0.85]


def said(losses, scores, metric="accuracy", held_out=(0.5,) * 6, screened=0, failed=0):
    rounds = [
        LoggedRound(number, 0, 0, loss, score, other, None, screened, failed)
        for number, loss, score, other in zip((1, 2, 4, 6, 8, 12), losses, scores, held_out)
    ]
    log = TrainingLog("fedavg", TrainingSummary(), rounds)
    return " ".join(find_alarms(log, METRICS[metric]))


@pytest.mark.parametrize(
    ("losses", "scores", "metric"),
    [
        (FALLING, RISING, "accuracy"),
        (FALLING, FALLING, "rmse"),
        (FALLING, [1] * 6, "accuracy"),
        (FALLING, [None] * 6, "auc"),
        ([0.7, 0.4, 0.35, 0.34, 0.33, 0.33], [0.6, 0.7, 0.8, 0.8, 0.8, 0.8], "accuracy"),
        ([0.7, 0.3, 0.1, 0.01, 0.001, 0.005], RISING, "accuracy"),
    ],
)
def test_sound_training_raises_none(losses, scores, metric):
    assert said(losses, scores, metric) == ""


def test_a_falling_loss_beside_a_flat_score_is_named_with_its_rounds():
    found = said(FALLING, [0.5, 0.6, 0.601, 0.6, 0.59, 0.6])
    assert "fell by 67% from round 2 to 12" in found and "no better than 0.601" in found
    assert "fell by 71%" in said(FALLING, RISING, "rmse")


def test_a_climbing_loss_is_divergence_but_mild_overfitting_is_not():
    assert "training loss rose from 0.3 to 4" in said([0.7, 0.5, 0.3, 0.9, 2, 4], RISING)
    assert "validation loss rose" in said([None] * 6, RISING, held_out=[0.7, 0.5, 1, 5, 20, 90])
    assert said([None] * 6, RISING, held_out=[0.7, 0.5, 0.4, 0.6, 0.9, 1.5]) == ""


def test_lost_replies_and_predictions_are_counted():
    assert "unusable: 12" in said(FALLING, RISING, screened=2)
    assert "not finite" in said(FALLING, RISING, failed=1)
