import csv

import pytest

from unalike.engine.storage.directory import TABLES
from unalike.reporting.table import ReportColumn, ReportTable


def rows(run, name):
    with (run.directory.tables / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_csv_has_the_results_unrounded(made_up):
    run = made_up()
    run.results["clients"]["east"] |= {"gain": None, "joint_interval": None}
    run.report()
    found, own = (
        {row["client"]: row for row in rows(run, "clients")},
        run.results["clients"]["west"],
    )
    assert list(found) == run.names and found["east"]["joint_interval_low"] == ""
    assert float(found["west"]["gain"]) == own["gain"] and found["west"]["rows.test"] == "200"
    assert float(found["west"]["joint_interval_high"]) == own["joint_interval"][1]
    assert float(found["west"]["metrics.log-loss"]) == own["metrics"]["log-loss"]


def test_tables_that_a_run_no_longer_has_are_removed_and_users_files_stay(made_up):
    run = made_up()
    run.report()
    every = {f"{name}.{kind}" for name in TABLES for kind in ("csv", "tex")} - {"ledger.tex"}
    assert {path.name for path in run.directory.tables.iterdir()} == every
    (run.directory.tables / "mine.csv").touch()
    del run.results["series"]
    run.report()
    left = {path.name for path in run.directory.tables.iterdir()}
    assert left ^ every == {"series.csv", "series.tex", "mine.csv"}


def test_no_cell_is_a_formula(hostile):
    hostile.report()
    assert [row["client"] for row in rows(hostile, "clients")][:2] == ["<b>=1+1", "'=1+1"]
    for name in TABLES:
        for row in rows(hostile, name):
            assert not any(cell.startswith(("=", "@", "+")) for cell in [*row, *row.values()])


def test_a_name_that_is_not_unicode_is_spelled_out(made_up):
    run = made_up(["caf\udce9", 'two\nlines, "quoted"'])
    run.report()
    assert [row["client"] for row in rows(run, "clients")] == [r"caf\udce9", run.names[1]]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("a_b & 5% #$", r"a\_b \& 5\% \#\$"),
        (
            "[1]\n\n<b>^^",
            r"{[}1{]}  \textless{}b\textgreater{}\textasciicircum{}\textasciicircum{}",
        ),
    ],
)
def test_latex_gets_names_as_text_and_real_minus_signs(name, written):
    columns = [
        ReportColumn("client", "Client", "text", [name]),
        ReportColumn("gain", "Gain", "gain", [-0.25]),
    ]
    assert rf"{written} & $-$0.25 \\" in ReportTable("clients", columns).tex().splitlines()


@pytest.mark.parametrize(
    ("kind", "values", "cells"),
    [
        ("score", [0.81234, 0.9, None], ["0.8123", "0.9000", ""]),
        ("score", [12345.6, 3e20], ["12,346", "3e+20"]),
        ("gain", [0.012, 0.03, -1e-9], ["+0.012", "+0.030", "+0.000"]),
        ("share", [0.0001, 0.0002], ["0.0100%", "0.0200%"]),
        ("bytes", [0, 999_999, 2_176_144], ["0 B", "1 MB", "2.18 MB"]),
    ],
)
def test_a_column_is_rounded_to_suit_its_figures(kind, values, cells):
    assert ReportColumn("figure", "Figure", kind, values).cells == cells
