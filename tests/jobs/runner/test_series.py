"""Rows that share a request get what they would get from a request each."""

import pytest

from tests.support.models import write_files

PREDICTOR = """
import json
from dataclasses import dataclass
from datetime import timedelta

from starlette.responses import PlainTextResponse

@dataclass
class Row:
    zip_code: str
    petal_width: float
    mode: str = ""

class PythonPredictor:
    def predict(self, payload: Row, request_id):
        width, payload.petal_width = payload.petal_width, 0  # a later try gets a new payload
        if payload.mode == "flaky" and not hasattr(self, "has_failed"):
            self.has_failed = True
            raise ValueError("once")
        if payload.mode == "raise":
            raise ValueError("always")
        return {
            "stream": (x for x in (width, width)),
            "response": PlainTextResponse("own"),
            "object": object(),
        }.get(payload.mode, [payload.zip_code, timedelta(width), request_id.partition("-")[2]])

    def post_predict(self, payload):
        with open("notes", "a") as file:
            file.write(json.dumps(payload.mode) + "\\n")
"""
MODES = ["a", "b", "stream", "c", "raise", "flaky", "d", "bad", "response", "object", "e", "f"]


@pytest.mark.parametrize("threads", [1, 2], ids=["in series", "a request each"])
def test_each_row_has_its_own_outcome(job_project, tmp_path, threads):
    (job_project.folder / "predictor.py").write_text(PREDICTOR)
    job_project.spec(code=f"predictor: {{path: predictor.py, threads_per_process: {threads}}}")
    lines = (f"10115,{'nan' if x == 'bad' else n},{x}\n" for n, x in enumerate(MODES))
    write_files(tmp_path, {"in.csv": "Zip Code,Petal Width,mode\n" + "".join(lines)})
    places = "--input", tmp_path / "in.csv", "--output", job_project.output
    job = job_project.job("submit", job_project, *places, "--batch-size", 100)
    assert job.wait() == 1

    wanted = {x: ["10115", f"P{n}DT0H0M0S", f"row-{n}"] for n, x in enumerate(MODES)}
    wanted |= {"stream": [2, 2], "response": "own", "raise": "ValueError: always"}
    wanted["object"] = "result has a value of type object, which has no JSON form"
    found = [line.get("result", line.get("error")) for line in job_project.results()]
    assert found.pop(MODES.index("bad")).startswith('field "petal_width": '), job.log
    assert found == [wanted[x] for x in MODES if x != "bad"]
    assert sorted(job_project.notes()) == sorted({*MODES} - {"raise", "bad", "object"})
    job.expect(r"row-4\b")  # the log names the row that has raised
