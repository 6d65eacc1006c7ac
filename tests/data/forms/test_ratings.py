import numpy as np
import polars as pl
import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import somersd

import unalike
from unalike import InputError
from unalike.aggregation.compression import DecodeError, unpack_rows
from unalike.core.forms.form import list_items
from unalike.core.metrics import METRICS

INLINE = {"engine": {"executor": "inline"}, "model": "mf"}


def ratings(users=12, films=200, each=40):
    """A rating is the user's level plus the film's."""
    draw, user = np.random.default_rng(0), np.arange(users * each) // each
    film = np.concatenate([draw.choice(films, each, replace=False) for _ in range(users)])
    stars = draw.normal(6, 1, users)[user] + draw.normal(size=films)[film]
    parts = np.array(["train", "train", "validation", "test"])[np.arange(len(user)) % 4]
    columns = {"user": user, "film": film, "stars": stars.round(2), "part": parts}
    return pl.DataFrame(columns).with_columns(shop=pl.col("user") % 3)


def keys(client="user", **more):
    own = {"item": "film", "user": "user"} | more
    usual = {"target": "stars", "client": client, "split": "part", "ratings": own}
    return usual | ({"disclosure_control": False} if client == "shop" else {})


def test_a_row_is_the_place_of_its_item(ready):
    rows = ratings()
    data = ready(rows, **keys())
    items = list_items(data.encoding.task.form)
    assert [items[int(p) - 1] for p in data.rows.x[:, 0]] == [
        str(film) for film in rows["film"][data.rows.origin]
    ]


def test_a_file_with_double_colons_keeps_its_items_leading_zeros(ready, tmp_path):
    lines = [f"{n % 3}::00{n % 7}1::{n % 10 + 0.5}::1365029107" for n in range(60)]
    (tmp_path / "ratings.dat").write_text("\n".join(lines))
    own = keys() | {"split": [0.6, 0.2, 0.2], "columns": ["user", "film", "stars", "time"]}
    data = ready(source=str(tmp_path / "ratings.dat"), **own)
    assert list_items(data.encoding.task.form) == [f"00{n}1" for n in range(7)]


@pytest.mark.parametrize("client", ["user", "shop"])
def test_only_the_items_that_a_client_rated_travel(go, ready, traffic, client):
    rows = ratings(films=2000)
    items = list_items(ready(rows, **keys(client)).encoding.task.form)
    go(rows, data=keys(client), method="fedrec", rounds=1, **INLINE)
    assert len(traffic) == rows[client].n_unique()
    for _, name, down, up in traffic:
        assert set(down["model"]) == {"items.weight"}
        assert set(up["update"]) == {"items.weight", "@rows.items.weight"}
        own = rows.filter(pl.col(client) == int(name), part="train")["film"]
        assert {int(items[place - 1]) for place in up["update"]["@rows.items.weight"]} == set(own)


def test_an_item_moves_by_the_damped_mean_over_those_who_rated_it(go, traffic):
    def table(by_item):
        traffic.clear()
        method = {"name": "fedrec", "by_item": by_item, "damping": 2.0}
        run = go(ratings(), data=keys(), method=method, rounds=1, **INLINE)
        return run.weights("0")["items.weight"] - traffic[0][2]["model"]["items.weight"]

    moved, plain = table(True), table(False)
    like = {"items.weight": plain}
    steps = torch.stack([unpack_rows(up["update"], like)["items.weight"] for *_, up in traffic])
    raters = steps.any(2).sum(0)[:, None]
    assert raters.max() > 2
    torch.testing.assert_close(plain, steps.mean(0))
    torch.testing.assert_close(moved, steps.sum(0) / (raters + 2))


@pytest.mark.parametrize(("client", "model"), [("user", "mf"), ("shop", "ncf")])
def test_sharing_items_teaches_a_client_films_that_it_never_rated(go, client, model):
    settings = {"method": "fedrec", "model": model, "baselines": ["alone"], "rounds": 12}
    run = go(ratings(films=50), data=keys(client), train={"lr": 0.1, "batch_size": 8}, **settings)
    assert run.summary["weighted"] < 0.75 * run.summary["alone"]


def test_predict_gives_what_was_scored_and_names_strangers(go, caplog):
    rows = ratings()
    run = go(rows, data=keys("shop"), method="fedrec", model="mf")
    tests = rows.filter(shop=1, part="test")
    errors = unalike.predict(run.path, tests, "1")["prediction"] - tests["stars"]
    assert (errors**2).mean() ** 0.5 == pytest.approx(run.clients["1"]["score"], rel=1e-5)
    unalike.predict(run.path, pl.DataFrame({"user": [0, 1], "film": [1, 999]}), "1")
    assert "scored as new ones, in 1 of 2" in caplog.text and "999" in caplog.text


@pytest.mark.parametrize("method", ["fedavg", "fedrec", "ditto", "fedem", "fml"])
def test_a_platforms_users_are_passed_on_only_if_they_are_named(go, tmp_path, method):
    run = go(ratings(), data=keys("shop"), method=method, rounds=1, **INLINE)

    def has_users(*files):
        tensors = [pair for file in files for pair in load_file(file).items()]
        return any(own[1:].any() for name, own in tensors if "users" in name)

    bare = unalike.export(run.path, "0", tmp_path / "bare", onnx=False)
    assert not has_users(bare / "model.safetensors", *run.path.glob("welcome/*.safetensors"))
    whole = unalike.export(run.path, "0", tmp_path / "whole", onnx=False, include="users")
    assert has_users(whole / "model.safetensors")


def test_one_users_ratings_are_one_persons(ready):
    rows = ready(ratings(), **keys()).rows
    assert rows.too_few(rows.span(0, "train")) and len(set(rows.groups)) == 12


def test_concordance_is_somers_d_rescaled():
    for seed in range(5):
        draw = np.random.default_rng(seed)
        y, predicted = draw.integers(5, size=(2, 30)).astype(float)
        expected = (somersd(y, predicted + y // 2).statistic + 1) / 2
        assert METRICS["concordance"].score(predicted + y // 2, y) == pytest.approx(expected)


@pytest.mark.parametrize("places", [[3, 3], [5, 2], [-1, 2], [2, 100], [1]])
def test_sparse_rows_at_impossible_places_are_refused(places):
    sent = {"w": torch.ones(2, 4), "@rows.w": torch.tensor(places, dtype=torch.int32)}
    with pytest.raises(DecodeError):
        unpack_rows(sent, {"w": torch.zeros(100, 4)})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (keys(item="flim"), 'Did you mean "film"'),
        (keys(item="stars"), "Choose one"),
        (keys("shop", users=2), "has 4 users.*Raise it"),
        (keys(catalogue="none.csv"), "there is no file"),
        (keys(users=5), "is for platforms"),
    ],
)
def test_bad_settings_are_refused_with_a_remedy(ready, data, message):
    with pytest.raises(InputError, match=message):
        ready(ratings(), **data)


@pytest.mark.slow
@pytest.mark.parametrize("client", ["user", "shop"])
def test_a_newcomer_needs_no_catalogue_and_gets_the_runs_items(go, tmp_path, client):
    rows = ratings(films=40, each=20).with_columns(film=pl.format("00{}", "film"))
    settings = {"method": "fedrec", "rounds": 10, "train": {"lr": 0.3}}
    run = go(rows.filter(pl.col(client) > 0), data=keys(client), **settings, **INLINE)
    own = rows.filter(pl.col(client) == 0)
    found = unalike.onboard(run.path, own, "0", tmp_path / "new", progress=False)
    assert found["clients"]["0"]["gain"] > 0
    assert unalike.predict(tmp_path / "new", own, "0").height == own.height


def test_privacy_for_records_is_refused_where_a_new_user_can_move_others(go, tmp_path):
    pl.DataFrame({"film": range(200)}).write_csv(catalogue := tmp_path / "films.csv")
    data = keys("shop", users=6, catalogue=str(catalogue))
    data["schema"] = {"shape": [2], "range": [0, 12]}
    private = {"privacy": {"level": "record", "epsilon": 8.0}}
    with pytest.raises(InputError, match="how other rows are numbered"):
        go(ratings(), data=data, method="fedavg", uplink=private, **INLINE)


def test_mutual_learning_shares_a_model_that_takes_ratings(go):
    assert go(ratings(), data=keys(), method="fml", rounds=1, **INLINE).summary["bytes_up"]
