"""CSV's delimiters, headers and encodings."""

import codecs
import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.jobs.inputs.reading import Failed, exactly

PLAIN = "name,n\nZoë,1\nBo,2\n"
ROWS = [{"name": "Zoë", "n": 1}, {"name": "Bo", "n": 2}]
UNTIDY = {
    "plain": PLAIN,
    "no last line break": PLAIN.strip(),
    "CRLF": PLAIN.replace("\n", "\r\n"),
    "CR": PLAIN.replace("\n", "\r"),
    "CRLF written in text mode": PLAIN.replace("\n", "\r\r\n"),
    "semicolons": PLAIN.replace(",", ";"),
    "tabs": PLAIN.replace(",", "\t"),
    "bars": PLAIN.replace(",", "|"),
    "spaces after commas": 'name, n\n"Zoë", "1"\nBo, 2\n',
    "spaces around names and numbers": " name ,n \nZoë, 1 \nBo,2\n",
    "all quoted": '"name","n"\n"Zoë","1"\n"Bo","2"\n',
    "sep line": "sep=:\r\n" + PLAIN.replace(",", ":"),
    "blank lines": "\n\nname,n\n\nZoë,1\n \nBo,2\n\n\n",
    "empty rows at the end": PLAIN + ",\n,\n",
    "end-of-file mark": PLAIN + "\x1a",
    "delimiter ends each line": PLAIN.replace("\n", ",\n"),
    "delimiter ends the header": "name,n,\nZoë,1\nBo,2\n",
    "delimiter ends the rows": "name,n\nZoë,1,\nBo,2,\n",
    "title and a blank line": "Customers\n\n" + PLAIN,
    "title in a sheet": "Customers;\n;\n" + PLAIN.replace(",", ";"),
    "comments above": "# customers\n# of May\n" + PLAIN,
    "index of pandas": ",name,n\n0,Zoë,1\n1,Bo,2\n",
    "row names of R": '"name","n"\n"1","Zoë",1\n"2","Bo",2\n',
    "row names of R with tabs": "name\tn\nr1\tZoë\t1\nr2\tBo\t2\n",
    "UTF-8 with a mark": PLAIN.encode("utf-8-sig"),
    "a mark before a quote": PLAIN.replace("name", '"name"').encode("utf-8-sig"),
    "Unicode text of Excel": PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big end first": codecs.BOM_UTF16_BE + PLAIN.encode("utf-16-be"),
    "UTF-16 with no mark": PLAIN.encode("utf-16-le"),
    "UTF-32": PLAIN.encode("utf-32"),
}


@pytest.mark.parametrize("form", UNTIDY)
def test_untidy_file_gives_the_same_rows(read, form):
    exactly(read(UNTIDY[form]), ROWS)


@pytest.mark.parametrize(
    ("data", "options", "rows"),
    [
        (PLAIN.encode("cp1252"), {"encoding": "cp1252"}, ROWS),
        (PLAIN.encode("utf-8-sig"), {"encoding": "utf-8"}, ROWS),
        (PLAIN.replace(",", " "), {"delimiter": " "}, ROWS),
        ("1,a\n2,b\n", {"has_header": False}, [[1, "a"], [2, "b"]]),
        ("1,2,\n3,4,\n", {"has_header": False}, [[1, 2], [3, 4]]),
        ("1,2,\n3,4,5\n", {"has_header": False}, [[1, 2, None], [3, 4, 5]]),
        ("1,5;2,5\n", {"has_header": False}, [[1.5, 2.5]]),
        ("7,9\n1,2\n", {"has_header": True}, [{"7": 1, "9": 2}]),
        ("0,1\n0.5,60\n", {}, [{"0": 0.5, "1": 60}]),
        (",0,1\n0,5,6\n", {}, [{"0": 5, "1": 6}]),
        ("How are you?,Age\nFine.,31\n", {}, [{"How are you?": "Fine.", "Age": 31}]),
        ("How are you?\nFine.\n", {"keep": ("How are you?",)}, [{"How are you?": "Fine."}]),
        ("id,2023,2024\na,1,2\n", {}, [{"id": "a", "2023": 1, "2024": 2}]),
        ('a,b\n"x,\r\n""y""",5" disk\n', {}, [{"a": 'x,\r\n"y"', "b": '5" disk'}]),
        ("a;b\nx, y, z;w\n", {}, [{"a": "x, y, z", "b": "w"}]),
        ("a,b\nx;y;z,w\n", {}, [{"a": "x;y;z", "b": "w"}]),
        ("text\nyes; no\nso|so\n", {}, [{"text": "yes; no"}, {"text": "so|so"}]),
        ("text\nyes, no\n", {"name": "a.tsv"}, [{"text": "yes, no"}]),
        ("n\n1\n\n3\n\n", {}, [{"n": 1}, {"n": None}, {"n": 3}]),
        ("a,b\n,\n1,2\n", {}, [{"a": None, "b": None}, {"a": 1, "b": 2}]),
        (PLAIN, {"columns": ("N", "NAME")}, [{"N": 1, "NAME": "Zoë"}, {"N": 2, "NAME": "Bo"}]),
        ("a,A\n1,2\n", {"columns": ("A",)}, [{"A": 2}]),
    ],
)
def test_rows(read, data, options, rows):
    exactly(read(data, **options), rows)


@pytest.mark.parametrize(("line", "cells"), [("3", 1), ("3,5,4", 3), ("3,5,", 3)])
def test_row_of_another_width_fails_alone(read, line, cells):
    error = Failed(f"the row has {cells} cells, and the table has 2 columns")
    rows = read(f"a,b\n1,2\n{line}\n1,2\n")
    exactly(rows, [{"a": 1, "b": 2}, error, {"a": 1, "b": 2}])


@pytest.mark.parametrize("mark", ",;\t")
def test_last_column_with_no_name_does_not_shift_the_others(fault, mark):
    message = fault("a,b,\n1,2,3\n4,5,6\n".replace(",", mark))
    assert message.startswith('its header is "a", "b", and most rows have more cells; name each')


FAULTS = {
    "empty": ("", "has no rows"),
    "only a mark": (codecs.BOM_UTF8, "has no rows"),
    "only a header": ("a,b\n", "has no rows"),
    "only empty cells": (",,\n,,\n", "has no rows"),
    "numbers first": (
        "5.1,3\n1,2\n",
        'its first row, "5.1", "3", may be names or data; say --header or --no-header',
    ),
    "no names": ("\xa0\n1\n", "none of its columns has a name"),
    "a name twice": ("a,b,a\n1,2,3\n", 'two columns are named "a"; rename one'),
    "title that is not set off": ("Sales\na,b\n1,2\n", 'its header is "Sales", and most rows'),
    "decimal commas among commas": ("a,b\n1,5,2\n2,5,3\n", 'its header is "a", "b", and most'),
    "open quote": (
        'a,b\n1,2\n"x,3\n4,5\n',
        "malformed CSV between lines 3 and 4: unexpected end of data; "
        'inside a quoted cell, write " as "", or if no cell is quoted, say --no-quotes',
    ),
    "quote in quotes": ('a,b\n"say "hi"",3\n', "malformed CSV between lines 2 and 2: "),
    "cp1252": (
        PLAIN.encode("cp1252"),
        "line 2 is not UTF-8; save it as UTF-8, or give --encoding, such as cp1252",
    ),
    "late cp1252": (b"a,b\r\n" + b"xy,1\r\n" * 5000 + b"\xe9,2\r\n", "line 5002 is not UTF-8;"),
    "many columns": ("a," * 100_000 + "a\n", "it has more than 100,000 columns"),
    "long header": (
        "a," + "b" * 2**20 + ",c\n1,2,3\n",
        "its first row must end within 1,000 lines",
    ),
    "late header": ("\n" * 1000 + PLAIN, "its first row must end within 1,000 lines and 1 MiB"),
}


@pytest.mark.parametrize("case", FAULTS)
def test_fault_is_named(fault, case):
    data, start = FAULTS[case]
    assert fault(data)[: len(start)] == start


@pytest.mark.parametrize(
    "options", [{"keep": ("nme",)}, {"columns": ("nme",)}, {"types": {"nme": "text"}}]
)
def test_column_that_is_asked_for_must_be_there(fault, options):
    assert fault(PLAIN, **options) == 'it has no column "nme"; did you mean "name"?'


@pytest.mark.parametrize(
    "data",
    [
        "I loved it.\nAwful.\n",
        "the plot was thin\ngreat\n",
        "0,1\n1,0\n",
        "bob,3,4\nann,7,1\n",
        "2024-01-31,rain\n2024-02-01,sun\n",
        "AB 1000\nAB 1001\n",
        "red,small\nblue,large\nred,large\n",
        "true,x\nfalse,y\n",
        "ann@example.org\nbo@example.org\n",
        "NA,x\n1,y\n2,x\n",
    ],
)
def test_first_row_that_looks_like_data_is_not_taken_for_names(fault, data):
    assert fault(data).endswith("may be names or data; say --header or --no-header")


@pytest.mark.parametrize(
    ("cells", "is_proof"),
    [
        (["1", "", "NA", "nan", "-2.5e3"], True),
        (["2024-01-31", "2024-01-31T10:00:00Z", "31.01.2024", "1/31/24 10:00"], True),
        (["TRUE", "false"], True),
        (['"[1, 2]"'], True),
        (["10/10", "9/10"], False),
        (["5 stars", "4 stars", "1 star"], False),
        (["10", "9", "Loved it"], False),
        (["NA"], False),
    ],
)
def test_word_above_one_column_is_a_header_only_above_typed_cells(files, cells, is_proof):
    ((rows, _),) = files({"a.csv": "\n".join(["Great", *cells])}).batches()
    assert rows.table.is_header_assumed is not is_proof


def test_later_file_with_no_header_is_noticed(files):
    made = files({"a.csv": "text\nGood.\n", "b.csv": "Bad.\nFine.\n"})
    assert made.fault("b.csv").startswith('its first row, "Bad.", may be names or data')


def test_long_cell_is_read(read):
    text = "line\n" * 300_000
    assert read(f'a,b\n"{text}",1\nx,2\n') == [{"a": text, "b": 1}, {"a": "x", "b": 2}]


CELLS = st.text(' ,;|\t"\r\n\\#aé1\u2028', max_size=5)


@settings(max_examples=150)
@given(
    rows=st.lists(st.tuples(CELLS, CELLS, CELLS.map("z{}".format)), min_size=1, max_size=4),
    delimiter=st.sampled_from(",;|\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_csv_writer_wrote_comes_back(read, rows, delimiter, quoting, encoding):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(["abc", *rows])
    got = read(text.getvalue().encode(encoding), types=dict.fromkeys("abc", "text"), decimal=".")
    assert [tuple(cell or "" for cell in row.values()) for row in got] == rows


def test_quotes_may_be_plain_text(read):
    rows = read('a\tb\n"Great" he said\t1\n"\t2\n', has_quotes=False)
    assert rows == [{"a": '"Great" he said', "b": 1}, {"a": '"', "b": 2}]


def test_types_are_refused_where_they_would_do_nothing(files):
    found = files({"a.jsonl": '{"zip": 123}'}, types={"zip": "text"}).fault("a.jsonl")
    assert found == "its values have their own types; --type is for CSV"
