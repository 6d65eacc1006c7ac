import contextlib
import random
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest

from unalike.core.errors import InputError
from unalike.data.cells import Cells
from unalike.data.config.settings import DataSettings
from unalike.data.io.files import read_table
from unalike.data.table.parsing import DATE, NUMBER, WORD, parse


@pytest.fixture
def values(tmp_path):
    def values(text, **keys):
        (tmp_path / "t.csv").write_text(text)
        settings = DataSettings(**keys)
        table = read_table(tmp_path / "t.csv", settings)
        return Cells(table, table.columns, settings).values[0].tolist()

    return values


def test_two_currencies_in_a_column_are_refused_until_it_is_confirmed(values):
    text = "pay,n\n$12,1\n13 EUR,2\n"
    with pytest.raises(InputError, match=r't\.csv: "pay" has the signs "\$", "EUR".*data\.confirm'):
        values(text)
    assert values(text, confirm=["pay"]) == values(text, edition=1) == [12, 13]


def test_dressed_numbers():
    numbers = {"$1,234.50": 1234.5, "1.234,5 €": 1234.5, "1\u202f234,5": 1234.5, "1'234": 1234}
    numbers |= {"12,5 %": 12.5, "(3.5)": -3.5, "3.5-": -3.5, "\u22127": -7, "-$7": -7, ",7": 0.7}
    numbers |= {"1,5E-3": 0.0015, "12,34,567": 1234567, "\uff11\uff12": 12, "1.234.567": 1234567}
    assert parse(pl.Series(list(numbers)), []).values.tolist() == list(numbers.values())
    words = [
        "12k",
        "1,2,3",
        "1.23,4",
        "10²",
        "(5",
        "--5",
        "1-2",
        "inf",
        "1 2",
        "31/02/2024",
        "1.2.3",
    ]
    assert set(parse(pl.Series(words), []).kinds) == {WORD}


@pytest.mark.parametrize(
    "form",
    [
        *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m/%d/%y"),
        *("%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%a, %d %B %Y", "%d%b%Y", "%Y年%m月%d日"),
        *("%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S.%f", "%m/%d/%Y %I:%M %p", "%d.%m.%Y %H:%M"),
    ],
)
def test_dates_are_the_standard_librarys(values, form):
    draw, epoch = random.Random(form), datetime(1970, 1, 1)
    texts = [(epoch + timedelta(draw.uniform(0, 25000))).strftime(form) for _ in range(100)]
    days = [(datetime.strptime(text, form) - epoch) / timedelta(1) for text in texts]
    assert values("\n".join(["a;b", *(f"{t};0" for t in texts)])) == pytest.approx(days, abs=1e-8)


def test_a_zone_is_taken_off(values):
    assert values("a\n1970-01-02T06:00+06:00\n1970-01-01T18:30-0530\n") == [1, 1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1.234,x\n", [1.234]),
        ('a,b\n"1,234",x\n', [1234]),
        ("a;b\n1.234;0,5\n", [1234]),
        ("a;b\n1.234;0.5\n", [1.234]),
        ("a;b\n1,234;0,5\n", [1.234]),
        ("a;b\n1.234;0,5\n2.5;1\n", [1.234, 2.5]),
        ("a;b\n01/02/1970;13/01/2024\n", [31]),
        ("a;b\n01/02/1970;01/13/2024\n", [1]),
    ],
)
def test_a_file_settles_its_own_doubts_even_in_one_row(values, text, expected):
    assert values(text) == expected


@pytest.mark.parametrize(
    ("text", "key", "choices"),
    [
        ("a;b\n1.234;x\n", "decimal", {".": 1.234, ",": 1234}),
        ("a\tb\n1,234\tx\n", "decimal", {".": 1234, ",": 1.234}),
        ('a,b\n1.234,x\n0.5,x\n"0,5",x\n', "decimal", {".": 1.234, ",": 1234}),
        ("a,b\n01/02/1970,x\n", "dates", {"day-first": 31, "month-first": 1}),
    ],
)
def test_a_true_doubt_is_refused_until_a_key_settles_it(values, text, key, choices):
    with pytest.raises(InputError, match=rf't\.csv, line 2: "a" is .*data\.{key}'):
        values(text)
    assert {choice: values(text, **{key: choice})[0] for choice in choices} == choices


def test_a_held_out_cell_cannot_change_how_training_cells_are_read(ready, tmp_path):
    rows = ["a,s,y,part", "1.234,x,0,train", "2.345,x,1,train", '"0,5",x,1,test']
    (tmp_path / "t.csv").write_text("\n".join(rows))
    with pytest.raises(InputError, match="line 2"):
        ready(source=str(tmp_path / "t.csv"), target="y", client="s", split="part")


def test_a_typed_number_is_never_taken_for_thousands(ready, people, keys):
    people = people.with_columns(
        age=pl.col("age") / 1000 + 1.001, text=pl.Series(["0,5", "1,5"] * 150)
    )
    assert 1 < ready(people, **keys).encoding.features.columns[0].mean < 1.1


def test_any_text_is_a_finite_value_or_none():
    draw = random.Random(0)
    pieces = [*"0123456789" * 2, *".,-+/: '()$%eT²\u0663", "jan", "2024", "999", "pm", "\n"]
    words = ["".join(draw.choices(pieces, k=draw.randint(1, 12))).strip() for _ in range(30000)]
    parsed = parse(pl.Series(words), [])
    assert np.isfinite(parsed.values[parsed.kinds >= DATE]).all()
    for word, kind, value in zip(words, parsed.kinds, parsed.values):
        with contextlib.suppress(ValueError):
            assert kind < NUMBER or float(word) == value
