"""The types of CSV's columns, and its decimal marks."""

from math import inf, nan

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.lib.table.cells import BadCell, read_column
from tests.jobs.inputs.reading import Failed, exactly

SAY = "say --decimal . or --decimal ,"


def unfit(kind, cell, advice=""):
    return Failed(f'column "x": expected {kind}, got "{cell}"{advice}; or set its type with --type')


def table(cells, delimiter):
    return f"k{delimiter}x\n" + "".join(f'0{delimiter}"{cell}"\n' for cell in cells)


@pytest.fixture
def column(read):
    def column(cells, delimiter=",", **options):
        rows = read(table(cells, delimiter), **options)
        return [row if isinstance(row, Failed) else row["x"] for row in rows]

    return column


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2", "+3", " 4 ", "0", "\N{MINUS SIGN}5"], [1, -2, 3, 4, 0, -5]),
        (["1", "2.5", "1E3", ".5"], [1.0, 2.5, 1000.0, 0.5]),
        (["1.5", "NaN", "-inf", "Infinity"], [1.5, nan, -inf, inf]),
        (["1", "", "NA", "n/a", "#N/A", "<NA>", "NULL", "None", "\\N"], [1] + [None] * 8),
        (["TRUE", "false", "True", "NA"], [True, False, True, None]),
        (["US", "NA", "", " x "], ["US", "NA", None, " x "]),
        (["NA", ""], ["NA", None]),
        (["yes", "no"], ["yes", "no"]),
        (["2024-01-31", "2024-02-01"], ["2024-01-31", "2024-02-01"]),
        (["123", "456", "00123"], ["123", "456", "00123"]),
        (["+4915112345678"], ["+4915112345678"]),
        (["1_000", "0x1F", "\u0661\u0662"], ["1_000", "0x1F", "\u0661\u0662"]),
        (["9007199254740993", "3.0"], [9007199254740993, 3]),
        (["9007199254740993", "0.5"], [9007199254740993, unfit("a whole number", "0.5")]),
        (["1", "#DIV/0!", "3"], [1, unfit("a whole number", "#DIV/0!"), 3]),
        (["1.5", "(1.5)", "2"], [1.5, unfit("a number", "(1.5)"), 2.0]),
        (["1.5", "1e999"], [1.5, unfit("a number", "1e999")]),
        (["1", "one"], ["1", "one"]),
        (["1.5", "008.45"], ["1.5", "008.45"]),
        (["1", "-007"], ["1", "-007"]),
        (["1.5", "12E3"], ["1.5", "12E3"]),
        (["1", "9" * 101], ["1", "9" * 101]),
        (["1", "2", "12A"], [1, 2, unfit("a whole number", "12A")]),
        (["1"] * 8 + ["12A", "V58.6"], ["1"] * 8 + ["12A", "V58.6"]),
        (["1", "2", "12 kg"], [1, 2, unfit("a whole number", "12 kg")]),
        (["1.5", "2", "about 3"], [1.5, 2.0, unfit("a number", "about 3")]),
        (["1", "?", "-"], [1, unfit("a whole number", "?"), unfit("a whole number", "-")]),
        (["1"] * 100 + ["l2"], [1] * 100 + [unfit("a whole number", "l2")]),
    ],
)
def test_type_is_inferred(column, cells, values):
    exactly(column(cells), values)


@pytest.mark.parametrize(
    ("kind", "cells", "values"),
    [
        ("text", ["1", "true"], ["1", "true"]),
        ("integer", ["007", "3.0", "1e+05", "nan", "TRUE"], [7, 3, 100000, None, 1]),
        ("integer", ["1.23457E+15"], [unfit("a whole number", "1.23457E+15")]),
        ("number", ["007", "2"], [7.0, 2.0]),
        ("boolean", ["1", "0.0", "2"], [True, False, unfit("true or false", "2")]),
    ],
)
def test_type_is_set(column, kind, cells, values):
    exactly(column(cells, types={"x": kind}), values)


@pytest.mark.parametrize(
    ("cells", "doubt"),
    [
        (["1", "2", "3", "x y", "z"], '2 of its 5 cells are no integer, such as "x y"'),
        (["1"] * 9 + ["12x", "l2"], '2 of its 11 cells are no integer, such as "12x"'),
        (["true"] * 3 + ["2", "3"], '2 of its 5 cells are no boolean, such as "2"'),
        (["7", "1E5"], '"1E5" may be a number or a code'),
        (["0.5", "1.5", "9" * 17], f'it has fractions, and "{"9" * 17}" is too long for a float'),
    ],
)
def test_type_is_in_doubt(files, cells, doubt):
    ((rows, _),) = files({"a.csv": table(cells, ",")}).batches()
    assert rows.table.doubts == {"x": doubt}


def test_last_row_of_the_last_file_counts_towards_the_type(files):
    named = {"a.csv": "zip\n" + "10115\n" * 25_000, "b.csv": "zip\n10115\n01067\n"}
    assert files(named).input.column_types().types == {"zip": "text"}


@pytest.mark.parametrize(
    ("delimiter", "decimal", "cells", "values"),
    [
        (";", None, ["1,5", "1,234", "1.234", "1.234.567,5"], [1.5, 1.234, 1234.0, 1234567.5]),
        (";", None, ["1.5", "1.234", "1,234", "1'234.5"], [1.5, 1.234, 1234.0, 1234.5]),
        (";", None, ["1\u202f234,5", "2,5E-1"], [1234.5, 0.25]),
        ("\t", None, ["0,125"], [0.125]),
        ("\t", None, ["1.234"], [1.234]),
        (",", None, ["1.234"], [1.234]),
        (",", None, ["1,234.5", "1,234"], [1234.5, 1234.0]),
        (",", None, ["1,5", "2,7"], ["1,5", "2,7"]),
        (",", None, ["0.5", "1,5", "2"], [0.5, unfit("a number", "1,5", f"; {SAY}"), 2.0]),
        (";", None, ["1,5", "2.5", "2"], [unfit("a number", "1,5", f"; {SAY}"), 2.5, 2.0]),
        (",", ",", ["1,5", "1,234"], [1.5, 1.234]),
        (";", ",", ["1,5", "2.5", "2"], [1.5, unfit("a number", "2.5", f"; {SAY}"), 2.0]),
        (";", ",", ["1.234", "12"], [1234, 12]),
        (";", ".", ["1.234"], [1.234]),
        (",", ".", ["100,200", "300,400"], ["100,200", "300,400"]),
        (";", ",", ["192.168.100.200"], ["192.168.100.200"]),
    ],
)
def test_decimal_mark(column, delimiter, decimal, cells, values):
    exactly(column(cells, delimiter, decimal=decimal), values)


@pytest.mark.parametrize(
    ("delimiter", "cells"),
    [
        (";", ["1.234"]),
        (";", ["1,234"]),
        (",", ["1,234"]),
        ("\t", ["1,234"]),
        (";", ["1.234", "0.5", "0,5"]),
    ],
)
def test_thousands_or_a_fraction_is_not_guessed(fault, delimiter, cells):
    assert fault(table(cells, delimiter)) == f'"{cells[0]}" may be thousands or a fraction; {SAY}'


@pytest.mark.parametrize(("delimiter", "cell"), [(";", "1.234"), (";", "1,234"), (",", "1,234")])
def test_nor_is_it_guessed_below_the_first_rows(column, delimiter, cell):
    *good, last = column(["7"] * 1000 + [cell], delimiter)
    assert good == [7] * 1000
    assert isinstance(last, Failed)
    assert f'got "{cell}"' in last


def shown(values):
    return [x.problem if isinstance(x, BadCell) else repr(x) for x in values]


@given(
    st.lists(st.text("0123.,eE+- _", max_size=6), min_size=1, max_size=3),
    st.sampled_from(["integer", "number", "boolean", "text"]),
    st.sampled_from([".", ",", "", "?"]),
)
def test_cell_reads_the_same_whatever_stands_beside_it(cells, kind, decimal):
    beside_a_word = read_column([*cells, "word"], kind, decimal)[:-1]
    assert shown(read_column(cells, kind, decimal)) == shown(beside_a_word)


@given(st.floats(allow_nan=False), st.integers(), st.sampled_from(["", ","]), st.sampled_from(".,"))
def test_written_number_comes_back(number, whole, grouping, mark):
    marks = str.maketrans(".,", ",." if mark == "," else ".,")
    cells = [format(each, grouping).translate(marks) for each in (number, whole)]
    exactly(read_column(cells[:1], "number", mark), [number])
    exactly(read_column(cells[1:], "integer", mark), [whole])
