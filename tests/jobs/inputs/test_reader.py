"""Formats, compression, Parquet, several files, and the limits on sizes."""

import bz2
import datetime
import gzip
import lzma
import sys
from decimal import Decimal
from math import nan

import pytest

from cortex.jobs.inputs import files as files_module
from cortex.jobs.inputs import json_rows, reader
from cortex.lib.errors import BadInput
from tests.jobs.inputs.reading import Failed, exactly, parquet_of
from tests.support.models import zipped

ROWS = [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]
FORMATS = {
    "csv": b"a,b\n1,x\n2,y\n",
    "tsv": b"a\tb\n1\tx\n2\ty\n",
    "json": b'[{"a":1,"b":"x"},{"a":2,"b":"y"}]',
    "ndjson": b'{"a":1,"b":"x"}\n{"a":2,"b":"y"}\n',
    "parquet": parquet_of({"a": [1, 2], "b": ["x", "y"]}, row_group_size=1),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_format_is_told_by_name_or_by_content_and_gzip_by_content(read, suffix):
    for name in (f"a.{suffix}", f"A.{suffix.upper()}.GZ", "data"):
        exactly(read(FORMATS[suffix], name), ROWS)
        exactly(read(gzip.compress(FORMATS[suffix]), name), ROWS)


def test_format_that_is_given_wins_over_the_name(read):
    exactly(read(FORMATS["csv"], "a.json", format="csv"), ROWS)


def test_joined_gzip_files_are_read_to_the_end(read):
    assert read(gzip.compress(b"1\n") + gzip.compress(b"2\n"), "a.jsonl.gz") == [1, 2]


FAULTS = {
    "cut.csv.gz": (gzip.compress(FORMATS["csv"])[:-6], "it is not whole gzip data: "),
    "a.csv.bz2": (bz2.compress(b"a\n1\n"), "it is compressed with bzip2, xz or zstd; unpack it"),
    "a.csv.xz": (lzma.compress(b"a\n1\n", preset=0), "it is compressed with bzip2, xz or zstd"),
    "a.xlsx": (zipped({"a": ""}), "this is a workbook or an archive; save it as CSV, or unpack it"),
    "cut.parquet": (FORMATS["parquet"][:-9], "malformed Parquet: "),
    "torn.parquet": (b"PAR1" + b"\xff" * 20 + FORMATS["parquet"][24:], "malformed Parquet: "),
    "none.parquet": (parquet_of({"a": []}), "has no rows"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_fault_is_named(fault, name):
    data, start = FAULTS[name]
    assert fault(data, name)[: len(start)] == start


def test_file_that_has_changed_is_refused(files):
    made = files({"a.csv": "a\n1\n"})
    (made.folder / "a.csv").write_text("a\n1\n2\n")
    assert made.fault("a.csv") == "it has changed, or gone, since the job was submitted"


def test_parquet_keeps_its_own_types(read):
    columns = {
        "code": (["00123", "NA"], ["00123", "NA"]),
        "long": ([2**63 - 1, None], [2**63 - 1, None]),
        "float": ([nan, None], [nan, None]),
        "list": ([[1.5], []], [[1.5], []]),
        "struct": ([{"a": True}, None], [{"a": True}, None]),
        "bytes": ([b"\xff", b""], [{"b64": "/w=="}, {"b64": ""}]),
        "decimal": ([Decimal("1.25"), Decimal(2**53 + 1)], [1.25, 2**53 + 1]),
        "day": ([datetime.date(2024, 1, 31), None], ["2024-01-31", None]),
    }
    written = {name: cells for name, (cells, _) in columns.items()} | {"__index_level_0__": [4, 9]}
    wanted = [{name: values[at] for name, (_, values) in columns.items()} for at in (0, 1)]
    exactly(read(parquet_of(written), "a.parquet"), wanted)


def test_parquet_without_its_extra(fault, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.delitem(sys.modules, "cortex.jobs.inputs.parquet", raising=False)
    message = fault(FORMATS["parquet"], "a.parquet")
    assert message == "Parquet needs an extra; run pip install 'cortex-serve[parquet]'"


def sizes(made, size):
    return [len(positions) for _, positions in made.batches(size)]


def test_batch_spans_files_of_one_form(files):
    table = FORMATS["csv"]
    made = files({"a.csv": table, "b.csv": table, "c.json": FORMATS["json"], "d.csv": ""})
    assert sizes(made, 3) == [3, 1, 2]
    exactly(made.payloads(), ROWS * 3)


def test_each_file_has_its_own_delimiter(files):
    made = files({"a.csv": "", "b.csv": "a,b\n1.5,2\n", "c.csv": "a;b\n2,5;3\n".encode("utf-16")})
    exactly(made.payloads(), [{"a": 1.5, "b": 2}, {"a": 2.5, "b": 3}])


def test_columns_come_in_the_first_files_order(files):
    named = {
        "a.csv": "a,b\n1,2\n",
        "b.csv": ",B,A\n0,2,1\n1\n2,2,1\n",
        "c.parquet": parquet_of({"b": [2], "a": [1]}),
    }
    short, upper = Failed("the row has 1 cells, and the table has 3 columns"), {"A": 1, "B": 2}
    exactly(files(named).payloads(), [{"a": 1, "b": 2}, upper, short, upper, {"a": 1, "b": 2}])


def test_model_with_no_code_is_not_given_one_column_in_place_of_another(files):
    named = {"a.csv": "age,kg\n1,2\n", "b.csv": "age,cm\n1,2\n"}
    assert files(named).fault("b.csv", has_code=False) == (
        'its columns differ from the first file\'s, which has no "cm"; '
        "give them the same names, or name those that the model takes with --columns"
    )
    assert len(list(files(named, columns=("age",)).batches(has_code=False))) == 2
    assert files(named).payloads() == [{"age": 1, "kg": 2}, {"age": 1, "cm": 2}]


def test_batch_ends_with_the_row_that_makes_it_too_large(files, monkeypatch):
    monkeypatch.setattr(reader, "MAX_BATCH_BYTES", 10)
    assert sizes(files({"a.jsonl": "1234\n" * 7}), 100) == [3, 3, 1]
    assert sizes(files({"a.csv": "a,b\n" + "12,34\n" * 7}), 100) == [3, 3, 1]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.csv", "a line is over the limit of 64 MiB; is --input-format right?"),
        ("a.jsonl", "a line is over the limit of 64 MiB; is --input-format right?"),
        ("a.json", "malformed JSON at line 2: a row is over the limit of 64 MiB"),
    ],
)
def test_row_has_a_limit(fault, monkeypatch, name, message):
    monkeypatch.setattr(files_module, "MAX_ROW_BYTES", 100)
    monkeypatch.setattr(json_rows, "MAX_ROW_BYTES", 100)
    monkeypatch.setattr(json_rows, "HEAD_BYTES", 10)
    start = "[" if name == "a.json" else "a"
    assert fault(f'{start}\n"{"a" * 1000}"', name) == message


@pytest.mark.parametrize(("name", "start"), [("a.csv", b"a\n"), ("a.jsonl", b""), ("a.json", b"[")])
def test_first_batch_needs_only_the_start_of_a_file(files, name, start):
    row = b'"%b"%b\n' % (b"x" * 10_000, b"," * (name == "a.json"))
    made = files({name: start + row * 1000})
    reading = made.input.batches(10)
    assert next(reading).count == 10
    (made.folder / name).unlink()
    with pytest.raises(BadInput, match="it has changed, or gone"):
        list(reading)
