"""`--format parquet` gives one file, with real types."""

import io
import os
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
from pyarrow import parquet

from tests.jobs.inputs.reading import parquet_of
from tests.support.jobs import on_sqs
from tests.support.models import write_files

TYPED = pa.table(
    {
        "n": pa.array([0, 1, 2], pa.int32()),
        "raise": [None, "no good", None],
        "at": pa.array([1, None, 3], pa.timestamp("ns", "Europe/Paris")),
        "day.of": [date(2024, 1, 31)] * 3,
        "amount": [Decimal("12345678901234567.89"), Decimal("0.10"), None],
        "single": pa.array([0.1, float("inf"), None], pa.float32()),
        "kind": pa.DictionaryArray.from_arrays(
            pa.array([1, 0, 1], "int8"), ["b", "a"], ordered=True
        ),
        "item": [{"data": b"\xff", "tags": ["x"]}, None, {"data": None, "tags": []}],
        "counts": pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int8())),
    }
)
FAILING = """
import os

class PythonPredictor:
    def predict(self, payload):
        if payload["raise"] and not os.path.exists("fixed"):
            raise ValueError(payload["raise"])
        return 2 * payload["n"]
"""


def submit(job_project, source, *flags, **options):
    places = "--input", f"{job_project.home}/{source}", "--output", job_project.output
    return job_project.job("submit", job_project, *places, "--format", "parquet", *flags, **options)


def returning(job_project, expression):
    code = f"class PythonPredictor:\n    def predict(self, payload): return {expression}"
    (job_project.folder / "predictor.py").write_text(code)


@on_sqs
def test_kept_columns_keep_their_arrow_types_also_after_a_retry(job_project):
    def results():
        stored = job_project.bucket.objects("out/")
        assert sorted(stored) == ["out/_job.json", "out/results.parquet"]
        return parquet.read_table(io.BytesIO(stored["out/results.parquet"]))

    (job_project.folder / "predictor.py").write_text(FAILING)
    job_project.bucket.put("in/year=2024/a.parquet", parquet_of(TYPED[:2], row_group_size=1))
    job_project.bucket.put("in/year=2025/a.parquet", parquet_of(TYPED[2:]))
    job = submit(job_project, "in", "--keep", ",".join(["year", *TYPED.column_names]))
    assert job.wait() == 1, job.log
    assert results().select(["row", "year", "result", "error"]).to_pydict() == {
        "row": [0, 1, 2],
        "year": [2024, 2024, 2025],
        "result": [0, None, 4],
        "error": [None, "ValueError: no good", None],
    }

    job_project.stop_failing()
    job_project.bucket.put("in/year=2024/a.parquet", b"a retry does not need the input")
    retry = job_project.job("retry", job_project.output)
    assert retry.wait() == 0, retry.log
    table, wanted = results(), parquet.read_table(io.BytesIO(parquet_of(TYPED)))
    assert table.select(TYPED.column_names).equals(wanted)
    assert (table["result"].to_pylist(), table["error"].null_count) == ([0, 2, 4], 3)


def test_files_whose_types_differ_lose_nothing(job_project, tmp_path):
    returning(job_project, "None")
    first = {"n": pa.array([1], pa.int8()), "gap": [None], "id": [2**53 + 1], "code": [1]}
    second = {"N": [2**40], "gap": [date(2024, 1, 31)], "id": [0.5], "code": ["a"]}
    times = {"far": [datetime(9999, 12, 31)], "fine": pa.array([1], pa.timestamp("ns"))}
    for name, columns in {"in/a.parquet": first, "in/b.parquet": second}.items():
        data = parquet_of(columns | times, use_deprecated_int96_timestamps=True)
        write_files(tmp_path, {name: data})
    job = submit(job_project, "in", "--keep", "n,gap,id,code,far,fine")
    assert job.wait() == 0, job.log
    assert parquet.read_table(tmp_path / "out").drop(["row", "result", "error"]).to_pydict() == {
        "n": [1, 2**40],
        "gap": [None, date(2024, 1, 31)],
        "id": ["9007199254740993", "0.5"],
        "code": ["1", "a"],
        "far": [datetime(9999, 12, 31)] * 2,
        "fine": ["1970-01-01T00:00:00.000000001"] * 2,
    }


def test_last_row_may_add_a_column_or_change_a_type(job_project, tmp_path):
    returning(
        job_project,
        "{'ID': 1, 'p': [0.5, 1], 'pair': ['a', 2], 'o': {'ok': True}} "
        "| ({'ID': 1.5, 'new': 'x'} if payload['id'] == 2500 else {})",
    )
    rows = "".join(f"{n};10115;1,5\n" for n in range(2500))
    write_files(tmp_path, {"in.csv": f"id;zip;price\n{rows}2500;00123;\n"})
    job = submit(job_project, "in.csv", "--keep", "id,zip,price")
    assert job.wait() == 0, job.log
    first, *_, last = rows = parquet.read_table(tmp_path / "out/results.parquet").to_pylist()
    assert [(x["row"], x["id"]) for x in rows] == [(n, n) for n in range(2501)]
    assert repr(first) == repr(
        {"row": 0, "id": 0, "zip": "10115", "price": 1.5, "result.ID": 1.0, "p": [0.5, 1.0]}
        | {"pair.0": "a", "pair.1": 2, "o.ok": True, "new": None, "error": None}
    )
    assert (last["zip"], last["price"], last["result.ID"], last["new"]) == ("00123", None, 1.5, "x")


def test_job_is_refused_without_pyarrow(job_project, tmp_path):
    write_files(tmp_path, {"hidden/pyarrow.py": "raise ImportError", "in.jsonl": '{"n": 1}'})
    path = os.pathsep.join([str(tmp_path / "hidden"), os.environ.get("PYTHONPATH", "")])
    job = submit(job_project, "in.jsonl", env={"PYTHONPATH": path})
    assert (job.wait(), "pip install 'cortex-serve[parquet]'" in job.log) == (1, True), job.log
    assert not (tmp_path / "out").exists()
