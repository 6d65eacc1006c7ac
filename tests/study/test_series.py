"""Which comparisons `compare` plans, and how often it reads the data for them."""

import pytest

from unalike import InputError
from unalike.config.reading import experiment_from
from unalike.study import context
from unalike.study.series import plan_series


@pytest.fixture
def folds_read(sites, ill, monkeypatch):
    read, prepare = [], context.prepare

    def counted(settings, *others):
        read.append(settings.fold)
        return prepare(settings, *others)

    def folds_read(split, **compare):
        data = ill | {"source": str(sites), "split": split}
        data["ignore"] = data["ignore"] + ["part"] * (split != "part")
        settings = {"data": data, "trees": False, "model": {"name": "linear"}, "compare": compare}
        series = plan_series(experiment_from(settings), None, {})
        taken = [series.take(number).context.experiment.data.fold for number in range(len(series))]
        assert taken == sorted(set(read))
        return read

    monkeypatch.setattr(context, "prepare", counted)
    return folds_read


def test_each_fold_is_read_once(folds_read):
    assert folds_read([0.4, 0.3, 0.3]) == [0, 1, 2]


def test_folds_that_are_too_large_to_keep_are_checked_and_read_again(folds_read, monkeypatch):
    monkeypatch.setattr("unalike.study.series._MOST_KEPT", 0)
    assert folds_read([0.4, 0.3, 0.3]) == [0, 1, 2, 1, 2]


def test_a_given_split_is_not_read_again_to_find_that_it_has_no_folds(folds_read):
    assert folds_read("part") == [0]
    with pytest.raises(InputError, match=r"compare\.cross_fit: .* a split that is given"):
        folds_read("part", cross_fit=True)
