"""A table gives the same feed in each of its forms, or is refused with the cause."""

import json
import math
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cortex.lib.errors import InputError, TooLarge
from cortex.lib.table.csv_body import CsvBody
from cortex.lib.tensor.arrays import ANY, TEXT
from cortex.lib.tensor.binding import Binder
from cortex.lib.tensor.converters import decode_json_cells
from cortex.lib.tensor.signature import Field, TensorType, example_request

ORIENTS = ("records", "columns", "index", "split", "values", "table")
DTYPES = {"float64": np.dtype("float64"), "int64": np.dtype("int64"), "string": TEXT}


def field(name, kind, shape=("N",), **options):
    return Field(name, TensorType(kind, DTYPES.get(kind, ANY), shape), **options)


def table_binder(*fields, columns=None):
    return Binder(fields, "auto", columns=[x.name for x in fields] if columns is None else columns)


def cells(binder, payload):
    """Return the feed as lists, with None for NaN."""
    feed = binder.bind(payload).values
    assert all(type(array) is np.ndarray for array in feed.values())
    text = json.dumps({name: array.tolist() for name, array in feed.items()})
    return json.loads(text, parse_constant=lambda _: None)


def problem(binder, payload):
    with pytest.raises(InputError) as caught:
        binder.bind(payload)
    return caught.value.message


PEOPLE = table_binder(
    field("age", "int64"),
    field("city", "string", nullable=True),
    field("income", "float64", nullable=True),
    field("plan", "any", nullable=True),
    columns=["id", "age", "city", "income", "plan"],
)
COLUMNS = {
    "age": [31, 45, 27],
    "city": ["Oslo", None, "Bern"],
    "income": [None, 2.5, 1.0],
    "plan": ["0150", 7, None],
}
FRAME = pd.DataFrame({"id": ["a", "b", "c"], **COLUMNS}, index=[10, 2, 1])
ROWS = json.loads(FRAME.to_json(orient="values"))
MATRIX = table_binder(field("input", "float64", ("N", 2), nullable=True), columns=[])
TAGGED = table_binder(field("tags", "list"), field("n", "int64"), field("about", "object"))
RECORDS = table_binder(field("input", "object"), columns=[])


@pytest.mark.parametrize("index", [[10, 2, 1], ["z", "y", "x"]])
@pytest.mark.parametrize("orient", ORIENTS)
def test_pandas_orients_keep_the_callers_row_order(orient, index):
    assert cells(PEOPLE, json.loads(FRAME.set_axis(index).to_json(orient=orient))) == COLUMNS


@pytest.mark.parametrize(
    "payload",
    [
        COLUMNS,
        {name: [[cell] for cell in column] for name, column in COLUMNS.items()},
        {name: np.array(column, object)[:, None] for name, column in COLUMNS.items()},
        np.array(ROWS, object),
        {"dataframe_split": json.loads(FRAME.iloc[:, ::-1].to_json(orient="split")), "params": {}},
        {"dataframe_split": {"data": ROWS}},
        {"dataframe_split": {"columns": [0, 1, 2, 3, 4], "data": ROWS}},
        {"dataframe_records": json.loads(FRAME.to_json(orient="records"))},
        {"dataframe_records": ROWS},
    ],
)
def test_other_forms(payload):
    assert cells(PEOPLE, payload) == COLUMNS


def test_one_row_and_its_types():
    record = {"age": 31, "city": "Oslo", "income": 2, "plan": True}
    for payload in (record, ["a", *record.values()], [record], PEOPLE.bind(record).values):
        feed = PEOPLE.bind(payload).values
        assert {name: x.tolist() for name, x in feed.items()} == {k: [x] for k, x in record.items()}
        assert [x.dtype.name for x in feed.values()] == ["int64", "object", "float64", "object"]
    assert math.isnan(PEOPLE.bind(record | {"income": None}).values["income"][0])


def test_columns_are_aligned_by_their_row_labels():
    binder = table_binder(field("a", "int64"), field("b", "int64"))
    given = {"a": {"x": 1, "y": 2}, "b": {"y": 20, "x": 10}}
    assert cells(binder, given) == {"a": [1, 2], "b": [10, 20]}
    assert "same row labels" in problem(binder, given | {"b": {"x": 10}})
    assert "fits both" in problem(binder, {"a": {"a": 1, "b": 2}, "b": {"a": 3, "b": 4}})


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        ([ROWS[0], ["b", None, "", 1, 1]], 'row 1, column "age": is null'),
        ([ROWS[0], ROWS[1][1:]], 'row 1: expected 5 values, for "id", "age"'),
        ([ROWS[0], 5], "row 1: expected 5 values"),
        (COLUMNS | {"age": [[1, 2]] * 3}, 'input "age": expected shape [N], got [3, 2]'),
        ({"columns": ["age", "age"], "data": [[1, 2]]}, 'the column "age" is given twice'),
        ({"columns": ["age"], "data": [[1]]}, 'missing inputs "city", "income", "plan"'),
        ({"columns": list(COLUMNS), "data": []}, "the table has no rows"),
        ({"dataframe_split": [1]}, 'expected {"columns": [...], "data": [[...]]}, got [1]'),
        ({"schema": {"fields": [{"name": "age"}]}, "data": [{}]}, "a value for each field"),
        ({"dataframe_records": {}}, "expected a list of rows"),
        ({"dataframe_records": [], "dataframe_split": {}}, "not both"),
        ({"0": {"age": 1, "city": "", "plan": 1}}, 'missing input "income"'),
    ],
)
def test_refusals(payload, expected):
    assert expected in problem(PEOPLE, payload)


def test_a_matrix_takes_columns_only_in_an_order_that_json_keeps():
    rows = [[1.0, 2.0], [3.0, None], [5.0, 6.0]]
    named, numbered = pd.DataFrame(rows, columns=["b", "a"]), pd.DataFrame(rows)
    for orient in ORIENTS:
        by_name = json.loads(named.to_json(orient=orient))
        if orient in ("split", "values", "table"):
            assert cells(MATRIX, by_name) == {"input": rows}
        else:
            assert "send each row as a list" in problem(MATRIX, by_name)
            shuffled = json.loads(numbered.iloc[:, ::-1].to_json(orient=orient))
            assert cells(MATRIX, shuffled) == {"input": rows}
    assert "fits both" in problem(MATRIX, json.loads(numbered[:2].to_json()))
    too_wide = {"columns": ["id", "b", "a"], "data": [[0, 1, 2]]}
    assert "takes 2 columns by position, and there are 3" in problem(MATRIX, too_wide)
    bad_cell = {"columns": ["b", "a"], "data": [[1, "x"]]}
    assert problem(MATRIX, bad_cell) == 'row 0, column "a": expected a number, got "x"'


def test_an_untyped_matrix_takes_mixed_rows():
    binder = table_binder(field("input", "any", ("N", 3), nullable=True), columns=[])
    row = [31, "Oslo", None]
    for payload in (row, [row], {"input": row}, [{"input": row}], {"dataframe_records": [row]}):
        assert cells(binder, payload) == {"input": [row]}
    assert "expected shape [N, 3]" in problem(binder, [[31, "Oslo"]])


def test_lists_and_objects_as_cells():
    for tags in ([], ["a"], ["a", "b"], [["a"], ["b"]]):
        record = {"tags": tags, "n": 1, "about": {"k": 1}}
        column = {name: [cell] for name, cell in record.items()}
        for payload in (record, [record], column, [*record.values()], [[*record.values()]]):
            assert cells(TAGGED, payload) == column
            assert TAGGED.bind(payload).values["tags"].shape == (1,)
    assert 'column "tags": expected a list' in problem(TAGGED, [record | {"tags": "a"}])
    alone = table_binder(field("tags", "list"))
    assert (
        cells(alone, {"tags": ["a", "b"]}) == cells(alone, [["a", "b"]]) == {"tags": [["a", "b"]]}
    )
    assert cells(alone, {"tags": [["a"], ["b"]]}) == {"tags": [["a"], ["b"]]}


def test_the_only_input_may_take_whole_records():
    first, second = {"city": "Oslo", "input": 3}, {"words": ["a", "b"]}
    for payload in (first, [first], {"input": first}, {"input": [first]}, [{"input": first}]):
        assert cells(RECORDS, payload) == {"input": [first]}
    assert cells(RECORDS, {"dataframe_records": [first, second]}) == {"input": [first, second]}
    assert cells(RECORDS, {"columns": [*first], "data": [["Oslo", 3]]}) == {"input": [first]}
    assert RECORDS.bind([first, second]).records == 2
    assert "expected an object" in problem(RECORDS, [first, 5])


def test_an_optional_column_may_be_in_some_records_only():
    def binder(**options):
        return table_binder(field("a", "int64"), field("b", "int64", required=False, **options))

    records = [{"a": 1}, {"a": 2, "b": 5}, {"a": 3, "b": None}]
    assert cells(binder(nullable=True), records) == {"a": [1, 2, 3], "b": [None, 5, None]}
    assert cells(binder(), [records[0], records[2]]) == {"a": [1, 3]}
    assert 'row 0, column "b": is null' in problem(binder(), records)
    assert "the same number" in problem(binder(), {"a": [1, 2], "b": [1]})


def test_a_flat_list_for_one_used_column_of_several():
    binder = table_binder(field("b", "int64"), columns=["a", "b"])
    assert cells(binder, [[1, 2], [3, 4]]) == {"b": [2, 4]}
    assert cells(binder, [1, 2, 3]) == {"b": [1, 2, 3]}
    assert "may be one row" in problem(binder, [1, 2])


def test_example_request_fits_every_untyped_input():
    fields = tuple(field(x, x) for x in ("any", "category", "datetime", "binary", "list", "object"))
    example = example_request(fields)
    assert cells(table_binder(*fields), example) == example


def csv(text, has_header=None, max_cells=1000):
    return CsvBody(text, has_header, max_cells)


# In CSV, one code makes text of the whole column.
CSV_COLUMNS = COLUMNS | {"plan": ["0150", "7", None]}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"index": False},
        {"index": False, "header": False},
        {"columns": ["plan", "income", "city", "age"], "lineterminator": "\r\n"},
        {"sep": ";", "decimal": ","},
        {"sep": "\t", "index": False, "header": False},
        {"quoting": 1},
    ],
)
def test_csv_as_pandas_writes_it(options):
    assert cells(PEOPLE, csv(FRAME.to_csv(**options))) == CSV_COLUMNS


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(
        st.tuples(
            st.integers(-(2**63), 2**63 - 1),
            st.none() | st.text('ab ,;"\n\t|é', min_size=1).filter(str.strip),
            st.none() | st.floats(allow_nan=False, allow_infinity=False),
        ),
        min_size=1,
        max_size=4,
    ),
    st.booleans(),
)
def test_csv_round_trip(rows, has_header):
    fields = PEOPLE.reader.inputs[:3]
    frame = pd.DataFrame(rows, columns=[x.name for x in fields])
    text = frame.to_csv(index=False, header=has_header)
    expected = dict(zip(frame, map(list, zip(*rows, strict=True)), strict=True))
    assert cells(table_binder(*fields), csv(text)) == expected


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("1.5,2", [[1.5, 2]]),
        ("0,1", [[0, 1]]),
        ("inf,-inf\n1,2", [[None, None], [1, 2]]),  # `cells` shows infinity as None too
        (",\n1,\n,4\n", [[None, None], [1, None], [None, 4]]),
        (",2\n3,4", [[None, 2], [3, 4]]),
        ("b,a\n1,2", [[1, 2]]),
        ("input,y\n1,2", [[1, 2]]),
        ('id,input\n7,"[1, 2]"', [[1, 2]]),
        (",0,1\n0,1,2\n1,3,4", [[1, 2], [3, 4]]),
        ("Unnamed: 0,b,a\n5,1,2", [[1, 2]]),
        ("sep=;\n1,5;2", [[1.5, 2]]),
    ],
)
def test_csv_for_a_matrix_loses_no_row(text, rows):
    assert cells(MATRIX, csv(text)) == {"input": rows}


def test_a_first_row_that_may_be_names_or_data_needs_the_callers_word():
    assert "header=present" in problem(MATRIX, csv("0,1\n1,0"))
    assert cells(MATRIX, csv("0,1\n1,0", True)) == {"input": [[1, 0]]}
    assert cells(MATRIX, csv("0,1\n1,0", False)) == {"input": [[0, 1], [1, 0]]}
    texts = table_binder(field("input", "string"), columns=[])
    assert "header=present" in problem(texts, csv("great\nawful"))
    assert cells(texts, csv("review\ngreat")) == cells(texts, csv("great")) == {"input": ["great"]}
    assert cells(texts, csv("So; so.\nNo; no.")) == {"input": ["So; so.", "No; no."]}


def test_csv_cells_take_the_type_of_their_input():
    kinds = ("any", "category", "datetime", "list", "object")
    binder = table_binder(*(field(x, x, nullable=True) for x in kinds))
    text = ",".join(kinds) + '\n7,7,2024-01-31,"[1, 2]","{""a"": 1}"\n,,,,\n8,NA,,[],{}'
    assert cells(binder, csv(text)) == {
        "any": [7, None, 8],
        "category": ["7", None, "NA"],
        "datetime": ["2024-01-31", None, None],
        "list": [[1, 2], None, []],
        "object": [{"a": 1}, None, {}],
    }
    records = [{"city": "Oslo", "zip": "0150", "n": 1.5}, {"city": "Bern", "zip": "3", "n": None}]
    assert cells(RECORDS, csv(pd.DataFrame(records).to_csv())) == {"input": records}
    assert cells(RECORDS, csv('input\n"{""a"": 1}"')) == {"input": [{"a": 1}]}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "the CSV has no rows"),
        ("age,city,income,plan\n", "the CSV has no rows"),
        ("age,city,income,plan\nold,,,", 'row 0, column "age": expected a whole number, got "old"'),
        ("age,city,income,plan\n,Oslo,,", 'row 0, column "age": is null'),
        ("age,town,income,plan\n1,,,", 'missing input "city"'),
        ("a,b,c,d,e\nx,1,y,2,3", 'missing inputs "age"'),
        (
            "age,city,income,plan\n1,a,2,x\n1,a",
            "row 1 of the CSV has 2 cells, and the header has 4",
        ),
        ("31,Oslo,2.5,1", "with no header, the model takes 5"),
        ('age,city,income,plan\n1,a,2,x\n1,"a,2,x', "malformed CSV between lines 3 and 3"),
        ("age;city;income;plan\n1;a;1.234;x", '"1.234" may be thousands or a fraction; write it'),
    ],
)
def test_csv_refusals(text, expected):
    assert expected in (message := problem(PEOPLE, csv(text)))
    assert "--" not in message


def test_csv_has_a_limit_of_cells():
    with pytest.raises(TooLarge, match="more than 10 cells"):
        MATRIX.bind(csv("1,2\n" * 6, max_cells=10))


def test_lists_in_a_csv_cell_count_as_cells():
    with pytest.raises(TooLarge, match="more than 10 cells"):
        TAGGED.bind(csv("tags;n;about\n[" + "[]," * 10 + "[]];1;{}", max_cells=10))


def test_long_csv_cells_are_refused_without_backtracking():
    digits, spaces = "1" * 200_000 + "x", "a" + " " * 200_000 + "b"
    assert "expected a number" in problem(MATRIX, csv(f"a,b\n{digits},2"))
    assert "expected a number" in problem(MATRIX, csv(f"{digits},1\n1,2"))
    assert "expected a number" in problem(MATRIX, csv(f"{spaces},c\nd,e"))


@pytest.mark.parametrize(
    ("binder", "payload"),
    [
        (PEOPLE, np.empty((2_000_000, 0, 1))),
        (table_binder(field("tags", "list")), np.empty((2_000_000, 0))),
        (table_binder(field("input", "any", ("N", 3)), columns=[]), np.empty((2_000_000, 0))),
        (table_binder(*(field(f"c{x}", "float64") for x in range(200))), [{}] * 20_000),
    ],
)
def test_a_small_body_is_refused_with_little_memory(binder, payload):
    tracemalloc.start()
    try:
        with pytest.raises((InputError, TooLarge)):
            binder.bind(payload)
        assert tracemalloc.get_traced_memory()[1] < 1024**2
    finally:
        tracemalloc.stop()


def test_json_in_a_tensor_has_a_limit_of_lists():
    with pytest.raises(TooLarge, match="1,000,000 lists"):
        decode_json_cells(np.array(["[" + "[]," * 1_000_000 + "[]]"], object))


def test_an_input_named_data_may_have_a_schema_beside_it():
    binder = Binder((field("data", "int64", ("N", 2)),))
    assert cells(binder, {"schema": "v2", "data": [[1, 2]]}) == {"data": [[1, 2]]}


WORDS = st.sampled_from(
    ["0", "1", "input", *COLUMNS, "data", "columns", "schema", "fields", "dataframe_split"]
)
JSON_VALUES = st.recursive(
    st.sampled_from([None, True, 1, 2.5, 10**400, "0", "Oslo"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(JSON_VALUES | st.text('01.,;"\n\r [a', max_size=12).map(csv))
def test_any_body_is_bound_or_refused(payload):
    for binder in (PEOPLE, MATRIX, TAGGED, RECORDS):
        try:
            feed = binder.bind(payload).values
        except InputError as error:
            assert error.message
        else:
            assert len({len(array) for array in feed.values()}) == 1
