import pytest

from unalike.cli.results import print_results


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "settings", "said"),
    [
        ((40, 30), {"train": {"lr": 0.02}}, "still improving"),
        ((40,), {}, "one client"),
        ([15] * 8, {"schedule": {"fraction": 0.2}}, "took part in no round"),
    ],
)
def test_a_doubtful_gain_is_called_so(go, clouds, sizes, settings, said):
    sound = go(clouds(), baselines=["alone"], rounds=None, train={"lr": 0.3})
    doubtful = go(clouds(sizes), baselines=["alone"], model="linear", **settings)
    assert [any(said in text for text in run.results["notices"]) for run in (sound, doubtful)] == [
        False,
        True,
    ]


def test_a_baseline_that_blew_up_gives_no_verdict(go, sites, cost, capsys):
    run = go(sites, data=cost, baselines=["alone"], model="linear", train={"lr": 3.0, "epochs": 2})
    assert any("worse than a constant" in text for text in run.results["notices"])
    print_results(run.results)
    assert not {"gains", "loses"} & set(capsys.readouterr().out.split())


def test_with_rounds_left_open_training_alone_is_not_cut_short(go, sites, cost, monkeypatch):
    monkeypatch.setattr("unalike.engine.server.rounds._MOST_ROUNDS", 15)
    settings = {"model": "linear", "rounds": None, "train": {"lr": 0.1}, "baselines": ["alone"]}
    run = go(sites, data=cost, **settings)
    scores = [line["validation"]["score"] for line in run.lines("baselines/alone.jsonl")]
    assert 15 < len(scores) < 75 and min(scores) < 0.99 * min(scores[:15])
    assert not any("still improving" in text for text in run.results["notices"])
