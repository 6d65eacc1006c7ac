import html
import importlib
import json
import pkgutil
import shutil

import numpy as np
import pytest

import unalike
from unalike.core.errors import InputError
from unalike.reporting import page as pages
from unalike.reporting import sections, write_report
from unalike.reporting.sections.differences import align

SHOWN = {"html": True}


def test_every_section_is_on_the_page_once():
    names = (own.name for own in pkgutil.iter_modules(sections.__path__, f"{sections.__name__}."))
    defined = [vars(importlib.import_module(name)) for name in names]
    shows = [own[name] for own in defined for name in own if name.startswith("show_")]
    assert sorted(pages.SECTIONS, key=id) == sorted(shows, key=id)


def test_the_verdict_comes_first_and_the_records_last(stored):
    failure = {"text": 'gate.worst: the auc is below 0.9 at "east".'}
    stored.results["gate"] = {"passed": False, "failures": [failure], "unjudged": ["west"]}
    stored.results["methods"]["fedavg"]["training"]["diverged"] = True
    stored.results["notices"].append("The column ward has gaps.")
    (by,) = stored.results["groups"]
    lowest = min(by["groups"], key=lambda name: by["groups"][name]["tpr"])
    text = stored.report().text
    for words in [
        *stored.results["verdict"]["text"],
        *("gate has failed", failure["text"], 'lack of a score: "west"', "ward has gaps"),
        *(
            'diverged under "fedavg"',
            "predicts with",
            "test rows, 160 in all",
            "weight the clients",
        ),
        *("chosen on validation rows", "Gain by client A gain", "Each method by itself"),
        *("Each client's blend", "Score by setting", "Validation AUC", "against bytes"),
        *(
            "against time",
            "Worst tenth",
            f'rate is {by["tpr_gap"]:.3f}: it is lowest for "{lowest}"',
        ),
        *("added to the others", "Feature shift", "Label map", "Length of each update"),
        *("By class", "worst off first"),
    ]:
        _, found, text = text.partition(words)
        assert found, words


def test_a_gain_is_drawn_at_its_clients_name_with_its_interval(stored):
    page = stored.rename(["north", "south", "east", "west"]).report()
    chart = next(iter(page.charts.values()))
    for name, own in stored.results["clients"].items():
        row = chart["layout"]["yaxis"]["ticktext"].index(name)
        drawn = [x for t in page.traces("Gain,") for x, y in zip(t["x"], t["y"]) if y == row]
        wanted = [own["gain"], *own["gain_interval"]]
        assert sorted(drawn) == pytest.approx(sorted(wanted), rel=1e-4)


def test_costs_add_up_over_the_rounds(stored):
    page, lines = stored.report(), stored.lines(stored.logs["fedavg"])
    sent = np.cumsum([line["bytes_up"] + line["bytes_down"] for line in lines])
    seconds = np.cumsum([line["seconds"] for line in lines])
    assert page.traces("Score against bytes")[0]["x"] == pytest.approx(sent, rel=1e-4)
    assert page.traces("Score against time")[0]["x"] == pytest.approx(seconds, rel=1e-4)
    names = {html.unescape(trace["name"]) for trace in page.traces("Score against bytes")}
    assert names == {"fedavg", stored.word}


def test_where_alone_wins_drift_is_the_best_federated_methods(stored):
    stored.results["winner"], lines = "alone", stored.lines(stored.logs[stored.word])
    lines[-1]["validation"] |= {"score": 1.0, "loss": 0.01}
    stored.write(stored.logs[stored.word], *lines)
    stored.write("rounds.jsonl", *stored.lines("baselines/alone.jsonl"))
    page = stored.report()
    assert f'Under "{stored.word}". A cosine' in page.text
    assert f'given under "{stored.word}"' in page.text
    lengths = [line["drift"]["=1+1"][0] for line in lines if "drift" in line]
    assert {t["name"]: t["y"] for t in page.traces("Length")}["=1+1"] == lengths


def test_rounds_that_differ_only_by_their_axes_are_drawn_alike():
    first = np.random.default_rng(0).normal(size=(20, 3))
    mirrored = first @ np.array([[1.8, 2.4, 0], [2.4, -1.8, 0], [0, 0, 1]])
    found = align({1: {"a": first[:9], "b": first[9:]}, 2: {"b": mirrored[9:], "a": mirrored[:9]}})
    assert np.allclose(found[1]["a"], found[2]["a"]) and np.allclose(found[1]["b"], found[2]["b"])
    assert np.array_equal(found[2]["a"][:, 2], first[:9, 2])


def test_seeds_and_settings_that_are_not_numbers_have_curves_too(stored):
    for point, hidden in zip(stored.results["series"], ([8], [16, 8])):
        point["settings"] = {"model.hidden": hidden}
    chart = stored.report().charts["Score by setting, with one SD between seeds"]
    assert chart["layout"]["xaxis"]["ticktext"] == ["[8]", "[16, 8]"]
    stored.results["series"] = [stored.results["series"][0] | {"settings": {}}]
    assert stored.report().traces("Score by seed")[-1]["y"] == pytest.approx(
        stored.results["series"][0]["choice"]["by_seed"], rel=1e-4
    )


def test_users_text_makes_no_tags_in_the_page_or_its_charts(stored):
    page = stored.report()
    assert not {"img", "i"} & set(page.tags) and page.tags.count("script") == len(page.charts)
    assert all(name in page.text for name in [*stored.names, stored.word])
    charts = json.dumps([*page.charts.values()])
    assert "&lt;b&gt;=1+1" in charts and "&#37;{x} &amp;amp;" in charts
    assert "<" not in charts.replace("<br>", "").replace("<extra></extra>", "")


@pytest.mark.exhaustive
@pytest.mark.slow
def test_ten_thousand_clients_are_all_counted_in_under_ten_megabytes(crowd):
    assert crowd.path.stat().st_size < 10_000_000
    assert sum(sum(bars["y"]) for bars in crowd.traces("How the gains")) == 10_000
    assert len(json.dumps(crowd.charts)) < 300_000 and "holds the first" not in crowd.text


def test_records_that_do_not_fit_are_cut_from_the_best_off(stored, monkeypatch):
    monkeypatch.setitem(pages._ROOM, "clients", 4000)
    run = stored.rename([f"site-{number:03}" for number in range(100)])
    page, clients = run.report(), run.results["clients"]
    records = page.path.read_text("utf-8").partition("worst off first")[2].partition("<footer")[0]
    ranked = sorted(clients, key=lambda name: clients[name]["gain"])
    assert ranked[0] in records and ranked[-1] not in records and "of 100 rows" in records
    assert sum(page.traces("What each client added")[0]["y"]) == 100
    assert len((run.directory.tables / "clients.csv").read_text().splitlines()) == 101


def test_a_run_writes_its_page_and_report_writes_the_same_again(go, sites, ill, read_page):
    run = go(sites, data=ill, baselines=["alone", "pooled"], fallback=True, report=SHOWN)
    page = read_page(run.path / "report.html")
    assert run.results["verdict"]["text"][0] in page.text and "Not in this" not in page.text
    assert {t["name"] for t in page.traces("Validation AUC")} == {"fedavg", "alone", "pooled"}
    before = page.path.read_bytes()
    shutil.rmtree(run.path / "models")
    page.path.unlink()
    assert unalike.report(run.path).read_bytes() == before


def test_a_comparison_writes_a_page_that_lacks_nothing(comparison, read_page):
    page = read_page(comparison / "report.html")
    assert "gate is passed" in page.text and "Not in this report" not in page.text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({}, "By target"),
        ({"data": {"split": [0.8, 0, 0.2]}}, "the last round was kept"),
        ({"data": {"split": [0.8, 0.2, 0]}}, "No client has a test RMSE"),
        ({"method": "alone", "baselines": ["alone"]}, "No updates were sent"),
    ],
)
def test_a_run_that_lacks_something_says_so(go, sites, cost, read_page, settings, words):
    data = cost | {"ignore": ["ill", "part"], "split": [0.6, 0.2, 0.2]} | settings.get("data", {})
    run = go(sites, **settings | {"data": data, "report": SHOWN, "rounds": 1})
    assert words in read_page(run.path / "report.html").text


def test_a_run_that_blew_up_still_has_a_page_that_warns(go, sites, cost, read_page, tmp_path):
    with pytest.raises(InputError, match="NaN or infinite"):
        go(sites, data=cost, train={"lr": 1e6}, report=SHOWN, out=tmp_path / "out")
    assert "Training diverged" in read_page(tmp_path / "out/report.html").text


def test_a_run_of_the_first_release_opens_and_says_what_it_lacks(stored):
    def only(entry, keys):
        return {key: entry[key] for key in keys.split()}

    run, both = stored, "alone pooled gain gain_interval bytes_up bytes_down"
    results = only(run.results, "format metric method privacy training baselines notices")
    results["method"] = "fedavg"
    results["summary"] = only(run.results["summary"], f"mean weighted worst std undefined {both}")
    clients = run.results["clients"].items()
    results["clients"] = {n: only(own, f"rows model rounds score {both}") for n, own in clients}
    keys = "round seconds bytes_up bytes_down screened validation"
    run.write("rounds.jsonl", *(only(line, keys) for line in run.lines(run.logs["fedavg"])))
    run.directory.labels.unlink()
    run.directory.inspection.unlink()
    run.results = results
    page = run.report()
    assert "No verdict: the release" in page.text and page.text.count("did not record it") == 3
    assert page.traces("Gain") and "joint" not in page.text.lower()


@pytest.mark.parametrize("content", [b'{"round": 1, "sec', b"[]", b'{"format": 1}', b"\xff\x00"])
@pytest.mark.parametrize(
    "file", ["results.json", "methods/0.jsonl", "labels.json", "inspection.json", "run.json"]
)
def test_a_damaged_file_is_named(stored, file, content):
    stored.write("results.json", stored.results)
    (stored.directory.path / file).write_bytes(content)
    with pytest.raises(InputError, match=file):
        write_report(stored.directory, True, False)
    assert not stored.directory.report.exists()


def test_a_place_that_cannot_be_written_is_named(stored):
    stored.directory.tables.write_text("in the way")
    with pytest.raises(InputError, match=r"cannot be written: File exists \(.*tables\)"):
        stored.report()
