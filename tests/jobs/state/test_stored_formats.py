"""What format 1 has stored must always open. The bytes here are never to change."""

import hashlib
import sqlite3
from contextlib import closing

from cortex.lib.storage.stores import Stores
from tests.support import models
from tests.support.jobs import doubled, json_lines
from tests.support.process import eventually

ID, WAITING, ANSWERED = "01a2b3c9b26a5a7cbc04", "a" * 32, "b" * 32
NOTE = (
    '{"type":"batch","api":"api","job":"%s","round":0,"index":%d,"first":%d,"count":1,'
    '"table":%s,"format":1}\n'
)
TABLE = '{"columns":["n"],"has_header":true,"is_text":true,"decimal":".","types":["integer"]}'
JOB = """{"id":"%s","api_name":"api","api_id":"57c8b6db24367665","is_task":false,"target":"%s",
"api":null,"queue":{"type":"sqlite","url":null,"fifo":false,"lease":10.0},"order":{"config":{},
"reading":{"format":null,"usual_format":null,"encoding":null,"delimiter":null,"decimal":null,
"has_header":null,"has_quotes":true,"types":{}},"columns":[],"keep":[],"model":null,"output":"%s",
"output_format":"jsonl","batch_size":1,"max_tries":null},"inputs":"4911c5","batch_size":1,
"max_tries":3,"format":1}"""
QUEUE = """
CREATE TABLE messages (id INTEGER PRIMARY KEY AUTOINCREMENT, visible_at REAL NOT NULL DEFAULT 0,
    deliveries INTEGER NOT NULL DEFAULT 0);
CREATE TABLE bodies (id INTEGER PRIMARY KEY, attributes TEXT NOT NULL, body BLOB NOT NULL);
INSERT INTO messages VALUES (1, 1.5, 1);
PRAGMA user_version = 1;
"""


def write_queue(folder, body):
    with closing(sqlite3.connect(folder / "queue.sqlite")) as database, database:
        database.executescript(QUEUE)
        database.execute("INSERT INTO bodies VALUES (1, '{}', ?)", [body.encode()])


def write_job(job_project, tmp_path):
    """One batch has succeeded, one has failed, and one is in the queue."""
    job = {
        "job.json": JOB % (ID, job_project, job_project.output),
        "inputs.json": '{"files":[]}',
        "total.json": '{"batches":3,"rows":3}',
        "models.json": '{"models":{}}',
        "done/0/0-0-1318-1-0": "",
        "done/0/1-0-3702-1-1": "",
        "batches/1": NOTE % (ID, 1, 1, "null") + '{"n":1}',
        "rounds/0/start.json": '{"time":1798312669.8,"workers":1,"timeout":null}',
        "rounds/0/sent.json": '{"batches":3,"is_done":true,"repeats":0}',
        "rounds/0/finishing/0": '{"holder":"6574","deaths":0,"beat":0,"is_released":true}',
        "rounds/0/workers/dc6c": '{"initializing":0,"running":1,"is_busy":true,"until":1.5}',
    }
    output = {
        "_job.json": f'{{"job_id":"{ID}","state":"{tmp_path}/kept/api","format":1}}',
        "results-000000000.jsonl": '{"row":0,"result":0}\n',
        "results-000000001.jsonl": '{"row":1,"error":"ValueError: no"}\n',
    }
    models.write_files(tmp_path / "out", output)
    folder = models.write_files(tmp_path / "kept/api/jobs" / ID, job)
    write_queue(folder / "rounds/0", NOTE % (ID, 2, 2, TABLE) + '[["2"]]')
    return folder


def test_job_goes_on(job_project, tmp_path):
    write_job(job_project, tmp_path)
    failure = {"row": 1, "error": "ValueError: no", "input": {"n": 1}}
    assert json_lines(job_project.job("failures", job_project.output)) == [failure]
    assert job_project.job("retry", job_project.output).wait() == 1  # the round that was under way
    assert job_project.job("retry", job_project.output).wait() == 0
    assert (job_project.results(), job_project.notes()) == (
        doubled(3),
        [2, "complete", 1, "complete"],
    )


def test_job_that_has_not_read_its_input_keeps_to_its_rows(job_project, tmp_path):
    """A new job would stop at this header, and would add the partition column."""
    (job_project.folder / "predictor.py").write_text(
        "class PythonPredictor:\n    def predict(self, payload): return payload"
    )
    url = job_project.put("in/city=Rome/a.csv", ["How was it?", "Good.", "Bad."])
    entry = Stores().of(url).stat(url)
    files = f'[{{"url":"{url}","size":{entry.size},"tag":"{entry.tag}"}}]'
    digest = hashlib.sha256(files.encode()).hexdigest()
    job = {
        "job.json": (JOB % (ID, job_project, job_project.output)).replace("4911c5", digest),
        "inputs.json": f'{{"files":{files}}}',
        "done/0/0-0-1318-1-0": "",
        "rounds/0/start.json": '{"time":1798312669.8,"workers":1,"timeout":null}',
    }
    output = {
        "_job.json": f'{{"job_id":"{ID}","state":"{tmp_path}/kept/api","format":1}}',
        "results-000000000.jsonl": '{"row":0,"result":"stored"}\n',
    }
    models.write_files(tmp_path / "out", output)
    models.write_files(tmp_path / "kept/api/jobs" / ID, job)
    flags = "--input", tmp_path / "in", "--output", job_project.output, "--batch-size", 1
    assert job_project.job("submit", job_project, *flags).wait() == 0
    assert [x["result"] for x in job_project.results()] == ["stored", {"How was it?": "Bad."}]


def test_requests_are_answered(job_project, serve, tmp_path):
    stored = {
        f"waiting/{WAITING}": '{"headers":{"content-type":"application/json"},"query":[],'
        '"format":1}\n{"n":4}',
        f"answers/{ANSWERED}": '{"time":4e9,"result":[1],"version":null,"error":null,'
        '"cause":null,"format":1}',
    }
    folder = models.write_files(tmp_path / "kept/api/requests", stored)
    write_queue(folder, f'{{"type":"request","api":"api","id":"{WAITING}","format":1}}\n')
    server = serve(job_project.spec("kind: AsyncAPI"))
    assert server.request("GET", f"/predict/{ANSWERED}").json()["result"] == [1]
    eventually(lambda: server.request("GET", f"/predict/{WAITING}").json().get("result") == 8)


def test_later_format_is_refused_by_name(job_project, tmp_path):
    (write_job(job_project, tmp_path) / "job.json").write_text('{"format":2}')
    status = job_project.job("status", job_project.output)
    assert status.wait() == 1
    assert "job.json has format 2, and this Cortex Serve reads 1; upgrade it" in status.log
