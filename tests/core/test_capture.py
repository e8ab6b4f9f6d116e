"""Captures, and `cortex replay`."""

import json
import stat
import time

import pytest

from cortex.config.spec import CaptureSpec
from cortex.core.capture import CaptureFiles
from cortex.lib.storage.stores import Stores
from tests.support.publishing import doubling, inside, spec, version
from tests.support.server import CORTEX

ECHO = """
    class PythonPredictor:
        def predict(self, payload):
            if payload == "fail":
                raise ValueError
            return len(payload) if isinstance(payload, bytes) else {"saw": payload}
"""


@pytest.fixture
def replay(launch):
    def replay(*arguments):
        process = launch(*arguments, command=(CORTEX, "replay"))
        return process.wait(), process.log

    return replay


def captured(folder):
    text = "".join(path.read_text() for path in sorted(folder.glob("*.jsonl")))
    return list(map(json.loads, text.splitlines()))


@pytest.mark.usefixtures("engine")
def test_capture_is_masked_private_and_without_headers(project, serve):
    top = "capture: {to: logs, share: 1, mask: [Email, card.number]}"
    server = serve(folder := project(f"predictor: {{path: predictor.py}}\n{top}", ECHO))
    payload = [{"EMAIL": "a@b.example", "card": [{"number": 4111, "kind": "x"}], "number": 7}]
    reply = server.post("/predict?email=a@b.example&n=1", json=payload, headers={"Cookie": "crumb"})
    assert reply.json() == {"saw": payload}
    server.post(data=b"email=a@b.example", headers={"Content-Type": "text/plain"})
    server.until('cortex_captures_total{result="skipped"}', 1)
    server.post(json="fail")
    repeats = {"to": "Dear A@b.example", "by": {"a@b.example": 1}, "n": 4111.0, "pass": "sesame"}
    server.post("/predict?access_token=sesame", json=[payload, repeats])
    server.stop()

    first, second, third = captured(folder / "logs")
    masked = [{"EMAIL": "[masked]", "card": [{"number": "[masked]", "kind": "x"}], "number": 7}]
    assert (first["request"], first["response"]) == (masked, {"saw": masked})
    assert (first["query"], first["format"]) == ({"email": "[masked]", "n": "1"}, 1)
    assert (second["status"], "response" in second) == (500, False)
    assert third["query"] == {"access_token": "[masked]"}
    assert (
        third["request"] == third["response"]["saw"] == [masked, dict.fromkeys(repeats, "[masked]")]
    )
    assert "crumb" not in json.dumps(first)
    for path in (folder / "logs", *(folder / "logs").iterdir()):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0


def test_capture_serves_as_examples_whatever_the_body(project, serve):
    folder = project("predictor: {path: predictor.py}\ncapture: {to: logs, share: 1}", ECHO)
    server = serve(folder)
    for kind, body in [("image/png", b"\x89\0"), ("text/plain", b"hi"), (None, b"[NaN]")]:
        reply = server.post("/predict?api_key=sesame", data=body, headers={"Content-Type": kind})
        assert reply.status_code == 200
    server.until('cortex_captures_total{result="written"}', 3)
    server.stop()
    rows = captured(folder / "logs")
    assert [row["response"] for row in rows] == [2, {"saw": "hi"}, {"saw": [None]}]
    assert "sesame" not in json.dumps(rows)
    (folder / "examples.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "3 examples have passed" in serve(folder).log


def test_storage_that_fails_costs_no_request(project, serve):
    top = "capture: {to: predictor.py/logs, share: 1}"
    server = serve(project(f"predictor: {{path: predictor.py}}\n{top}", ECHO))
    assert server.predict(1) == {"saw": 1}
    server.until('cortex_captures_total{result="dropped"}', 1)
    server.expect("captured requests are being dropped")


def test_replay_reports_what_another_version_changes(bucket, project, serve, replay):
    files = inside("m/1", version(2)) | inside("m/2", version(3, doubling()))
    top = f"capture: {{to: {bucket.url}/logs, share: 1}}"
    server = serve(folder := project(spec(top=top), files=files))
    for payload in ([0], [1], [0, 4], "text"):
        server.post(json=payload)
    server.stop()
    status, log = replay(f"{bucket.url}/logs", folder, "--version", "1")
    assert (status, "0 of 4 replies changed against version 1" in log) == (0, True)
    status, log = replay(f"{bucket.url}/logs", folder, "--json")
    report = json.loads(log[log.index("{\n") :])
    assert (status, report["changed"], report["largest_difference"]) == (1, 2, 4)
    assert (report["versions"], report["fields"]) == (["2"], {"response.y[]": 2})
    assert report["first"][0].endswith(".jsonl:2: response.y[0]: expected 2.0, got 3.0")
    status, log = replay(f"{bucket.url}/logs", folder, "--version", "7")
    assert (status, "1, 2" in log.splitlines()[-1]) == (1, True)


@pytest.mark.parametrize("where", ["local", "s3"])
def test_oldest_files_go_and_only_ours(request, tmp_path, where):
    to = str(tmp_path) if where == "local" else request.getfixturevalue("bucket").url + "/logs"
    storage, now = Stores().writable(to), [time.time()]
    storage.write(f"{to}/mine.jsonl", b"x" * 5000)
    segments = CaptureFiles(CaptureSpec(to, 1, (), 1000, 3600), "m", storage, lambda: now[0])

    def kept():
        files = sorted(storage.walk(to), key=lambda each: each.name)
        return [b"".join(storage.read(x, 0, x.size)) for x in files if x.name != "mine.jsonl"]

    for number in range(40):
        now[0] += 1
        assert segments.write([b"%049d\n" % number, b"y" * 1001]) == 1
        assert sum(each.size for each in storage.walk(to)) <= 6000
    assert list(map(int, b"".join(kept()).split())) == list(range(20, 40))
    now[0] += 4000
    segments.write([])
    assert [each.name for each in storage.walk(to)] == ["mine.jsonl"]
