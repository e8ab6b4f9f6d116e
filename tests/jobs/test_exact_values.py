"""A job keeps every value, or stops and names the flag that decides what is unclear."""

import csv
import json
from datetime import datetime
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.support.models import echo, identity, read_files, tensor, write_files

ECHO = "class PythonPredictor:\n    def predict(self, payload): return payload"
LONG = "12345678901234567.89"


@pytest.fixture
def submit(job_project, tmp_path):
    """Run a job over the folder `in`, with a predictor that gives each row back."""
    (job_project.folder / "predictor.py").write_text(ECHO)

    def submit(*flags, target=job_project, source=tmp_path / "in"):
        job = job_project.job(
            "submit", target, "--input", source, "--output", job_project.output, *flags
        )
        return job.wait(), job.log

    return submit


def test_partitioned_parquet_in_s3_keeps_years_digits_and_columns(submit, bucket, tmp_path):
    frame = pd.DataFrame(
        {
            "until": pd.Series([datetime(9999, 12, 31)] * 2, dtype="datetime64[us]"),
            "amount": [Decimal(LONG), Decimal("0.25")],
            "city": ["São Paulo/SP", None],
            "_zip": ["10115", "01067"],
        }
    )
    options = {"partition_cols": ["city", "_zip"], "use_deprecated_int96_timestamps": True}
    frame.to_parquet(tmp_path / "set", **options)
    for name, data in read_files(tmp_path / "set").items():
        bucket.put(f"set/{name}", data)
    status, log = submit("--keep", "amount,city", source=f"{bucket.url}/set")
    assert status == 0, log
    lines = (tmp_path / "out/results-000000000.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_float=str) for line in lines]
    assert [(x["amount"], x["city"], x["result"]["_zip"], x["result"]["until"]) for x in rows] == [
        (LONG, "São Paulo/SP", "10115", "9999-12-31T00:00:00"),
        ("0.25", None, "01067", "9999-12-31T00:00:00"),
    ]


def test_kept_json_numbers_reach_csv_results_with_their_digits(submit, tmp_path):
    values = [LONG, "9" * 30, "1.50", f'{{"deep":[{LONG}]}}', "-Infinity"]
    write_files(tmp_path, {"in/a.jsonl": "".join(f'{{"id":{x}}}\n' for x in values)})
    assert submit("--keep", "id", "--format", "csv")[0] == 0
    with (tmp_path / "out/results.csv").open(newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == values


def test_failed_rows_are_shown_with_their_digits(job_project, submit, tmp_path):
    (job_project.folder / "predictor.py").write_text(ECHO.replace("return payload", "1 / 0"))
    table = pd.DataFrame({"x": [Decimal(LONG)]}).to_parquet()
    write_files(tmp_path, {"in/a.jsonl": f'{{"x":{LONG}}}', "in/b.parquet": table})
    assert submit()[0] == 1
    shown = job_project.job("failures", job_project.output)
    assert (shown.wait(), shown.log.count(f'"input":{{"x":{LONG}}}')) == (0, 2)


def test_codes_stay_text_and_an_unclear_column_stops_the_job(job_project, submit, tmp_path):
    rows = [
        {"icd": "008.45", "well": "12E3", "ticket": "AB 1000", "age": "unknown"},
        {"icd": "250.1", "well": "15", "ticket": "1003", "age": "31"},
    ]
    rows = [rows[0]] * 30 + [rows[1]] * 70
    write_files(tmp_path, {"in/a.csv": pd.DataFrame(rows).to_csv(index=False)})
    status, log = submit()
    assert (status, job_project.results()) == (1, [])
    assert 'say --type "age=text" or --type "age=integer"' in log
    assert submit("--type", "age=text")[0] == 0
    assert [line["result"] for line in job_project.results()] == rows


def test_typo_among_numbers_fails_its_row_alone(job_project, submit, tmp_path):
    write_files(tmp_path, {"in/a.csv": "qty\n" + "5\n" * 59 + "12x\n"})
    assert submit("--header")[0] == 1
    *good, bad = job_project.results()
    assert [line["result"] for line in good] == [{"qty": 5}] * 59
    assert 'expected a whole number, got "12x"' in bad["error"]


def test_partition_of_digits_feeds_a_text_input(job_project, submit, tmp_path):
    table = pa.table({"x": [1.5], "zip": ["10115"], "version": ["2.0"]})
    parquet.write_to_dataset(table, tmp_path / "in", partition_cols=["zip", "version"])
    texts = (tensor(name, "object", ["N"]) for name in ("zip", "version"))
    write_files(tmp_path, {"m.onnx": echo(tensor("x", shape=["N"]), *texts)})
    status, log = submit("--type", "x=text", target=tmp_path / "m.onnx")
    assert (status, "signature gives the type" in log) == (1, True)
    status, log = submit("--type", "version=text", target=tmp_path / "m.onnx")
    assert status == 0, log
    assert job_project.results()[0]["result"] == {
        "x_out": 1.5,
        "zip_out": "10115",
        "version_out": "2.0",
    }


def test_flag_may_be_added_after_some_results_are_written(job_project, submit, tmp_path):
    files = {"in/a.csv": "text\none\ntwo\n", "in/b.csv": "text\n" + "so so\n" * 3}
    write_files(tmp_path, files | {"in/c.csv": "Opinion\nfine\n"})
    status, log = submit("--batch-size", 1, "--workers", 1)
    assert (status, "say --header" in log, bool(job_project.results())) == (1, True, True), log
    status, log = submit("--batch-size", 1, "--header", "--config", '{"other": 1}')
    assert (status, "had other input or options" in log) == (1, True)
    status, log = submit("--batch-size", 1, "--header")
    assert status == 0, log
    assert [line["row"] for line in job_project.results()] == list(range(6))


def test_results_of_every_row_are_never_replaced(job_project, submit, tmp_path):
    failing = f"{ECHO}\n    def on_job_complete(self): 1 / 0"
    write_files(tmp_path, {"in/a.csv": "n\n1\n"})
    (job_project.folder / "predictor.py").write_text(failing)
    assert submit()[0] == 1
    assert "had other input or options" in submit("--type", "n=text")[1]
    assert job_project.results() == [{"row": 0, "result": {"n": 1}}]


def test_first_row_of_text_is_not_lost(job_project, submit, tmp_path):
    texts = ["Great", "10/10", "9/10", "Loved it"]
    write_files(tmp_path, {"in/a.csv": "\n".join(texts), "m.onnx": identity("object", ["N"])})
    for target in (job_project, tmp_path / "m.onnx"):
        status, log = submit("--output", tmp_path / f"out-{target is job_project}", target=target)
        assert (status, "say --header or --no-header" in log) == (1, True)
    assert submit("--no-header", target=tmp_path / "m.onnx")[0] == 0
    assert [line["result"]["y"] for line in job_project.results()] == texts


def test_pandas_json_is_not_taken_for_one_row(job_project, submit, tmp_path):
    rows = [{"a": 1, "b": "x"}, {"a": 2, "b": "y"}]
    write_files(tmp_path, {"in/a.json": pd.DataFrame(rows).to_json()})
    status, log = submit()
    assert (status, "--orient columns" in log) == (1, True)
    assert submit("--orient", "columns")[0] == 0
    assert [line["result"] for line in job_project.results()] == rows


def test_ordinary_json_is_not_taken_for_a_table(job_project, submit, tmp_path):
    message, user = {"data": {"ndarray": [[1, 2]]}}, {"user": {"id": 1, "age": 3}}
    line = json.dumps(user) + "\n"
    files = {"a.json": json.dumps([message]), "b.jsonl": line, "c.jsonl": line * 3}
    write_files(tmp_path / "in", files)
    status, log = submit()
    assert status == 0, log
    assert [line["result"] for line in job_project.results()] == [message, *[user] * 4]


RETURNING = """
import numpy as np, pandas as pd, pyarrow as pa

class ONNXPredictor:
    def __init__(self, onnx_client, config):
        self.client = onnx_client

    def predict(self, payload):
        n = [row["n"] for row in payload]
        return eval(payload[0]["code"], {**globals(), "n": n, "client": self.client})
"""
ADVICE = "; return a list with one item for each row, a dict of such lists, or None"
SHAPES = {  # what is returned for the rows 1 and 2, and the result or error of each
    "None": [None, None],
    "np.array(n)": [1, 2],
    "(x for x in n)": [1, 2],
    "{'score': n}": [{"score": 1}, {"score": 2}],
    "{'a': {'b': pd.Series(n)}, 'v': 7}": [{"a": {"b": 1}, "v": 7}, {"a": {"b": 2}, "v": 7}],
    "pd.DataFrame({'id': n, 's': 0}).set_index('id')": [{"id": 1, "s": 0}, {"id": 2, "s": 0}],
    "pa.table({'s': n})": [{"s": 1}, {"s": 2}],
    "n, n, [0] * len(n)": [[1, 1, 0], [2, 2, 0]],
    "n, [0] * len(n)": [[1, 0], [2, 0]],
    "tuple([x, 0] for x in n)": [[1, 0], [2, 0]],
    "client.predict(n)": [[1], [2]],
    "{'written': len(n), 'failed': []}": [{"written": 2, "failed": []}] * 2,
    "'ok'": ["ok", "ok"],
    "[1, object()]": [1, "result has a value of type object, which has no JSON form"],
    "object()": [f"result has a value of type object, which has no JSON form{ADVICE}"] * 2,
    "n * 2": [f"result has 4 items, and the batch has 2 rows{ADVICE}"] * 2,
    "{'s': n * 2}": [f'result["s"] has 4 items, and the batch has 2 rows{ADVICE}'] * 2,
    "'x' * 5000": [f"result is one value of over 4 KiB for a batch of 2 rows{ADVICE}"] * 2,
}


def test_whatever_a_batch_api_returns_is_in_its_results_or_fails_its_rows(job_project):
    write_files(job_project.folder, {"predictor.py": RETURNING, "m.onnx": identity(shape=["N"])})
    job_project.spec(
        "kind: BatchAPI", code="predictor: {path: predictor.py, models: {path: m.onnx}}"
    )
    job = job_project.submit(
        [{"code": x, "n": n} for x in SHAPES for n in (1, 2)], "--batch-size", 2
    )
    assert job.wait() == 1
    found = [line.get("result", line.get("error")) for line in job_project.results()]
    assert {code: found[2 * at : 2 * at + 2] for at, code in enumerate(SHAPES)} == SHAPES, job.log


@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/a", "metadata/v1.metadata.json"])
def test_table_whose_files_keep_deleted_rows_stops_the_job(submit, tmp_path, log):
    write_files(tmp_path / "in", {"0.parquet": pd.DataFrame({"n": [1]}).to_parquet(), log: "{}"})
    status, printed = submit()
    assert (status, "export the table as plain Parquet" in printed) == (1, True)
