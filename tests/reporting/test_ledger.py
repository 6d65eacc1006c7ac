import csv

import pytest

from unalike import InputError
from unalike.reporting.tables import format_bytes

EVENTS = ("clock", "late", "lost", "ledger")


def rows(path):
    with (path / "tables/ledger.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_runs_ledger_has_a_row_for_each_client_and_round(go, clouds, read_page):
    run = go(
        clouds((40, 25, 33, 18, 20, 90)),
        schedule={"kind": "deadline", "deadline": 0.06, "retries": 1},
        faults={"dropout": 0.3, "corrupt": {"clients": ["c0"], "kind": "scale", "factor": 50}},
        uplink={"compress": {"top_k": 0.2}, "robust": {"screen": True}},
        report={"html": True},
    )
    found, lines = rows(run.path), run.lines()
    assert len(found) == 18 and {"used", "late", "screened"} <= {row["outcome"] for row in found}
    for row in found:
        line, name = lines[int(row["round"]) - 1], row["client"]
        assert name in line["answered" if row["outcome"] == "used" else row["outcome"]]
        assert [int(row["bytes_up"]), int(row["bytes_down"])] == line["bytes"][name]
        assert row["reason"] == (line["screened"] | line.get("lost", {})).get(name, "")
        keys = ("seconds", "waited", "retries", "staleness", "error", "norm")
        assert {key: float(row[key]) for key in keys if row[key]} == line["ledger"][name]
    page = read_page(run.path / "report.html")
    assert page.traces("Score against the clock")[0]["x"] == pytest.approx([0.06, 0.12, 0.18])


def test_the_page_adds_up_each_clients_rounds_and_the_csv_is_one_table(stored, monkeypatch):
    monkeypatch.setattr("unalike.reporting.run._ROWS_AT_A_TIME", 5)
    run = stored.rename(["=1+1", "b", "c", "d"])
    run.results["winner"], log = "fedavg", run.logs["fedavg"]
    first, second, *rest = run.lines(log)
    first |= {"answered": ["b"], "outvoted": ["b"], "offline": ["e"], "note": "Too few."}
    second |= {"answered": ["c", "d"], "late": ["b"], "lost": {"=1+1": "it declined"}}
    run.write(log, first, second, *rest)
    page, found = run.report(), rows(run.directory.path)
    assert "18 used, 1 outvoted, 3 unused, 1 late, 1 lost, 1 offline" in page.text
    up, down = (format_bytes(6 * size) for size in first["bytes"]["b"])
    busy = sum(line["ledger"]["b"]["seconds"] for line in run.lines(log))
    assert f"b 4 1 0 1 0 0 {up} {down} {busy:.3f}" in page.text
    assert len(found) == 25 and [(r["client"], r["outcome"], r["reason"]) for r in found[:2]] == [
        ("'=1+1", "unused", "Too few."),
        ("b", "outvoted", ""),
    ]


def test_there_is_none_where_all_answered_or_where_cohorts_are_secret(stored):
    stored.report()
    stored.results["privacy"] = {"level": "client", "epsilon": 8.0, "delta": 1e-5}
    page = stored.report()
    assert "who took part is not shown" in page.text and "What became" not in page.text
    assert not (stored.directory.tables / "ledger.csv").exists()
    stored.results["privacy"] = None
    for log in stored.logs.values():
        lines = stored.lines(log)
        stored.write(log, *({k: v for k, v in own.items() if k not in EVENTS} for own in lines))
    assert "ledger" not in stored.report().text


def test_a_damaged_ledger_is_put_down_to_its_log(stored):
    stored.results["winner"], log = stored.word, stored.logs[stored.word]
    damage = {"ledger": {"=1+1": {"seconds": "long"}}}
    stored.write(log, *(own | damage for own in stored.lines(log)))
    with pytest.raises(InputError, match=r"1\.jsonl is missing or damaged"):
        stored.report()
