"""Tables as pandas and pyarrow write them: times, partition folders and JSON orients."""

import json
import struct
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from zoneinfo import ZoneInfo

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cortex.jobs.inputs import json_rows, parquet
from cortex.jobs.inputs.listing import partition_of
from cortex.jobs.inputs.parquet_values import values_of
from tests.jobs.inputs.reading import Failed, exactly, parquet_of
from tests.support.models import read_files

END = 253_402_300_799  # of the year 9999, in seconds


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        (pa.timestamp("s"), END, "9999-12-31T23:59:59"),
        (pa.timestamp("ms"), -1, "1969-12-31T23:59:59.999000"),
        (pa.timestamp("us", "UTC"), 1, "1970-01-01T00:00:00.000001+00:00"),
        (pa.timestamp("ns", "+05:30"), 1, "1970-01-01T05:30:00.000000001+05:30"),
        (pa.timestamp("s", "Europe/Paris"), END, "+10000-01-01T00:59:59+01:00"),
        (pa.timestamp("s", "-08:00"), -62_135_596_800, "0000-12-31T16:00:00-08:00"),
        (pa.date32(), 2**31 - 1, "+5881580-07-11"),
        (pa.date64(), 86_400_000, "1970-01-02"),
        (pa.time32("ms"), 1, "00:00:00.001000"),
        (pa.time64("ns"), 1, "00:00:00.000000001"),
        (pa.duration("s"), 93_600, "P1DT2H0M0S"),
        (pa.duration("ns"), -1, "-P0DT0H0M0.000000001S"),
    ],
    ids=str,
)
def test_time_keeps_every_digit(read, kind, value, text):
    nested = pa.struct({"l": pa.list_(kind), "m": pa.map_(pa.string(), kind)})
    deep = pa.array([{"l": [None, value], "m": [("k", value)]}, None], nested)
    rows = read(parquet_of({"t": pa.array([value, None], kind), "deep": deep}), "a.parquet")
    first = {"t": text, "deep": {"l": [None, text], "m": [["k", text]]}}
    assert rows == [first, {"t": None, "deep": None}]


@settings(max_examples=50)
@given(st.datetimes(datetime(1, 1, 2), datetime(9999, 12, 30)), st.sampled_from(["UTC", "CET"]))
def test_timestamp_is_written_as_python_writes_it(time, zone):
    array = pa.array(
        [(time - datetime(1970, 1, 1)) // timedelta(0, 0, 1)], pa.timestamp("us", zone)
    )
    local = time.replace(tzinfo=timezone.utc).astimezone(ZoneInfo(zone))
    assert values_of(array, array) == [local.isoformat()]


def test_int96_keeps_its_year_and_its_nanoseconds(read):
    columns = {"far": [[datetime(1, 1, 1)]], "fine": pa.array([-1], pa.timestamp("ns"))}
    data = parquet_of(columns, use_deprecated_int96_timestamps=True)
    row = {"far": ["0001-01-01T00:00:00"], "fine": "1969-12-31T23:59:59.999999999"}
    assert read(data, "a.parquet") == [row]


def test_int96_with_a_negative_time_of_day_as_pyarrow_15_writes_it(read):
    options = {"compression": None, "use_dictionary": False, "write_statistics": False}
    times = [datetime(1969, 12, 31, 23), datetime(2400, 1, 1, 23)]
    data = parquet_of({"t": times}, use_deprecated_int96_timestamps=True, **options)
    hour, day = 3600 * 10**9, 2_440_588  # the Julian day of 1970-01-01
    new, old = struct.pack("<qi", 23 * hour, day - 1), struct.pack("<qi", -hour, day)
    assert new in data
    assert read(data.replace(new, old), "a.parquet") == [{"t": x.isoformat()} for x in times]


def test_decimal_is_a_float_or_its_digits_as_text(read):
    data = parquet_of({"x": [Decimal("12345678901234567.89")]})
    assert read(data, "a.parquet") == [{"x": 12345678901234567.89}]
    assert read(data, "a.parquet", types={"x": "text"}) == [{"x": "12345678901234567.89"}]


def test_what_pandas_stores_beside_the_values_is_read(read):
    months = pd.period_range("2024-01", periods=2, freq="M")
    frame = pd.DataFrame({"month": months}, pd.RangeIndex(7, 9, name="id"))
    rows = [{"month": "2024-01", "id": 7}, {"month": "2024-02", "id": 8}]
    assert read(frame.to_parquet(row_group_size=1), "a.parquet") == rows


def test_named_index_is_a_column_but_no_feature(files):
    frame = pd.DataFrame({"x": [1.5], "id": [7], "day": [datetime(2024, 1, 31)]}, index=[9])
    data = frame.set_index(["id", "day"], append=True).to_parquet()
    ((rows, _),) = files({"a.parquet": data}).batches()
    assert rows.payload(0) == {"x": 1.5, "id": 7, "day": "2024-01-31T00:00:00"}
    assert rows.implied == {"id", "day"}


def test_types_that_spark_notes_beside_the_values_are_read(read):
    waits = {"type": "map", "keyType": "string", "valueType": "interval day to second"}
    vector = {"type": "udt", "class": "org.apache.spark.ml.linalg.VectorUDT"}
    kinds = {"term": "interval year to month", "waits": waits, "vector": vector}
    columns = {
        "term": [-14, None],
        "waits": pa.array([[("a", 1500)], [("b", None)]], pa.map_(pa.string(), pa.int64())),
        "vector": [{"size": 2, "indices": [1], "values": [2.5]}, {"values": [1.5, 0.0]}],
    }
    schema = json.dumps({"fields": [{"name": name, "type": x} for name, x in kinds.items()]})
    table = pa.table(columns, metadata={"org.apache.spark.sql.parquet.row.metadata": schema})
    assert read(parquet_of(table), "a.parquet") == [
        {"term": "-P14M0DT0H0M0S", "waits": [["a", "P0DT0H0M0.001500S"]], "vector": [0.0, 2.5]},
        {"term": None, "waits": [["b", None]], "vector": [1.5, 0.0]},
    ]


def test_partition_columns_have_the_types_that_pandas_gave_them(files, tmp_path):
    rows = [
        {"n": 1, "zip": "10115", "year": 2024, "rate": 2.0, "ok": True, "a b": "x/y=1%20+é"},
        {"n": 2, "zip": "75001", "year": -1, "rate": 1e-9, "ok": False, "a b": ""},
    ]
    pd.DataFrame(rows).to_parquet(tmp_path / "set", partition_cols=list(rows[0])[1:])
    exactly(files(dict(sorted(read_files(tmp_path / "set").items()))).payloads(), rows)


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.csv", "n\n1\n"), ("a.jsonl", '{"n":1}'), ("a.parquet", parquet_of({"n": [1]}))],
    ids=range(3),
)
def test_partition_columns_are_added_to_each_format(files, name, data):
    folders = "year=2024/n=9/month=01", "year=__HIVE_DEFAULT_PARTITION__/month=12", "other"
    named = {f"{folder}/{name}": data for folder in folders}
    rows = files(named).payloads()
    wanted = [(1, 2024, "01"), (1, None, "12"), (1, None, None)]
    exactly([(x["n"], x["year"], x["month"]) for x in rows], wanted)
    assert files(named, types={"month": "integer"}).payloads()[0]["month"] == 1


def test_partition_column_does_not_fill_a_short_row(files):
    first, short = files({"k=x/a.csv": "a,b\n1,2\n3\n"}).payloads()
    assert (first, type(short)) == ({"a": 1, "b": 2, "k": "x"}, Failed)


@settings(max_examples=50)
@given(st.text(min_size=1), st.text())
def test_escaped_partition_value_comes_back(name, value):
    folder = "=".join("".join(f"%{x:02X}" for x in each.encode()) for each in (name, value))
    assert partition_of(f"{folder}/a=b.csv") == {name: value}


ROWS = [{"a": 2**62 + 1, "b": "007", "c": 0.5}, {"a": 2, "b": None, "c": 1.5}]


@pytest.mark.parametrize(("name", "indent"), [("a.json", 2), ("a.jsonl", None)])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_whole_table_is_read_once_its_orient_is_given(read, fault, orient, name, indent):
    data = pd.DataFrame(ROWS, ["x", "y"]).to_json(orient=orient, indent=indent)
    assert f"--orient {orient}" in fault(data, name)
    exactly(read(data, name, orient=orient), ROWS)
    assert read(data, name, orient=orient, columns=("index",)) == [{"index": "x"}, {"index": "y"}]
    assert len(read(data, name, orient="records")) == 1


@pytest.mark.parametrize("orient", ["index", "split"])
def test_series_is_a_table_of_one_column(read, fault, orient):
    data = pd.Series([5, 6]).to_json(orient=orient)
    assert f"--orient {orient}" in fault(data, "a.json")
    assert read(data, "a.json", orient=orient) == [{"0": 5}, {"0": 6}]


def test_table_is_noticed_beside_other_tables_and_other_formats(files):
    table, rows = '{"a": {"0": 1}}', '{"a": 1}\n' * 9
    for other in ({"b.json": table}, {"b.json": "[" + "1," * 20 + "1]"}, {"b.jsonl": rows}):
        assert "--orient columns" in files({"a.json": table, **other}).fault("a.json")


def test_records_on_one_line_of_json_lines_are_not_taken_for_one_row(read, fault):
    data = pd.DataFrame(ROWS).to_json(orient="records")
    assert "--orient records" in fault(data, "a.jsonl")
    assert read(data, "a.jsonl", orient="records") == ROWS
    assert read(data, "a.jsonl", format="jsonl") == [ROWS]


@pytest.mark.parametrize("data", ["[1]", '{"a": 1}', '{"a": [1], "b": []}', '{"a": [1]} {}'])
def test_wrong_orient_is_named(fault, data):
    assert fault(data, "a.json", orient="columns").startswith("with --orient columns, expected")


def test_value_that_no_worker_could_read_is_named(fault):
    assert "too large to read" in fault('{"a": [1e999]}', "a.json", orient="columns")


def test_table_that_is_too_large_for_one_value_names_the_way_out(fault, monkeypatch):
    monkeypatch.setattr(json_rows, "MAX_ROW_BYTES", 10)
    monkeypatch.setattr(json_rows, "HEAD_BYTES", 10)
    data = pd.DataFrame(ROWS).to_json(indent=1)
    assert fault(data, "a.json").endswith('write a table with to_json(orient="records")')


@pytest.mark.parametrize("cell", [[0.5] * 1000, "x" * 100_000], ids=["list", "text"])
def test_few_rows_of_large_cells_are_converted_at_once(files, monkeypatch, cell):
    counts = []
    monkeypatch.setattr(
        parquet, "values_of", lambda *both: counts.append(len(both[0])) or values_of(*both)
    )
    data = parquet_of({"a": [cell] * 120}, use_dictionary=False)
    batches = files({"a.parquet": data}).input.batches(1000)
    assert sum(each.count for each in batches) == sum(counts) == 120
    assert max(counts) <= 50
