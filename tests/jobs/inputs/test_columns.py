"""The quick ways to read CSV give what the plain ways give."""

import math
import subprocess
import sys
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from msgspec.json import encode

from cortex.jobs.inputs import columns, csv_rows, reader
from cortex.jobs.inputs.rows import rows_of
from cortex.jobs.state.records import BatchHeader, JobBatch, JobOptions, TableSchema
from cortex.lib.errors import BadInput
from cortex.lib.tensor.arrays import ANY, KEEP_MISSING, TEXT
from cortex.lib.tensor.signature import TensorType
from tests.jobs.inputs.reading import Files

ODD = ["", "NA", "nan", "nan(1)", "-inf", "1e400", "1e-400", "1e39", "0x10", "+1", "-0", " 1", "1."]
ODD += [".5", "1,5", "1.234", "1,234.5", "3.0", "1E5", "1_0", "true", "007", "300", "é", "[1]"]
ODD += ["9007199254740993", "],[", '"],["', "a\nb", "\\", "1d5", "-", "1e", "1e00005"]
cells = st.one_of(st.integers(-99, 99).map(str), st.floats().map(repr), st.sampled_from(ODD))
rows = st.lists(cells, min_size=2, max_size=2) | st.lists(cells, min_size=1, max_size=3)
KINDS = [
    TensorType(x, np.dtype(x), ("N",)) for x in ("float32", "float64", "int8", "int64", "bool")
]
KINDS += [TensorType("string", TEXT, ("N",)), TensorType("any", ANY, ("N",))]


def read(table, decimal, fill, positions):
    """Return each row's problem or value, for each column as each type."""
    schema = TableSchema(("a", "b"), decimal=decimal, types=("integer", "number"))
    batch = JobBatch(BatchHeader("api", "job", 0, 0, 0, len(table), schema), encode(table))
    split = columns.CsvColumns(rows_of(batch, JobOptions(keep=("b",))), positions)
    found = [split.problems, split.kept()]
    for name, kind in ((name, kind) for name in "ab" for kind in KINDS):
        typed = split.typed(name, kind, None if fill is math.nan and kind.dtype != float else fill)
        for at in range(len(positions)):
            if isinstance(values := typed.values, list) and at not in typed.problems:
                values = {at: columns.cells_to_array([values[at]], kind, fill)[0]}
            found.append(typed.problems.get(at) or np.asarray(values[at]).tolist())
    return repr(found)


@settings(max_examples=150)
@given(
    st.lists(rows, min_size=1, max_size=6),
    st.sampled_from([".", ",", "", "?"]),
    st.sampled_from([None, KEEP_MISSING, math.nan]),
    st.booleans(),
)
@example([["1", "],["], ["],[", "2"]], ".", None, False)
@example(
    [[cell, cell] for cell in ODD if cell.isprintable() and not {*'"\\['} & {*cell}],
    "",
    None,
    False,
)
def test_columns_are_the_same_without_pyarrow(table, decimal, fill, is_retry):
    positions = range(len(table))[:: 1 + is_retry]
    with patch.object(columns, "_arrow_cells", lambda: None):
        wanted = read(table, decimal, fill, positions)
    assert read(table, decimal, fill, positions) == wanted


@pytest.mark.parametrize("absent", ["pandas", "pyarrow"])
def test_columns_need_neither_pandas_nor_pyarrow(absent):
    """pyarrow imports pandas at the least excuse, which takes longer than most jobs."""
    code = f"""
import sys, numpy
if {absent == "pyarrow"}: sys.modules["pyarrow"] = None
from cortex.jobs.inputs.columns import CsvColumns, TensorType
from cortex.jobs.inputs.rows import JobBatch, JobOptions, TableSchema, rows_of
from cortex.jobs.state.records import BatchHeader
header = BatchHeader("api", "job", 0, 0, 0, 3, TableSchema(("a",), decimal=","))
rows = rows_of(JobBatch(header, b'[["1,5"],[""],["x"]]'), JobOptions())
typed = CsvColumns(rows, range(3)).typed("a", TensorType("", numpy.dtype(float), None), 7)
has_arrow = bool(sys.modules.get("pyarrow"))
print(typed.values[:2], list(typed.problems), has_arrow, "pandas" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == f"[1.5 7. ] [2] {absent == 'pandas'} False\n"


plain_lines = st.sampled_from(["1,é", "22,b c", ",x", "3,"])
odd_lines = st.sampled_from(
    ["", ",", " , ", "1", "1,2,", "1,2,3", '"1","a,b"', '4,"a', 'b"', "5,\\", "6,\t"]
)


@settings(max_examples=150)
@given(
    st.lists(st.one_of(plain_lines, plain_lines, plain_lines, odd_lines), max_size=30),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([",", ";", "\t"]),
    st.tuples(st.integers(1, 40), st.integers(1, 12), st.integers(5, 60)),
)
def test_batches_do_not_depend_on_how_a_file_is_read(tmp_path_factory, lines, end, mark, sizes):
    block_bytes, batch_rows, batch_bytes = sizes
    data = end.join(["a,b", *lines]).replace(",", mark)
    made = Files(tmp_path_factory.mktemp("in"), {"a.csv": data}, delimiter=mark, has_header=True)

    def batches():
        try:
            return [(x.count, x.encoded()) for x in made.input.batches(batch_rows)]
        except BadInput as error:
            return str(error)

    with patch.object(reader, "MAX_BATCH_BYTES", batch_bytes):
        with patch.object(csv_rows, "_as_plain_lines", lambda *_: None):
            wanted = batches()
        with patch("cortex.jobs.inputs.files._TEXT_BYTES", block_bytes):
            assert batches() == wanted


@pytest.mark.parametrize(
    ("last", "message"),
    [(b"\xe9,1", "line 20002 is not UTF-8"), (b'"a"b,1', "malformed CSV between lines 20002 and")],
)
def test_error_far_down_a_file_names_its_line(files, last, message):
    data = b"a,b\r\n" + b"10,20\r\n" * 20_000 + last
    with pytest.raises(BadInput, match=message):
        list(files({"a.csv": data}).input.batches(1000))
