"""Files as R, SQL shells, SAP and spreadsheets in several languages write them."""

import gzip
import io
from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest
import torch
import xlsxwriter
from new_inputs import inputs_of

from unalike.core.errors import InputError, without_cells
from unalike.data.config.settings import DataSettings
from unalike.data.io.files import read_table
from unalike.data.new_rows import read_new_rows
from unalike.data.table.parsing import BLANK, parse

ROWS = [("63", "007", "ill"), ("41", "012", "well")]


@pytest.fixture
def file(tmp_path):
    def file(text):
        (tmp_path / "t.csv").write_text(text, encoding="utf-8")
        return tmp_path / "t.csv"

    return file


@pytest.mark.parametrize(
    "text",
    [
        '"age" "ward" "y"\n"1" 63 "007" "ill"\n"2" 41 "012" "well"\n',
        '"age"\t"ward"\t"y"\n"1"\t63\t"007"\t"ill"\n"5"\t41\t"012"\t"well"\n',
        '"age","ward","y"\n"63","007","ill",\n"41","012","well",\n',
        " age | ward | y\n-----+------+---\n  63 | 007 | ill\n  41 | 012 | well\n(2 rows)\n\n",
        "age,ward,y\n---,----,-\n63,007,ill\n41,012,well\n\n(2 rows affected)\n",
        "Liste\n-------\n|age|ward|y|\n|-----|\n|63|007|ill|\n|41|012|well|\n-------\n",
        'Unnamed: 0.1,age,ward,y\n0,63,="007",ill\n1,41,="012",well\n',
    ],
)
def test_what_programs_write_around_a_table_is_not_part_of_it(file, text):
    table = read_table(file(text), DataSettings(), ["y"])
    assert table.columns == ["age", "ward", "y"]
    assert list(zip(*map(table.text, table.columns))) == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,temp,y\n1,36,6,a\n2,37,1,b\n", "line 2 has 4 cells"),
        ("a;y\nx;1\nx;2\nGesamtergebnis;3\n;\nSource: us;\n", "line 4 starts with"),
        ("a\ty\n1\t5\tx\n2\t6\tz\n", "row name"),
        ("<html><table><tr><td>y", "web page"),
    ],
)
def test_what_would_be_misread_is_refused(file, text, message):
    with pytest.raises(InputError, match=message):
        read_table(file(text), DataSettings(), ["y"])


def test_row_numbers_are_found_where_the_last_column_is_empty(file):
    table = read_table(file('"age","y"\n"1",63,\n'), DataSettings(), ["y"])
    assert table.text("age").to_list() == ["63"]


def test_other_programs_spellings_of_numbers_dates_and_nothing():
    def values(*words):
        return set(parse(pl.Series(words), []).values.tolist())

    assert values("$ (1,234.50)", "1.234,50- EUR") == {-1234.5}
    assert len(values("2024-03-31", "31. März 2024", "31 mars 2024", "31-Mrz-24")) == 1
    assert len(values("2024-01-31 22:15", "31JAN2024:22:15:00", "31-JAN-24 10.15.00.00 PM")) == 1
    assert (parse(pl.Series(["\\N", "#NV", "#DIV/0!", "00.00.0000"]), []).kinds == BLANK).all()


def test_a_missing_code_is_found_behind_a_thousands_mark(ready, file):
    text = "site;pay;y\n" + "a;9.999;0\na;1.000;1\na;1.000,0;0\n" * 9
    prepared = ready(source=file(text), target="y", client="site", missing=[9999])
    assert prepared.encoding.features.columns[0].mean == 1000


def test_row_numbers_and_identifiers_are_not_inputs(ready, people, keys):
    rows = pl.int_range(300)
    marked = people.select((rows + 1).alias("X"), pl.all(), PATIENTID=rows, Fallnummer=rows)
    marked = marked.with_columns(owner_id=pl.format("P{}", rows // 10))
    keys |= {"min_count": 1}
    assert torch.equal(ready(marked, **keys).rows.x, ready(people, **keys).rows.x)


def test_full_stops_in_a_header_equal_spaces(ready, people):
    sites = {
        "a": people.rename({"age": "age in years"}),
        "b": people.rename({"age": "age.in.years"}),
    }
    assert not any(c.optional for c in ready(sites, target="ill").encoding.features.columns)


def test_na_among_labels_that_look_like_codes_is_never_silent(ready, people, keys):
    people = people.with_columns(ill=pl.Series(["POS", "NEG", "NA"] * 100))
    assert "read as a class" in " ".join(ready(people, **keys).notices)
    people = people.with_columns(pl.col("income").cast(pl.String).fill_null("NA"))
    with pytest.raises(InputError, match=r'row 2: "ill" is "NA".*data\.missing.*data\.labels'):
        ready(people, **keys)
    assert sorted(ready(people, missing=["NA"], **keys).encoding.classes) == ["NEG", "POS"]
    assert len(ready(people, labels={"NA": "NA"}, **keys).encoding.classes) == 3


def test_a_site_with_its_own_word_for_a_category_is_named(ready, people, keys):
    assert not ready(people, **keys).notices
    own = pl.when(site="2").then(pl.col("job").replace("cook", "Koch")).otherwise("job")
    (notice,) = ready(people.with_columns(own), **keys).notices
    assert 'data.sites.2.recode.job = { Koch = "cook" }' in notice
    assert "row 5" in without_cells(notice) and "Koch" not in without_cells(notice)
    plain = ready(people.with_columns(own), disclosure_control=False, **keys)
    assert '"Koch" at "2" only' in plain.notices[0]


def test_a_training_file_is_predicted_in_the_form_that_its_target_shows(ready, file):
    text = "site,pay,y\n" + "".join(f'a,{n % 9 + 1}.{n:03},"{n},5"\n' for n in range(40))
    keys = {"source": file(text), "target": "y", "client": "site"}
    prepared = ready(**keys)
    new = read_new_rows(keys["source"], prepared.encoding, DataSettings(**keys), torch.float32)
    assert torch.equal(new.x[prepared.rows.origin], prepared.rows.x) and not new.notices


def test_an_input_may_differ_from_the_target_by_letter_case_alone(ready, people, keys):
    people = people.rename({"age": "ILL"})
    encoding = ready(people, **keys).encoding
    assert torch.equal(inputs_of(encoding, people.drop("ill")), inputs_of(encoding, people))


def test_a_workbook_of_one_sheet_needs_no_choice(ready, people, keys, tmp_path):
    people.write_excel(tmp_path / "t.xlsx")
    assert ready(source=tmp_path / "t.xlsx", sheet="Daten", **keys).rows.x.shape[0] == 300


def test_the_damaged_one_among_parquet_files_is_named(ready, people, tmp_path):
    stream = io.BytesIO()
    people.write_parquet(stream, compression="uncompressed")
    content = stream.getvalue()
    (tmp_path / "a.parquet").write_bytes(content)
    (tmp_path / "b.parquet").write_bytes(
        content[:8] + np.full(600, 255, "u1").tobytes() + content[608:]
    )
    (tmp_path / "c.parquet").write_bytes(content)
    with pytest.raises(InputError, match=r"b\.parquet is a damaged"):
        ready(source=tmp_path, target="ill")


def test_a_parquet_file_that_aborts_polars_is_refused_though_gzipped(tmp_path):
    stream = io.BytesIO()
    n = pl.int_range(300)
    frame = pl.select(y=(n % 7).cast(pl.String), x=pl.when(n % 5 > 0).then(n / 3), k=n % 9)
    frame.write_parquet(stream, compression="uncompressed")
    content = bytearray(stream.getvalue())
    content[257] = 255  # A count of values, for which polars then asks for exabytes.
    (tmp_path / "t.parquet.gz").write_bytes(gzip.compress(content))
    with pytest.raises(InputError, match=r"t\.parquet\.gz is a damaged"):
        read_table(tmp_path / "t.parquet.gz", DataSettings())


ADULT = """\
39, State-gov, 77516, Bachelors, Never-married, Adm-clerical, White, Male, 2174, 0, <=50K
50, Private, 83311, Bachelors, Married, Exec-managerial, White, Male, 0, 0, <=50K
38, Private, 215646, HS-grad, Divorced, Handlers-cleaners, White, Female, 0, 0, >50K
"""


@pytest.mark.parametrize(
    ("text", "target"),
    [
        (ADULT, "income"),
        (ADULT, None),
        (ADULT.replace("2174", "0"), "income"),
        ("p,x,s,n,t,p\ne,x,s,y,t,a\np,b,s,n,f,p\n", "class"),
    ],
)
def test_a_first_row_of_words_is_not_offered_as_names(ready, file, text, target):
    with pytest.raises(InputError, match="The header seems to be missing"):
        ready(source=file(text), target=target)


def test_a_header_of_years_is_one(ready, file):
    with pytest.raises(InputError, match=r'Choose from "2018".*"y"'):
        ready(source=file("2018,2019,2020,2021,2022,2023,y\n1,2,3,4,5,6,7\n"), target="outcome")


@pytest.mark.parametrize("from_1904", [False, True])
def test_a_workbooks_durations_are_seconds_and_its_early_dates_are_dates(tmp_path, from_1904):
    stays = [timedelta(hours=36), timedelta(minutes=90), timedelta(days=400, seconds=1.5)]
    born = [date(1905, 3, 1), date(1911, 1, 2), date(1904, 6, 1)]
    with xlsxwriter.Workbook(tmp_path / "t.xlsx", {"date_1904": from_1904}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["stay", "born"])
        days = [stay / timedelta(1) for stay in stays]
        sheet.write_column(1, 0, days, book.add_format({"num_format": "[h]:mm:ss"}))
        sheet.write_column(1, 1, born, book.add_format({"num_format": "yyyy-mm-dd"}))
    table = read_table(tmp_path / "t.xlsx", DataSettings())
    assert parse(table.text("stay"), []).values.tolist() == [s.total_seconds() for s in stays]
    assert table.text("born").str.head(10).to_list() == list(map(str, born))


def test_durations_in_text_are_seconds_too():
    words = pl.Series(["36:00:00", "1 days 12:00:00", "1 day, 12:00:00", "-0:01:30", "1:40"])
    np.testing.assert_array_equal(parse(words, []).values, [129600] * 3 + [-90, np.nan])
