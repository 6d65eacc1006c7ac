"""The statistics, on simulated predictions."""

import numpy as np
import pytest
from scipy import stats

from unalike.core.metrics import METRICS
from unalike.core.results import Results
from unalike.study.evaluation.paired import Gain, Sample, judge_clients
from unalike.study.evaluation.scores import score_predictions
from unalike.study.evaluation.verdict import give_verdict

SIZES = [8, 15, 20, 30, 30, 45, 60, 90, 150, 300]
STEADY = {"unstable": False, "diverged": False}


def predictions(name, rows, draw, lead):
    """Two models with correlated errors, of which the first is better by `lead`, and the labels."""
    noise = draw.normal(size=rows)
    other = 0.6 * noise + 0.8 * draw.normal(size=rows)
    if name == "rmse":
        return noise, (1 + lead) * other, np.zeros(rows)
    y = (np.arange(rows) % 3 == 0).astype(int)
    ours, theirs = noise + (0.5 + lead) * (2 * y - 1), other + 0.5 * (2 * y - 1)
    return np.c_[-ours, ours], np.c_[-theirs, theirs], y


def verdict(found, metric):
    return give_verdict(Results(**found), metric).plain()


def study(name, draw, lead=0.0, sizes=SIZES, pooled=None):
    ours, alone, y = zip(*(predictions(name, rows, draw, lead) for rows in sizes))
    others = {"alone": alone} | ({"pooled": pooled(ours)} if pooled else {})
    tests = {str(number): Sample(own) for number, own in enumerate(y)}
    found = score_predictions(METRICS[name], ours, others, tests).plain()
    found |= {"format": 1, "metric": name, "method": "fedavg", "training": STEADY}
    found["baselines"] = dict.fromkeys(others, STEADY)
    return found | {"verdict": verdict(found, METRICS[name])}


def true_gain(name, lead):
    stretch = 2**0.5 if name == "auc" else 1
    shares = stats.norm.cdf((0.5 + lead) * stretch) - stats.norm.cdf(0.5 * stretch)
    return lead if name == "rmse" else shares


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("name", ["accuracy", "auc", "rmse", "f1", "balanced-accuracy"])
def test_with_no_true_gain_few_studies_claim_one(name):
    draw = np.random.default_rng(0)
    verdicts = [study(name, draw)["verdict"] for _ in range(200)]
    assert np.mean([own["clients"]["gains"] > 0 for own in verdicts]) <= 0.05
    assert np.mean([own["federate"] for own in verdicts]) <= 0.07


def test_without_allowing_for_the_number_of_clients_many_would():
    draw = np.random.default_rng(0)
    studies = [study("rmse", draw)["clients"].values() for _ in range(100)]
    assert np.mean([any(own["gain_interval"][0] > 0 for own in each) for each in studies]) > 0.12


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.parametrize("name", ["accuracy", "auc", "rmse"])
def test_three_standard_errors_are_found_and_intervals_cover_as_they_say(name):
    draw = np.random.default_rng(1)
    error = np.std([study(name, draw, 0.1)["summary"]["gain"] for _ in range(100)])
    leads = np.linspace(0, 1, 2001)
    lead = leads[np.searchsorted(true_gain(name, leads), 3 * error)]
    studies = [study(name, draw, lead) for _ in range(300)]
    assert np.mean([own["verdict"]["overall"] == "gains" for own in studies]) >= 0.8
    low, high = np.transpose([own["summary"]["gain_interval"] for own in studies])
    truth = true_gain(name, lead)
    assert 0.92 <= np.mean((low <= truth) & (truth <= high)) <= 0.975


@pytest.mark.parametrize(
    ("lead", "sizes", "words"),
    [
        (0.3, [300] * 6, "Federate: on the whole"),
        (-0.2, [300] * 6, "training alone is better"),
        (0.0, [60_000] * 6, "training alone is as good"),
        (0.0, [30] * 6, "cannot tell joining from training alone"),
        (0.3, [300] * 3, "With only 3 parties"),
        (0.3, [300], "only one client"),
    ],
)
def test_the_verdict_says_it_in_words(lead, sizes, words):
    found = study("rmse", np.random.default_rng(2), lead, sizes)["verdict"]
    assert words in " ".join(found["text"])
    assert ("parties" in " ".join(found["text"])) == (len(sizes) == 3)


@pytest.mark.parametrize(("factor", "said"), [(0.8, True), (0.995, False)])
def test_it_says_when_pooling_would_be_far_better(factor, said):
    found = study("rmse", np.random.default_rng(0), pooled=lambda ours: [factor * p for p in ours])
    assert ("Pooling" in " ".join(found["verdict"]["text"])) == said


def test_one_client_that_gains_does_not_outweigh_a_clear_loss():
    found = study("rmse", np.random.default_rng(0), -0.2)
    found["clients"]["0"]["verdict"] = "gains"
    assert verdict(found, METRICS["rmse"])["federate"] is False


def claimed(draw, truth):
    """Each client's verdict, where `truth` is its gain in a typical client's standard errors."""
    errors = np.exp(0.4 * draw.normal(size=len(truth)))
    gains = [Gain(t + e * draw.normal(), e * e, 1e6) for t, e in zip(truth, errors)]
    return judge_clients(gains, [50] * len(truth), len(truth)), gains


def test_among_fifty_clients_without_a_gain_few_studies_claim_any():
    draw = np.random.default_rng(0)
    studies = [claimed(draw, np.zeros(50))[0] for _ in range(120)]
    assert np.mean([any(own["verdict"] == "gains" for own in each) for each in studies]) <= 0.05


@pytest.mark.parametrize(("gain", "loss"), [(0.7, -0.05), (1.5, -0.05), (1.5, -2)])
def test_where_a_tenth_lose_few_gains_are_false_and_more_are_found_than_by_bonferroni(gain, loss):
    draw, truth = np.random.default_rng(0), np.where(np.arange(50) % 10, gain, loss)
    studies = [claimed(draw, truth) for _ in range(30)]
    said = np.array([[own["verdict"] == "gains" for own in each] for each, _ in studies])
    assert said[:, truth < 0].sum() <= 0.05 * said.sum()
    assert said.sum() > 2 * sum(own.interval(50)[0] > 0 for _, each in studies for own in each)


def test_own_verdicts_are_benjamini_and_hochbergs_and_the_rest_say_that_they_lean():
    found, gains = claimed(np.random.default_rng(0), np.full(40, 2.0))
    tails = stats.norm.sf([own.value / own.variance**0.5 for own in gains])
    own = [each["verdict"] == "gains" and not each["borrowed"] for each in found]
    assert own == list(stats.false_discovery_control(tails) <= 0.025)
    assert 0 < sum(own) < sum(each["verdict"] == "gains" for each in found)
    assert not any(each["borrowed"] and gain.value < 0 for each, gain in zip(found, gains))


def test_the_rows_needed_would_find_the_gain_four_times_in_five():
    (found,) = judge_clients([Gain(1.0, 1.0, 1e6)], [100], 1)
    error = (100 / (100 + found["rows_needed"])) ** 0.5
    assert stats.norm.sf(1.96 - 1 / error) == pytest.approx(0.8, abs=0.01)


def test_a_site_has_one_verdict_in_all_its_words():
    found = study("rmse", np.random.default_rng(0), sizes=[300]) | {"site": "0", "sites": 20}
    figures = {"gain": 0.1, "gain_interval": [0.01, 0.19], "verdict": "cannot tell"}
    found |= {"summary": found["summary"] | figures, "clients": {"0": figures}}
    said = verdict(found, METRICS["rmse"])
    assert (said["federate"], said["overall"]) == (False, "cannot tell")
    assert "Among 20 sites" in " ".join(said["text"])


def test_a_real_but_tiny_gain_is_called_that():
    found = study("rmse", np.random.default_rng(0))
    found["summary"] |= {"gain": 0.002, "gain_interval": [0.0014, 0.0025]}
    found["clients"]["0"] |= {"verdict": "gains", "gain": 0.05}
    said = verdict(found, METRICS["rmse"])
    assert said["overall"] == "gains" and "real, but tiny" in said["text"][0]
