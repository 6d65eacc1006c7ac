import numpy as np
import pytest
from scipy import signal, stats

from unalike.core.metrics import METRICS
from unalike.study.evaluation import paired
from unalike.study.evaluation.paired import Sample

NAMES = ["accuracy", "auc", "rmse"]


def two_models(name, rows, draw, visits=1, memory=0.0, common=0.0):
    """Correlated predictions for one draw of test rows, and the first model's true gain."""
    people = np.arange(rows) // visits

    def errors():
        series = signal.lfilter([(1 - memory**2) ** 0.5], [1, -memory], draw.normal(size=rows + 99))
        return (
            0.3**0.5 * series[99:] + 0.7**0.5 * draw.normal(size=rows)[people]
            if visits > 1
            else series[99:]
        )

    noise = errors()
    other = 0.6 * noise + 0.8 * errors()
    if name == "rmse":
        ours, theirs, y, truth = noise, 1.3 * other, np.zeros(rows), 0.3
    else:
        y, stretch = (people % 4 == 0).astype(int), 2**0.5 if name == "auc" else 1
        ours, theirs = noise + 0.8 * (2 * y - 1), other + 0.5 * (2 * y - 1)
        ours, theirs = np.c_[-ours, ours], np.c_[-theirs, theirs]
        truth = stats.norm.cdf(0.8 * stretch) - stats.norm.cdf(0.5 * stretch)
    return ours, theirs, Sample(y, people if visits > 1 else None, memory > 0), truth


@pytest.mark.parametrize(
    ("rows", "keys"),
    [(20, {}), (2000, {}), (200, {"visits": 5}), (480, {"visits": 12}), (300, {"memory": 0.9})],
)
@pytest.mark.parametrize("name", NAMES)
def test_a_clients_interval_covers_the_true_gain(name, rows, keys):
    draw, covered = np.random.default_rng(0), []
    for _ in range(400):
        *predictions, truth = two_models(name, rows, draw, **keys)
        low, high = paired.gain(METRICS[name], *predictions).interval()
        covered.append(low <= truth <= high)
    assert 0.92 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize("name", NAMES)
def test_the_overall_interval_covers_it_too(name):
    draw, sizes, covered = np.random.default_rng(0), [20, 40, 160], []
    for _ in range(400):
        clients = [two_models(name, rows, draw) for rows in sizes]
        gains = [paired.gain(METRICS[name], *client[:3]) for client in clients]
        low, high = paired.weighted(gains, sizes).interval()
        covered.append(low <= clients[0][3] <= high)
    assert 0.92 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize("name", NAMES)
def test_copies_of_a_persons_row_add_nothing(name):
    ours, theirs, sample, _ = two_models(name, 30, np.random.default_rng(0))
    copies = np.arange(30).repeat(10)
    tenfold = paired.gain(
        METRICS[name], ours[copies], theirs[copies], Sample(sample.y[copies], copies)
    )
    assert tenfold.interval() == pytest.approx(
        paired.gain(METRICS[name], ours, theirs, sample).interval()
    )


def test_clients_whose_series_err_together_are_no_surer_than_one():
    one = paired.gain(
        METRICS["rmse"], *two_models("rmse", 90, np.random.default_rng(0), memory=0.8)[:3]
    )
    assert paired.weighted([one] * 9, [90] * 9).interval() == pytest.approx(one.interval())


def test_for_a_mean_it_is_the_paired_t_interval():
    ours, theirs, y = np.random.default_rng(0).normal(size=(3, 15))
    expected = stats.ttest_rel(abs(theirs - y), abs(ours - y)).confidence_interval()
    assert paired.gain(METRICS["mae"], ours, theirs, Sample(y)).interval() == pytest.approx(
        expected
    )


def test_agreeing_on_a_few_rows_proves_little_in_the_summary_too():
    right = np.eye(2)[np.arange(9) % 2]
    own = paired.gain(METRICS["accuracy"], right, right, Sample(right.argmax(1)))
    assert own.interval()[1] > 0.2
    assert paired.weighted([own], [9]).interval() == pytest.approx(own.interval())
