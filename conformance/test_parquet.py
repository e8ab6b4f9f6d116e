"""A job reads what DuckDB and Spark write, and they read its Parquet results."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from conformance.environments import program

TOOLS = Path(__file__).parent / "callers/parquet_tools.py"
ECHO = "class PythonPredictor:\n    def predict(self, payload): return payload"
UUID = "550e8400-e29b-41d4-a716-446655440000"
COMMON = {
    "n": 1,
    "text": "é",
    "single": 1.5,
    "amount": 12345678901234567.89,
    "price": 1.25,
    "lists": [[1, None], []],
    "counts": [["a", [1]]],
    "data": {"b64": "/w=="},
    "nothing": None,
    "waits": ["P1DT0H0M0S", None],
    "city": "São Paulo/SP",
    "year": 2024,
}
ROWS = {
    "duckdb": {
        **COMMON,
        "big": 2**64 - 1,
        "vector": [1.5, 2.5],
        "choice": "b",
        "document": '{"a": [1]}',
        "fine": "2024-01-31T10:00:00.123456789",
        "coarse": "2024-01-31T10:00:00",
        "zoned": "2024-01-31T10:00:00+00:00",
        "until": "9999-12-31",
        "clock": "10:00:00.500000",
        "never": "+294247-01-10T04:00:54.775807",
        "always": "-5877641-06-24",
        "wait": "P14M3DT0H0M4.500000S",
        "id": UUID,
        "item": {"id": UUID, "on": ["2024-01-31"]},
    },
    "spark": {
        **COMMON,
        "zoned": "2024-01-31T10:00:00.123456",
        "until": "9999-12-31T00:00:00",
        "tiny": 1,
        "local": "2024-01-31T10:00:00",
        "day": "2024-01-31",
        "wait": "P1DT2H0M0S",
        "term": "P14M0DT0H0M0S",
        "item": {"a": 1, "at": ["9999-12-31T00:00:00"]},
    },
}


def run(tool, *arguments):
    python = program(tool)
    env = os.environ | {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": str(python)}
    return json.loads(subprocess.check_output([python, TOOLS, tool, *arguments], env=env))


@pytest.fixture(scope="module", params=ROWS)
def written(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    run(request.param, "write", folder)
    return request.param, folder


def submit(job_project, source, output, *flags):
    (job_project.folder / "predictor.py").write_text(ECHO)
    places = "--input", source, "--output", f"{job_project.home}/{output}"
    job = job_project.job("submit", job_project, *places, *flags)
    assert job.wait() == 0, job.log
    return [line["result"] for line in job_project.results(output)]


def test_predictor_gets_every_value(written, job_project):
    tool, folder = written
    row = ROWS[tool]
    wanted = {"plain.parquet": [row], "v2.parquet": [row], "parts": [row]}
    if tool == "spark":
        legacy = {name: x for name, x in row.items() if name != "lists"}
        vectors = [{"features": [1.5, 0.0]}, {"features": [0.0, 2.5]}]
        wanted = {"plain": [row], "parts": [row], "legacy": [legacy], "vectors": vectors}
    assert {name: submit(job_project, folder / name, f"out-{name}") for name in wanted} == wanted


def test_tool_reads_the_kept_columns_as_it_wrote_them(written, job_project):
    tool, folder = written
    (source,) = folder.glob("plain*")
    submit(job_project, source, "out", "--format", "parquet", "--keep", ",".join(ROWS[tool]))
    before, after = run(tool, "read", source, f"{job_project.home}/out/results.parquet")
    changed = {name for name in before if before[name] != after[name]}
    assert changed - {"zoned", "until", "item"} <= {"wait", "waits", "term"}  # intervals are text
    # Spark's INT96 timestamps have become ones with no zone.
    assert all(before[name][1] == after[name][1] for name in ("zoned", "until", "item"))
    assert (after["result.n"][0].lower(), after["error"][1]) == ("bigint", None)
