import gzip

import numpy as np
import polars as pl
import pytest

from unalike.core.errors import InputError
from unalike.data.config.settings import Partition
from unalike.data.splitting.partitions import deal

LABELS = np.arange(20_000) % 10


def counts(labels=LABELS, seed=0, **keys):
    names, owner = deal(Partition(**keys), labels, None, seed)
    table = np.zeros((len(names), 10), int)
    np.add.at(table, (owner[owner >= 0], labels[owner >= 0]), 1)
    return table


@pytest.mark.parametrize("kind", ["dirichlet", "quantity"])
@pytest.mark.parametrize(("alpha", "clients"), [(0.1, 100), (0.01, 1000), (1e-6, 20_000)])
def test_every_row_is_dealt_and_no_client_is_empty(kind, alpha, clients):
    table = counts(kind=kind, alpha=alpha, clients=clients)
    assert table.sum() == len(LABELS) and table.sum(1).min() >= 1


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_shares_have_the_variance_of_a_dirichlet(alpha):
    variance = 0.1 * 0.9 / (10 * alpha + 1)
    by_class = [counts(seed=seed, alpha=alpha, clients=10) / 2000 for seed in range(20)]
    assert np.var(by_class) == pytest.approx(variance, rel=0.15)
    by_client = counts(np.arange(200_000) % 10, alpha=alpha, clients=200, samples=400) / 400
    assert by_client.var() == pytest.approx(variance + (0.09 - variance) / 400, rel=0.15)


@pytest.mark.parametrize("keys", [{"kind": "iid"}, {"alpha": 0.01}])
def test_samples_are_exact_even_when_classes_run_out(keys):
    assert set(counts(clients=40, samples=500, **keys).sum(1)) == {500}
    with pytest.raises(InputError, match="needs 20,040 rows"):
        counts(clients=40, samples=501, **keys)


def test_iid_clients_are_alike_even_from_sorted_rows():
    table = counts(np.sort(LABELS), kind="iid", clients=4)
    assert set(table.sum(1)) == {5000} and np.abs(table - 500).max() < 80


@pytest.mark.parametrize(("clients", "each"), [(20, 2), (7, 3), (5, 2), (3, 10)])
def test_each_client_holds_its_number_of_classes(clients, each):
    table = counts(kind="classes", clients=clients, classes=each)
    assert set((table > 0).sum(1)) == {each} and table.sum() == len(LABELS)


def test_held_out_labels_do_not_move_training_rows(ready, people):
    keys = {"target": "ill", "split": "part", "partition": {"clients": 4}}
    other = people.with_columns(
        ill=pl.when(pl.col("part") == "TEST").then(pl.lit("maybe")).otherwise("ill")
    )
    before, after = ready(people, **keys).rows, ready(other, **keys).rows
    assert np.array_equal(before.bounds[:2], after.bounds[:2])
    assert np.array_equal(*(rows.origin[: rows.bounds[1, -1]] for rows in (before, after)))


def test_a_file_gives_clients_and_splits(ready, tmp_path):
    path = tmp_path / "p.csv.gz"
    path.write_bytes(gzip.compress(b"client,split\n10,test\n2,train\n10,train\n2,Valid\n"))
    partition = {"kind": "file", "path": str(path)}
    rows = ready((np.eye(4), [0, 1, 0, 1]), partition=partition).rows
    assert (rows.names, rows.origin.tolist()) == (["2", "10"], [1, 2, 3, 0])
    with pytest.raises(InputError, match="has 4 rows, and the data has 3"):
        ready((np.eye(3), [0, 1, 0]), partition=partition)


def test_numbers_are_not_dealt_by_class(ready, people):
    with pytest.raises(InputError, match="deals rows by class"):
        ready(people, target="age", partition={"kind": "dirichlet"})
    assert len(ready(people, target="age", partition={"kind": "quantity"}).rows.names) == 10
