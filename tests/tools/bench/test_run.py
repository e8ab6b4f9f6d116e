import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import joblib
import pytest
import trustme
from click.testing import CliRunner
from sklearn.linear_model import LinearRegression

from cortex.cli import main
from tests.support.process import TIMEOUT, Process, eventually, free_port
from tests.support.server import ROOT

BENCH = (sys.executable, "-m", "cortex", "bench")
IRIS = ROOT / "examples/iris"
BRIEFLY = ("--duration=0.2", "--warmup=0")
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"


def bench(*arguments, status=0):
    result = CliRunner().invoke(main, ["bench", *BRIEFLY, *arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


@pytest.fixture
def other_server():
    """Answers its nth POST with the bytes of `answer(n)`. After any but OK, it hangs up."""
    with ExitStack() as stack:

        def other_server(answer, tls=None):
            posts = []

            class Handler(BaseHTTPRequestHandler):
                def do_GET(self):
                    self.wfile.write(OK)

                def do_POST(self):
                    body = self.rfile.read(int(self.headers["Content-Length"]))
                    posts.append((self.path, self.headers["Content-Type"], body))
                    self.wfile.write(reply := answer(len(posts)))
                    self.close_connection = reply != OK

            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            server.handle_error = lambda *_: None
            if tls:
                server.socket = tls.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", posts

        yield other_server


def test_project_is_served_apart_from_the_users_own_server(tmp_path, statsd):
    (ready := tmp_path / "ready").write_text("the real server's")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        env = {
            "CORTEX_SERVING_PORT": str(taken.getsockname()[1]),
            "CORTEX_STATSD": statsd.address,
            "CORTEX_READINESS_FILE": str(ready),
            "CORTEX_STATE_DIR": str(tmp_path / "state"),
            "CORTEX_CACHE_DIR": str(tmp_path / "cache"),
        }
        output = subprocess.check_output(
            [*BENCH, IRIS, "--duration=0.2", "--warmup=0.1", "--workers=2", "--json"],
            env=os.environ | env,
            timeout=TIMEOUT,
        )
    report = json.loads(output)
    assert report["statuses"] == {"200": report["requests"]}
    assert report["breakdown_ms"]["model"] > 0
    mean = report["latency_ms"]["mean"]
    assert sum(report["breakdown_ms"].values()) == pytest.approx(mean, rel=0.05)
    assert statsd.rest() == []
    assert ready.read_text() == "the real server's"
    assert not (tmp_path / "state").exists()


def test_pickle_is_served_only_with_the_flag(tmp_path):
    joblib.dump(LinearRegression().fit([[0], [1]], [0, 1]), model := tmp_path / "m.joblib")
    assert "--allow-pickle" in bench(str(model), status=1)
    assert "got 200" in bench(str(model), "--allow-pickle")


def test_failed_start_shows_the_servers_error(project):
    folder = project("predictor: {path: predictor.py}", "raise ValueError('no weights')")
    assert "no weights" in bench(str(folder), status=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_stops_the_server(project, number):
    predictor = """
import os
class PythonPredictor:
    def predict(self, payload):
        with open("calls", "a") as calls:
            print(os.getpid(), file=calls)
"""
    calls = project("predictor: {path: predictor.py}", predictor) / "calls"
    calls.touch()
    with Process([*BENCH, calls.parent, "-d{}", "--duration=1m"]) as process:
        eventually(lambda: calls.read_text().count("\n") > 2)
        process.popen.send_signal(number)
        assert process.wait() == 1
    assert process.log.strip() == "Aborted!"
    with pytest.raises(ProcessLookupError):
        os.kill(int(calls.read_text().split()[0]), 0)


def test_keys_are_sent_and_not_printed(serve):
    url = f"http://127.0.0.1:{serve(IRIS, env={'CORTEX_API_KEYS': 'sesame'}).port}"
    assert "401" in bench(url, status=1)
    output = bench(url, "-H", "Authorization: Bearer sesame", "--rate=50")
    assert "10: 10 got 200" in output
    assert "outside server" in output
    assert "sesame" not in output


def test_every_kind_of_reply_is_counted(other_server):
    replies = [
        OK,
        b"HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.0 201 Created\r\n\r\nuntil the end",
        b"HTTP/1.1 503 Full\r\nConnection: close\r\nContent-Length: 0\r\n\r\n",
        OK[:-1],
        b"nonsense",
    ]
    url, _ = other_server(lambda n: replies[(n - 1) % 6])
    report = json.loads(bench(url, "-d{}", "--rate=30", "-c1", "--json"))
    assert report["statuses"] == {"200": 2, "201": 1, "503": 1}
    assert report["failures"] == {"connection lost": 1, "malformed reply": 1}
    assert "no Cortex metrics" in report["why_no_breakdown"]


def test_stall_counts_against_the_requests_that_it_held_up(other_server):
    over = threading.Event()
    url, _ = other_server(lambda n: OK if n != 2 or over.wait(TIMEOUT) else b"")
    report = json.loads(bench(url, "-d{}", "--rate=50", "-c1", "--timeout=500ms", "--json"))
    over.set()
    assert report["failures"] == {"timeout": 1}
    assert report["latency_ms"]["p50"] >= 300  # all were due in the stall's first 200 ms
    assert "connections were in use" in report["warnings"][-1]


def test_exit_is_1_if_only_the_trial_succeeds(other_server):
    url, _ = other_server(lambda n: OK if n == 1 else b"HTTP/1.0 500 No\r\n\r\n")
    assert "got 500" in bench(url, "-d{}", "-c2", status=1)


def test_refused_trial_is_shown_safely(other_server):
    url, posts = other_server(lambda n: b"HTTP/1.0 403 No\r\n\r\n\x1b[2J sesame " + b"x" * 9999)
    output = bench(f"{url}/v1?key=sesame", "-dhi", "-HX-API-Key: sesame", status=1)
    assert re.search(r"/v1 got 403: \\x1b\[2J <X-API-Key> x{,500}\.\.\.$", output)
    assert posts == [("/v1?key=sesame", "text/plain", b"hi")]


def test_no_example_or_no_server_is_explained(other_server):
    assert "--data" in bench(other_server(lambda n: OK)[0], status=1)
    assert "refused" in bench(f"http://127.0.0.1:{free_port()}", status=1)


def test_https_checks_the_certificate(other_server, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    url, _ = other_server(lambda n: OK if n % 3 else b"HTTP/1.0 200 OK\r\n\r\nbye", tls)
    assert "certificate" in bench(url, "-d{}", status=1)
    with authority.cert_pem.tempfile() as path:
        monkeypatch.setenv("SSL_CERT_FILE", path)
        assert "6: 6 got 200" in bench(url, "-d{}", "--rate=30")


@pytest.mark.parametrize(
    ("name", "content", "content_type", "bodies"),
    [
        ("a.jsonl", b'\xef\xbb\xbf{"request": 1}\r\n\r\n{"request": [2]}', "json", [b"1", b"[2]"]),
        ("a.txt", '{"a": "é"}'.encode("utf-16"), "json", ['{"a": "é"}'.encode()] * 2),
        ("a.npy", b"\x93NUMPY\r\n", "x-npy", [b"\x93NUMPY\r\n"] * 2),
        ("a.jpg", b"\xff\xd8\xff", "octet-stream", [b"\xff\xd8\xff"] * 2),
    ],
)
def test_files_are_sent_as_what_they_are(
    other_server, tmp_path, name, content, content_type, bodies
):
    (tmp_path / name).write_bytes(content)
    url, posts = other_server(lambda n: OK)
    bench(url, f"--data=@{tmp_path / name}", "--rate=20", "--duration=0.1", "-c1")
    assert posts[1:] == [("/predict", f"application/{content_type}", body) for body in bodies]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--rate=nan"],
        ["127.0.0.1:1"],
        [f"--data={IRIS}/examples.jsonl"],
        ["--duration=0"],
        ["--timeout=soon"],
        ["--connections=0"],
        ["--data=@no-such-file"],
        ["--content-type=a/b\r\nX: y"],
        ["-Hsesame"],
        ["-HA: sesame\r\nB: c"],
        ["http://me:sesame@127.0.0.1:1"],
        ["http://127.0.0.1:port/?sesame"],
        ["http://127.0.0.1:1", "--workers=2"],
    ],
)
def test_wrong_command_line_exits_2(arguments):
    assert "sesame" not in bench(*arguments, status=2)
