import contextlib
import random

import numpy as np
import polars as pl
import pytest
import torch
from new_inputs import inputs_of
from scipy.stats import norm
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch.utils.data import TensorDataset

from unalike.core.errors import InputError


def same(a, b):
    tensors = torch.equal(a.rows.x, b.rows.x) and torch.equal(a.rows.y, b.rows.y)
    return tensors and a.rows.names == b.rows.names and a.encoding == b.encoding


def test_one_table_files_and_frames_give_the_same_rows(ready, people, tmp_path):
    people = people.drop("part")
    people.write_csv(tmp_path / "all.csv")
    whole = ready(source=str(tmp_path / "all.csv"), target="ill", client="site")
    assert whole.rows.names == ["2", "10", "NA"]
    sites = {name: part.drop("site") for (name,), part in people.group_by("site")}
    folder = tmp_path / "sites [new]"
    folder.mkdir()
    for index, (name, part) in enumerate(sites.items()):
        columns = np.roll(part.columns, index).tolist()
        part[columns].write_csv(folder / f"{name}.csv", separator=",;\t"[index], null_value="?")
    for source in (folder, folder / "*.csv"):
        files = ready(source=str(source), target="ill")
        assert same(whole, files)
    assert same(whole, ready(sites, target="ill"))
    span = files.rows.span(1, "test")
    again = inputs_of(files.encoding, folder / "10.csv")
    assert torch.equal(again[files.rows.origin[span]], files.rows.x[span])


def test_pandas_frames_read_as_polars_frames_do(ready, people, keys):
    pandas = pytest.importorskip("pandas")
    people = people.with_columns(old=pl.col("age") > 50)
    frame = pandas.DataFrame(people.to_dict(as_series=False))
    assert same(ready(people, **keys), ready(frame, **keys))
    frame = frame.astype({"age": "Int64", "job": "category", "income": "Float64"})
    assert same(ready(people, **keys), ready(frame, **keys))


def test_rows_without_a_target_and_clients_without_rows_are_left_out(ready, people, keys):
    people = people.with_columns(ill=pl.when(pl.col("site") != "10").then("ill"))
    prepared = ready(people, **keys)
    assert prepared.rows.names == ["2", "NA"]
    assert sorted(prepared.rows.origin) == people["ill"].is_not_null().arg_true().to_list()
    assert f"{people['ill'].null_count()} of 300" in prepared.notices[0]
    assert '"10"' in prepared.notices[1]


def test_a_client_without_training_rows_is_kept(ready, people, keys):
    people = people.with_columns(
        part=pl.when(pl.col("site") == "2").then(pl.lit("test")).otherwise("part")
    )
    assert ready(people, **keys).rows.counts("train")[0] == 0


@pytest.mark.parametrize(
    ("column", "value"),
    [("income", "1.5"), ("job", "spy"), ("ill", "maybe"), ("site", "x"), ("part", "val")],
)
def test_the_fingerprint_follows_every_cell(ready, people, keys, column, value):
    cells = people[column].cast(pl.String).scatter(people["part"].index_of("TEST"), value)
    first, again, other = (ready(f, **keys) for f in (people, people, people.with_columns(cells)))
    assert first.fingerprint == again.fingerprint != other.fingerprint


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ({"target": "il"}, 'Did you mean "ill"'),
        ({"target": None}, "--target"),
        ({"client": None}, "--client.*data.partition"),
        ({"client": "income"}, "row .*is empty"),
        ({"ignore": ["agee"]}, 'Did you mean "age"'),
        ({"ignore": ["ill"]}, "Choose one"),
        ({"ignore": ["age", "income", "job"]}, "No column is left"),
        ({"split": "job"}, "Write train, validation or test"),
        ({"partition": {"kind": "iid"}}, "clients of its own"),
    ],
)
def test_settings_that_do_not_fit_the_table_get_a_remedy(ready, people, keys, more, words):
    with pytest.raises(InputError, match=words):
        ready(people, **keys | more)


def test_a_column_that_one_file_lacks_is_one_that_it_never_fills(ready, people, tmp_path):
    people.write_csv(tmp_path / "a.csv")
    people.with_columns(age=None).write_csv(tmp_path / "b.csv")
    unfilled = ready(source=str(tmp_path), target="ill")
    people.drop("age").write_csv(tmp_path / "b.csv")
    lacking = ready(source=str(tmp_path), target="ill")
    assert torch.equal(lacking.rows.x, unfilled.rows.x)
    assert '"age" cannot be found at "b"' in lacking.notices[0]
    assert inputs_of(lacking.encoding, tmp_path / "b.csv")[:, :2].unique(dim=0).tolist() == [[0, 1]]
    assert ready(source=str(tmp_path), target="ill", ignore=["age"]).rows.names == ["a", "b"]
    with pytest.raises(InputError, match=r'Did you mean "a\.csv"'):
        ready(source=str(tmp_path / "aa.csv"), target="ill")


def test_odd_tables_give_finite_rows_or_a_clear_error(ready):
    draw, worked = random.Random(0), 0
    cells = ["0", "1", "1.0", "2.5", "a", "B", "?", "", "1e308", "-1e308", "inf", "1e-320", "²"]
    for _ in range(120):
        rows = draw.randint(0, 30)
        frame = pl.DataFrame(
            pl.Series(name, draw.choices(draw.sample(cells, 3), k=rows), pl.String)
            for name in "abcy"
        )
        with contextlib.suppress(InputError):
            prepared = ready(frame, target="y", client="c", min_count=1)
            assert prepared.rows.x.isfinite().all() and prepared.rows.y.isfinite().all()
            worked += 1
    assert worked > 20


def test_arrays_keep_their_values_and_given_splits(ready):
    x = np.random.default_rng(0).normal(size=(9, 2, 3))
    y = x.sum((1, 2))
    given = {
        10: {"test": (x[:2], y[:2]), "train": (torch.tensor(x[2:5]), torch.tensor(y[2:5]))},
        2: {"train": (x[5:], y[5:, None]), "validation": (x[:0], y[:0])},
    }
    prepared = ready(given, dtype=torch.float64, disclosure_control=False)
    order, encoding = [5, 6, 7, 8, 2, 3, 4, 0, 1], prepared.encoding
    assert prepared.rows.bounds.tolist() == [[0, 4, 7], [7, 7, 7], [7, 7, 9]]
    assert np.array_equal(prepared.rows.x, x[order])
    assert np.array_equal(inputs_of(encoding, x, torch.float64), x)
    np.testing.assert_allclose(prepared.rows.y, (y[order] - y[2:].mean()) / y[2:].std())


def test_byte_images_are_scaled_and_many_class_indices_stay_classes(ready):
    x = np.tile(np.array([0, 255], np.uint8), (1000, 1, 2, 1))
    prepared = ready((x, np.arange(1000) % 100), partition={"kind": "iid", "clients": 2})
    assert prepared.encoding.task.classes == 100
    assert prepared.rows.y.tolist() == (prepared.rows.origin % 100).tolist()
    assert prepared.rows.x[0].tolist() == [[[-1, 1], [-1, 1]]]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"a": ([[0, 1], [2, np.nan]], [0, 1])}, r'client "a": x\[1, 1\] is nan'),
        ({"a": (np.eye(2), [0, np.inf])}, r"y\[1\] is inf"),
        ({"a": (np.eye(2), [0, 1, 1])}, "one label or number for each row"),
        ({"a": (np.eye(2), [0, 1]), "b": (np.eye(3), [0, 1, 1])}, "one type and shape"),
        ({"a": {"tarin": (np.eye(2), [0, 1])}}, "Use train, validation and test"),
        ({"train": (np.eye(2), [0, 1]), "test": (np.eye(2), [0, 1])}, "splits, not clients"),
        ((np.eye(2), [0, 1]), "data.partition"),
        (np.eye(2), "Give a data frame"),
    ],
)
def test_faulty_arrays_get_a_remedy(ready, given, words):
    with pytest.raises(InputError, match=words):
        ready(given)


def test_datasets_and_array_files_read_as_pairs_do(ready, tmp_path):
    x, y = torch.randn(40, 2, 3), torch.arange(40) % 2
    pairs = {"3": (x[:20], y[:20]), "7": (x[20:], y[20:])}
    expected = ready(pairs)
    assert same(expected, ready({name: TensorDataset(*pair) for name, pair in pairs.items()}))
    np.savez(tmp_path / "all.npz", x=x, y=y, client=np.repeat([3, 7], 20))
    assert same(expected, ready(source=str(tmp_path / "all.npz")))
    for name, (inputs, labels) in pairs.items():
        np.savez_compressed(tmp_path / f"{name}.npz", X=inputs, y=labels.float())
    assert same(expected, ready(source=str(tmp_path / "?.npz")))
    with pytest.raises(InputError, match='no array "label"'):
        ready(source=str(tmp_path / "all.npz"), target="label")


def test_digits_are_scikit_learns(ready):
    prepared, digits = ready(source="digits"), load_digits()
    rows = prepared.rows
    assert len(rows.names) == 10 and sorted(rows.origin) == list(range(1797))
    assert np.array_equal(rows.x, digits.images[rows.origin, None] / 8 - 1)
    assert np.array_equal(rows.y, digits.target[rows.origin])
    assert torch.equal(inputs_of(prepared.encoding, digits.data)[rows.origin], rows.x)


def test_synthetic_is_learnable_and_less_so_by_one_model_as_clients_differ(ready):
    def accuracy(**size):
        rows = ready(source="synthetic", synthetic=size).rows
        train = rows.bounds[0, -1]
        model = LogisticRegression().fit(rows.x[:train].numpy(), rows.y[:train].numpy())
        return model.score(rows.x[train:].numpy(), rows.y[train:].numpy())

    # The centres are 1.8 / sqrt(2) from the boundary; clients' shifts add to the unit noise.
    for heterogeneity in (0, 0.5, 3):
        best = norm.cdf(1.8 / np.sqrt(2 * (1 + (heterogeneity * 1.8) ** 2 / 32)))
        found = accuracy(heterogeneity=heterogeneity, clients=1000, rows=20)
        assert found == pytest.approx(best, abs=0.025)


def test_synthetic_rows_do_not_depend_on_the_split(ready):
    a, b = (ready(source="synthetic", split=s).rows for s in ([1, 0, 0], [0.2, 0.2, 0.6]))
    assert torch.equal(a.x[b.origin], b.x) and torch.equal(a.y[b.origin], b.y)


def test_the_real_tables(ready, real):
    loans = ready(source=str(real / "lending-club/loans.csv"), target="Class", client="addr_state")
    california = loans.rows.names.index("CA")
    assert np.diff(loans.rows.bounds)[:, california].tolist() == [794, 265, 265]
    assert loans.encoding.classes == ["good", "bad"]
    school = ready(source=str(real / "school/school.csv"), target="score", client="school")
    assert (school.encoding.classes, school.rows.x.shape) == (None, (15362, 27))
    hospitals = ready(source=str(real / "heart-disease/hospitals"), target="disease")
    assert hospitals.rows.names == ["cleveland", "hungarian", "switzerland", "va"]
    upstream = {"source": str(real / "heart-disease/processed.*.data"), "target": "disease"}
    with pytest.raises(InputError, match=r"header seems to be missing.*data\.columns"):
        ready(**upstream)
    columns = pl.read_csv(real / "heart-disease/hospitals/va.csv", n_rows=0).columns
    named = ready(**upstream, columns=columns, labels={str(grade): "1" for grade in range(5)[1:]})
    assert named.rows.x.shape == hospitals.rows.x.shape
    assert named.rows.y.sum() == hospitals.rows.y.sum()
