import contextlib
import csv
import gzip
import io
import random

import pytest

from unalike.core.errors import InputError
from unalike.data.delimited import read_table


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "t.csv").write_bytes(content)
        return read_table(tmp_path / "t.csv")

    return read


@pytest.mark.parametrize("seed", range(40))
def test_what_a_csv_writer_wrote_is_read_back(read, seed):
    draw = random.Random(seed)
    cells = ["1.5", "", "é猫", "a b", "007", *draw.choice([[], ['5"', "a,b", "x;y|z", "l1\nl2"]])]
    header = [f"c{index}" for index in range(draw.randint(2, 5))]
    rows = [tuple(draw.choices(cells, k=len(header))) for _ in range(draw.randint(0, 12))]
    text = io.StringIO()
    csv.writer(
        text,
        delimiter=draw.choice(",;\t|"),
        lineterminator=draw.choice(["\n", "\r\n"]),
        quoting=draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ).writerows([header, *rows])
    content = text.getvalue().encode(draw.choice(["utf-8", "utf-8-sig", "utf-16"]))
    table = read(draw.choice([bytes, gzip.compress])(content))
    assert (table.columns, table.text.rows()) == (header, rows)


def test_lines_count_blank_lines_and_breaks_inside_cells(read):
    assert read(b'\na,b\n"x\ny",1\n\n2,3\n').lines.tolist() == [3, 6]


def test_an_empty_line_is_a_row_where_there_is_one_column(read):
    assert read(b"a\n1\n\n2\n").text["a"].to_list() == ["1", "", "2"]


def test_accents_have_one_spelling(read):
    assert read("a,b\ne\u0301,1\n".encode()).text["a"][0] == "\u00e9"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"a,b\n1,2\n3\n", "line 3 has 1 cells"),
        (b"a,b\n1,2,3\n", "line 2 has 3 cells"),
        (b"a,a\n1,2\n", '2 columns called "a"'),
        (b"1,1,0\n1,2,3\n", "header seems to be missing"),
        (b"a,b\n1,2\na,b\n", "line 3 repeats the header"),
        (b'a,b\n1,"x\n2,y\n', "line 2: a quote is not closed"),
        (b"a,b\n1,caf\xe9\n", "line 2 is not UTF-8"),
        ("a,b\n1,2\n".encode("utf-16-le"), "not UTF-8"),
        (b"PK\x03\x04rest", "Excel"),
        (gzip.compress(b"a,b\n1,2\n")[:-9], "cut short"),
        (b"a;b\n900;x\n35.000;y\n", "line 3.*may mark thousands"),
    ],
)
def test_a_faulty_file_gets_one_clear_error(read, content, words):
    with pytest.raises(InputError, match=words):
        read(content)


def test_noise_gives_a_table_or_a_clear_error(read):
    draw = random.Random(0)
    for _ in range(300):
        with contextlib.suppress(InputError):
            read(bytes(draw.choices(b'ab1.,,;"\n\n\r \t', k=draw.randint(0, 16))))
