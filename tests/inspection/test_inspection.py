import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from scipy import stats
from scipy.spatial.distance import jensenshannon

from unalike.api.inspect import inspect
from unalike.cli.printing import print_inspection
from unalike.core.channels import UndeclaredUpload
from unalike.data.config.settings import DataSettings
from unalike.data.prepare import prepare
from unalike.inspection.client import InspectionClient
from unalike.inspection.inspect import inspect_data, nearest_alpha
from unalike.inspection.label_counts import label_counts

KEYS = {"target": "ill", "client": "site"}


@pytest.fixture
def visits():
    draw = np.random.default_rng(0)
    age = draw.integers(20, 80, 900)
    return pl.DataFrame(
        {
            "site": draw.choice(["a", "b", "c"], 900),
            "age": age,
            "income": draw.lognormal(10, 1, 900).round(),
            "job": draw.choice(["cook", "nurse", None], 900).tolist(),
            "ill": np.where(age + draw.normal(0, 10, 900) > 60, "yes", "no"),
        }
    )


def test_label_figures_agree_with_scipy():
    settings = DataSettings.model_validate({"source": "digits", "partition": {"clients": 4}})
    prepared = prepare(settings, 0)
    found, counts = inspect_data(prepared, settings, 0), label_counts(prepared)["clients"]
    pooled = np.sum(list(counts.values()), axis=0)
    for name, client in found["clients"].items():
        shares = np.array(counts[name]) / client["rows"]
        assert client["shares"] == pytest.approx(shares) and shares.sum() == pytest.approx(1)
        assert client["entropy"] == pytest.approx(stats.entropy(shares, base=2))
        assert client["jensen_shannon"] == pytest.approx(jensenshannon(shares, pooled, 2))
        # Any two corners of this simplex are 1 apart.
        corners = np.eye(10) / np.sqrt(2)
        moved = stats.wasserstein_distance_nd(corners, corners, shares, pooled)
        assert client["wasserstein"] == pytest.approx(moved)
    between = found["pairs"]["jensen_shannon"][1][3]
    assert between == pytest.approx(jensenshannon(counts["1"], counts["3"], 2))


def test_a_numeric_target_is_described_in_its_own_units(look):
    draw = np.random.default_rng(0)
    targets = {"a": draw.normal(500, 40, 300), "b": draw.lognormal(6, 0.5, 200)}
    found = look({name: (draw.normal(size=(len(y), 2)), y) for name, y in targets.items()})
    pooled, edges = np.concatenate(list(targets.values())), found["target"]["edges"]
    assert found["target"]["shares"] == pytest.approx([0.1] * 10, abs=0.01)
    for name, y in targets.items():
        client = found["clients"][name]
        assert [client["mean"], client["spread"]] == pytest.approx([y.mean(), y.std()])
        assert client["shares"] == pytest.approx(np.histogram(y, [0, *edges, 1e9])[0] / len(y))
        distance = stats.wasserstein_distance(y, pooled)
        assert client["wasserstein"] == pytest.approx(distance, rel=0.005)


@pytest.mark.parametrize("alpha", [0.1, 1, 5])
def test_alpha_is_recovered_even_from_small_clients(alpha):
    draw = np.random.default_rng(0)
    counts = draw.multinomial(20, draw.dirichlet([alpha] * 10, 1000))
    assert nearest_alpha(counts.astype(float)) == pytest.approx(alpha, rel=0.1)


def test_leaks_and_identifiers_are_named_and_honest_columns_are_not(look, visits):
    assert look(visits, **KEYS)["suspects"] == []
    draw, ill = np.random.default_rng(1), visits["ill"].to_numpy() == "yes"
    table = visits.with_columns(
        bill=ill * draw.lognormal(6, 0.5, 900),
        ward=np.where(ill, draw.choice(["A", "B"], 900), "home"),
        dose=pl.Series(np.where(ill, draw.random(900), np.nan), nan_to_null=True),
        ticket=draw.permutation(900) + 70_000,
        stamp=draw.integers(1, 9999, 900).cumsum(),
        patient_id=np.arange(900),
    )
    assert {s["column"]: (s["kind"], s["used"]) for s in look(table, **KEYS)["suspects"]} == {
        **dict.fromkeys(["bill", "ward", "dose"], ("leak", True)),
        **dict.fromkeys(["ticket", "stamp"], ("identifier", True)),
        "patient_id": ("identifier", False),
    }


def test_a_leak_of_a_number_is_named(look, visits):
    table = visits.with_columns(logged=pl.col("income").log())
    (suspect,) = look(table, target="income", client="site")["suspects"]
    assert (suspect["column"], suspect["kind"]) == ("logged", "leak")


def test_every_column_is_accounted_for(visits):
    table = visits.with_columns(one=1, note=pl.lit("x"))
    found = inspect(table, **KEYS, data={"ignore": ["note"]})
    assert json.loads(json.dumps(found, allow_nan=False)) == found
    assert {column["name"]: column["kind"] for column in found["columns"]} == {
        "ill": "target",
        "site": "client",
        "age": "number",
        "income": "number",
        "job": "category",
        "note": "unused",
        "one": "unused",
    }


def test_held_out_rows_are_never_read(visits):
    settings = DataSettings(**KEYS)
    prepared = prepare(settings, 0, visits)
    rows, held = prepared.rows, prepared.rows.bounds[0, -1]
    x, y = rows.x.clone(), rows.y.clone()
    x[held:], y[held:] = torch.nan, -1
    spoiled = replace(prepared, rows=replace(rows, x=x, y=y))
    assert inspect_data(spoiled, settings, 0) == inspect_data(prepared, settings, 0)


def test_a_client_cannot_send_what_is_not_declared(look, visits, monkeypatch):
    monkeypatch.setattr(InspectionClient, "answer", lambda self, op, message: {op: {"x": self.x}})
    with pytest.raises(UndeclaredUpload):
        look(visits, **KEYS)


X = np.random.default_rng(0).normal(size=(600, 200))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("given", "keys"),
    [
        ({"only": (X[:9], np.arange(9) % 2)}, {}),
        ({"a": (X[:1, :1], [0]), "b": (X[1:2, :1], [1])}, {}),
        ({"a": (X[:9, :2] * 0, X[:9, 0]), "b": (X[:1, :2] * 0, X[:1, 1])}, {}),
        ({"a": {"train": (X[:9], np.arange(9) % 2)}, "b": {"test": (X[:2], [0, 1])}}, {}),
        ({"a": (X[:599, :3], np.arange(599) // 2), "b": (X[:1, :3], [299])}, {}),
        ({"a": (X[:9, :3], np.arange(9) % 2), "b": (X[:4, :3], [1] * 4)}, {"task": "regression"}),
    ],
)
def test_odd_federations_give_plain_json_and_print(look, given, keys):
    found = look(given, disclosure_control=False, **keys)
    json.dumps(found, allow_nan=False)
    print_inspection(found)
    assert not found["shifts"]["concept"]["found"]


def test_findings_come_first_and_names_cannot_steer_the_terminal(look, visits, capsys):
    table = visits.with_columns(
        pl.col("site").replace("a", "a\x1b[2J"), pl.col("ill").alias("copy\x1b[2J")
    )
    print_inspection(look(table, **KEYS))
    out = capsys.readouterr().out
    assert out.startswith("No label, feature or concept shift") and "\x1b" not in out
    assert out.index("may leak the target") < out.index("read as") < out.index("entropy")


def test_many_clients_print_in_a_page(look, capsys):
    print_inspection(look(source="synthetic", synthetic={"clients": 200, "rows": 10}))
    assert len(capsys.readouterr().out.splitlines()) < 50
