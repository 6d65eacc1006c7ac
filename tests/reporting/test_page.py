import json
import shutil

import numpy as np
import pytest

import unalike
from unalike.core.errors import InputError
from unalike.reporting import page as pages
from unalike.reporting import write_report
from unalike.reporting.sections.features import aligned

SHOWN = {"html": True}


def test_the_verdict_comes_first_and_the_records_last(made_up):
    run = made_up()
    failure = {"text": 'gate.worst: the auc is below 0.9 at "east".'}
    run.results["gate"] = {"passed": False, "failures": [failure], "unjudged": ["west"]}
    run.results["methods"]["fedavg"]["training"]["diverged"] = True
    text = run.report().text
    for words in [
        *run.results["verdict"]["text"],
        *("gate has failed", failure["text"], 'lack of a score: "west"', "ward has gaps"),
        *(
            'diverged under "fedavg"',
            "predicts with",
            "test rows, 800 in all",
            "weight the clients",
        ),
        *("chosen on validation rows", "Gain by client A gain", "Each method by itself"),
        *("Each client's blend", "Score by setting", "Validation AUC", "against bytes"),
        *("against time", "Worst tenth", 'true-positive rate is 0.150: it is lowest for "ward"'),
        *("added to the others", "Feature shift", "Label map", "Length of each update"),
        *("By class", "worst off first"),
    ]:
        _, found, text = text.partition(words)
        assert found, words


def test_a_gain_is_drawn_at_its_clients_name_with_its_interval(made_up):
    run = made_up()
    page = run.report()
    chart = next(iter(page.charts.values()))
    for name, own in run.results["clients"].items():
        row = chart["layout"]["yaxis"]["ticktext"].index(name)
        drawn = [x for t in page.traces("Gain,") for x, y in zip(t["x"], t["y"]) if y == row]
        wanted = [own["gain"], *own["gain_interval"]]
        assert sorted(drawn) == pytest.approx(sorted(wanted), rel=1e-4)


def test_costs_add_up_over_the_rounds(made_up):
    page = made_up().report()
    assert page.traces("Score against bytes")[0]["x"] == [4000 * n for n in range(1, 13)]
    assert page.traces("Score against time")[0]["x"] == [n / 2 for n in range(1, 13)]
    assert {trace["name"] for trace in page.traces("Score against bytes")} == {"fedavg", "ward"}


def test_where_alone_wins_drift_is_the_best_federated_methods(made_up):
    run = made_up()
    run.results["winner"] = "alone"
    run.write("rounds.jsonl", *run.lines("baselines/alone.jsonl"))
    page = run.report()
    assert 'Under "ward". A cosine' in page.text and 'given under "ward"' in page.text
    lengths = [o["drift"]["east"][0] for o in run.lines("methods/1.jsonl") if "drift" in o]
    assert {t["name"]: t["y"] for t in page.traces("Length")}["east"] == lengths


def test_rounds_that_differ_only_by_their_axes_are_drawn_alike():
    first = np.random.default_rng(0).normal(size=(20, 3))
    mirrored = first @ np.array([[1.8, 2.4, 0], [2.4, -1.8, 0], [0, 0, 1]])
    found = aligned(
        {1: {"a": first[:9], "b": first[9:]}, 2: {"b": mirrored[9:], "a": mirrored[:9]}}
    )
    assert np.allclose(found[1]["a"], found[2]["a"]) and np.allclose(found[1]["b"], found[2]["b"])
    assert np.array_equal(found[2]["a"][:, 2], first[:9, 2])


def test_seeds_and_settings_that_are_not_numbers_have_curves_too(made_up):
    run = made_up()
    for point, hidden in zip(run.results["series"], ([8], [16], [16, 8])):
        point["settings"] = {"model.hidden": hidden}
    chart = run.report().charts["Score by setting, with one SD between seeds"]
    assert chart["layout"]["xaxis"]["ticktext"] == ["[8]", "[16]", "[16, 8]"]
    run.results["series"] = [run.results["series"][0] | {"settings": {}}]
    assert run.report().traces("Score by seed")[-1]["y"] == [0.79, 0.81]


def test_users_text_makes_no_tags_in_the_page_or_its_charts(hostile):
    page = hostile.report()
    assert not {"img", "i"} & set(page.tags) and page.tags.count("script") == len(page.charts)
    assert all(name in page.text for name in [*hostile.names, hostile.word])
    charts = json.dumps([*page.charts.values()])
    assert "&lt;b&gt;=1+1" in charts and "&#37;{x} &amp;amp;" in charts
    assert "<" not in charts.replace("<br>", "").replace("<extra></extra>", "")


def test_ten_thousand_clients_are_all_counted_in_under_ten_megabytes(crowd):
    assert crowd.path.stat().st_size < 10_000_000
    assert sum(sum(bars["y"]) for bars in crowd.traces("How the gains")) == 10_000
    assert len(json.dumps(crowd.charts)) < 300_000 and "holds the first" not in crowd.text


def test_records_that_do_not_fit_are_cut_from_the_best_off(made_up, monkeypatch):
    monkeypatch.setitem(pages._ROOM, "clients", 4000)
    run = made_up([f"site-{number:03}" for number in range(100)])
    page, clients = run.report(), run.results["clients"]
    records = page.path.read_text("utf-8").partition("worst off first")[2].partition("<footer")[0]
    ranked = sorted(clients, key=lambda name: clients[name]["gain"])
    assert ranked[0] in records and ranked[-1] not in records and "of 100 rows" in records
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


def test_a_real_comparison_has_all_that_a_made_up_one_has(sites, ill, made_up, read_page, tmp_path):
    quick = {"rounds": 2, "model": "mlp", "train": {"lr": 0.1}, "workers": 1, "progress": False}
    quick["clock"] = {"speed": 100}
    plan = {"methods": ["fedavg"], "trials": 1, "sweep": {"train.epochs": [1, 2]}}
    data, out = ill | {"report_by": ["job"]}, tmp_path / "out"
    unalike.compare(sites, out, data=data, compare=plan, gate={"worst": 0.1}, **quick)
    page = read_page(out / "report.html")
    titles = [[title.split(",")[0] for title in own.charts] for own in (page, made_up().report())]
    assert titles[0] == titles[1]
    assert "gate is passed" in page.text and 'By "job", the gap' in page.text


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


def test_a_run_of_the_first_release_opens_and_says_what_it_lacks(made_up):
    def only(entry, keys):
        return {key: entry[key] for key in keys.split()}

    run, both = made_up(), "alone pooled gain gain_interval bytes_up bytes_down"
    results = only(run.results, "format metric method privacy training baselines notices")
    results["summary"] = only(run.results["summary"], f"mean weighted worst std undefined {both}")
    clients = run.results["clients"].items()
    results["clients"] = {n: only(own, f"rows model rounds score {both}") for n, own in clients}
    keys = "round seconds bytes_up bytes_down screened validation"
    run.write("rounds.jsonl", *(only(line, keys) for line in run.lines("rounds.jsonl")))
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
def test_a_damaged_file_is_named(made_up, file, content):
    run = made_up()
    run.write("results.json", run.results)
    (run.directory.path / file).write_bytes(content)
    with pytest.raises(InputError, match=file):
        write_report(run.directory, True, False)
    assert not run.directory.report.exists()


def test_a_place_that_cannot_be_written_is_named(made_up):
    run = made_up()
    run.directory.tables.write_text("in the way")
    with pytest.raises(InputError, match=r"cannot be written: File exists \(.*tables\)"):
        run.report()
