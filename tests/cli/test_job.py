"""From a file to results, through `cortex job submit`."""

import csv

import numpy as np
import pytest
from onnx import helper

from tests.jobs.inputs.reading import exactly, parquet_of
from tests.support.models import graph, identity, tensor, write_files

ECHO = """
class PythonPredictor:
    def __init__(self, config):
        pass

    def predict(self, payload):
        return payload
"""


@pytest.fixture
def submit(job_project, tmp_path):
    """Return a function that runs a job on one file. With no `model`, each row is echoed."""

    def submit(name, data, *flags, model=None):
        (job_project.folder / "predictor.py").write_text(ECHO)
        write_files(tmp_path, {name: data, "m.onnx": model or b""})
        target = tmp_path / "m.onnx" if model else job_project
        places = "--input", tmp_path / name, "--output", job_project.output
        return job_project.job("submit", target, *places, *flags).wait()

    return submit


def test_signature_types_the_cells_and_bad_rows_fail_alone(job_project, submit):
    nodes = [
        helper.make_node("Identity", ["code"], ["same"]),
        helper.make_node("Gather", ["prices", "item"], ["price"]),
    ]
    inputs = [tensor("code", "object", ["N", 1]), tensor("item", "int64", ["N", 1])]
    outputs = [tensor("same", "object"), tensor("price")]
    model = graph(nodes, inputs, outputs, prices=np.float32([0.5, 1.5]))
    text = "ID,Code,item\r\n01,00123,0\r\n02,x,\r\n03,x,one\r\n04,x,9\r\n05,NA,1.0\r\n"
    assert submit("a.csv", text.encode("utf-8-sig"), "--keep", "id", model=model) == 1
    first, empty, word, beyond, last = job_project.results()
    assert first == {"row": 0, "id": "01", "result": {"same": "00123", "price": 0.5}}
    assert last == {"row": 4, "id": "05", "result": {"same": "NA", "price": 1.5}}
    assert empty["error"].startswith('column "item": is null; ')
    assert word == {
        "row": 2,
        "id": "03",
        "error": 'column "item": expected a whole number, got "one"',
    }
    assert (beyond["id"], "out of data bounds" in beyond["error"]) == ("04", True)


def test_suggested_retry_has_the_flags_that_loading_needs(job_project):
    job = job_project.submit([{"n": 0, "raise": "bad row"}], "--allow-pickle")
    assert job.wait() == 1
    job.expect(r"`cortex job retry \w+ --allow-pickle`")


def test_retry_that_does_not_load_still_counts_the_earlier_rows(job_project):
    assert job_project.submit([{"n": 0, "raise": "bad row"}, {"n": 1}]).wait() == 1
    (job_project.folder / "predictor.py").write_text("1 / 0")
    retry = job_project.job("retry", job_project.output)
    assert (retry.wait(), "rows: 1 of 2 succeeded, 1 failed" in retry.log) == (1, True), retry.log


def test_parquet_through_a_model_that_takes_one_row_at_a_time(job_project, submit):
    data = parquet_of({"a": [1.5, 3.0], "id": [2**62 + 1, None], "b": [2, 4]})
    assert submit("a.parquet", data, "--keep", "id", model=identity(shape=[1, 2])) == 0
    assert job_project.results() == [
        {"row": 0, "id": 2**62 + 1, "result": {"y": [1.5, 2]}},
        {"row": 1, "id": None, "result": {"y": [3, 4]}},
    ]


def test_predictor_gets_inferred_types_and_those_that_are_set(job_project, submit):
    text = "zip;n;price;ok;year;land\n10115;1;1,5;TRUE;2024;NA\n01067;;2;false;2025;DE\n"
    assert submit("a.csv", text, "--type", "year=text") == 0
    exactly(
        [line["result"] for line in job_project.results()],
        [
            {"zip": "10115", "n": 1, "price": 1.5, "ok": True, "year": "2024", "land": "NA"},
            {"zip": "01067", "n": None, "price": 2.0, "ok": False, "year": "2025", "land": "DE"},
        ],
    )


def test_results_as_csv(submit, tmp_path):
    long = f"[{','.join('1' * 101)}]"
    lines = [
        r'{"id": "007", "p": [0.1, 2], "o": {"ok": true, "s": "é,\"\r\n"}}',
        "not JSON",
        f'{{"id": [1], "error": "mine", "long": {long}, "none": []}}',
        "5",
    ]
    flags = "--keep", "id", "--format", "csv", "--batch-size", 2
    assert submit("a.jsonl", "\n".join(lines), *flags) == 1
    with (tmp_path / "out/results.csv").open(encoding="utf-8", newline="") as file:
        table = csv.DictReader(file)
        filled = [{name: cell for name, cell in row.items() if cell} for row in table]
    assert " ".join(table.fieldnames) == (
        "row id result.id p.0 p.1 o.ok o.s id.0 result.error long none result error"
    )
    assert filled == [
        {"row": "0", "id": "007", "result.id": "007"}
        | {"p.0": "0.1", "p.1": "2", "o.ok": "true", "o.s": 'é,"\r\n'},
        {"row": "1", "error": "malformed JSON at column 1: expecting value"},
        {"row": "2", "id": "[1]", "id.0": "1", "result.error": "mine", "long": long, "none": "[]"},
        {"row": "3", "result": "5"},
    ]


def test_results_too_wide_for_csv_stay_json_lines(job_project, tmp_path):
    (job_project.folder / "predictor.py").write_text(ECHO)
    job = job_project.submit([[[[0] * 100] * 100] * 2], "--format", "csv")
    assert job.wait() == 1
    parts = job.expect("more than 10,000 columns; they are in (.*), as JSON lines")[1]
    assert [path.read_text().count("[0,") for path in (tmp_path / parts).glob("*.jsonl")] == [200]
