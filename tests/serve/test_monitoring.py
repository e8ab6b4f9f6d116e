"""Prometheus, logs and spans."""

import json
import os
import pty
import re
import signal
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.process import eventually
from tests.support.server import ROOT, Server

TRACKER = "tracker: {model_type: classification, key: label, max_classes: 3}"
OK = 'cortex_requests_total{code="200"}'


def test_counts_are_right_across_workers_and_outlast_them(scripted, serve):
    server = serve(scripted(TRACKER), "--workers", 2)
    own = [
        ["increment", "cache.hitCount", 2, {"Tier": 'a"\n'}],
        ["increment", "cache.hitCount", -1, {"Tier": 'a"\n'}],
        ["gauge", "level", 7],
        ["histogram", "score", 0.3],
    ]
    pids, sent = set(), 0
    while len(pids) < 2 or sent < 10:
        pids |= {server.predict({"metrics": own})["pid"] for _ in range(2)}
        sent += 2
        assert server.metrics()[OK] == sent
    assert server.post(data="{").status_code == 400
    counts = {
        OK: sent,
        'cortex_requests_total{code="400"}': 1,
        "cortex_request_duration_seconds_count": sent + 1,
        'cortex_stage_duration_seconds_bucket{le="+Inf",stage="predict"}': sent + 1,
        'cortex_predictions_total{class="a"}': sent,
        'cache_hit_count_total{tier="a\\"\\n"}': 2 * sent,
        'score_bucket{le="0.25"}': 0,
        'score_bucket{le="0.5"}': sent,
    }
    gauges = {'level{worker="0"}': 7, 'level{worker="1"}': 7, "cortex_workers": 2}
    assert server.metrics().items() >= (counts | gauges).items()

    os.kill(min(pids), signal.SIGKILL)
    server.expect("a new worker")
    server.popen.send_signal(signal.SIGHUP)
    server.expect("all workers have been replaced")
    server.until('level{worker="0"}', None)
    assert server.metrics().items() >= counts.items()


def test_callers_cannot_add_series(scripted, serve):
    server = serve(scripted(TRACKER), "--workers", 2)
    for at in range(30):
        headers = {"X-Request-Id": f"mint{at}", "User-Agent": "mint"}
        server.post(f"/predict?model=mint{at}", json={}, headers=headers)
        server.post(f"/predict?version=mint{at}", json={}, headers=headers)
        server.request("MINT", f"/mint{at}")
        server.predict({"label": at})
    metrics = server.metrics()
    assert not [series for series in metrics if "mint" in series.lower()]
    classes = {x: count for x, count in metrics.items() if x.startswith("cortex_predictions")}
    assert (len(classes) <= 4, sum(classes.values())) == (True, 30)

    flood = [["increment", "seen", 1, {"user": at}] for at in range(10_100)]
    for group in ("a", "b"):
        server.predict({"metrics": [[*x[:3], {**x[3], "group": group}] for x in flood]})
    server.expect("does a tag of seen come from the request")
    server.until(OK, 32)
    eventually(lambda: sum(x.startswith("seen_total") for x in server.metrics()) == 10_000)


def test_prometheus_clients_own_registry_is_added_up_too(project, serve):
    predictor = """
        import os
        from prometheus_client import Counter, Gauge

        ROWS = Counter("rows", "Rows seen.", ["kind"])
        Gauge("level", "Its own label.", ["worker"]).labels("a").set(1)

        class PythonPredictor:
            def predict(self):
                ROWS.labels("good").inc(3)
                return os.getpid()
    """
    server = serve(project("predictor: {path: predictor.py}", predictor), "--workers", 2)
    pids = []
    while len(set(pids)) < 2:
        pids.append(server.predict({}))
    theirs = {x: value for x, value in server.metrics().items() if not x.startswith("cortex_")}
    assert theirs == {
        'rows_total{kind="good"}': 3 * len(pids),
        **{f'level{{own_worker="a",worker="{at}"}}': 1 for at in range(2)},
    }


def test_collector_that_is_stuck_holds_up_neither_a_scrape_nor_a_stop(project, serve):
    predictor = """
        import threading
        from prometheus_client import Gauge

        class PythonPredictor:
            def predict(self):
                Gauge("stuck", "Never answers.").set_function(threading.Event().wait)
    """
    server = serve(
        project("predictor: {path: predictor.py}\nlimits: {shutdown_grace: 1h}", predictor)
    )
    server.post()
    assert (server.metrics()["cortex_ready"], server.stop()) == (1, 0)


def test_dashboard_asks_only_for_metrics_that_exist(serve):
    server = serve(ROOT / "examples/iris")
    for _ in range(100):  # enough for drift
        server.predict(json.loads((ROOT / "examples/iris/examples.jsonl").read_text())["request"])
    served = {series.partition("{")[0] for series in server.metrics()}
    dashboard = (ROOT / "monitoring/grafana.json").read_text()
    assert len(json.loads(dashboard)["panels"]) > 8
    assert set(re.findall(r"cortex_\w+", dashboard)) <= served


def test_log_is_json_lines_off_a_terminal(scripted, serve):
    server = serve(scripted(), "--workers", 2, "--access-log", env={"CORTEX_LOG_FORMAT": None})
    server.post(json={"warn": "odd\nline \x1b"}, headers={"X-Request-Id": "r1"})
    server.post("/predict?q=hidden", json=[], headers={"X-Request-Id": "r2"})
    server.request("GET", "/é%0a", headers={"X-Request-Id": "r3"})
    server.status("/healthz")
    assert server.stop() == 0
    lines = list(map(json.loads, server.log.splitlines()))
    assert all(re.fullmatch(r"\d{4}-.*T.*\.\d{3}Z", line["time"]) for line in lines)
    about = [line for line in lines if "request_id" in line]
    assert {(x["request_id"], x["level"], x["logger"], x.get("status")) for x in about} == {
        ("r1", "warning", "mine", None),
        ("r1", "info", "cortex.access", 200),
        ("r2", "error", "cortex", None),
        ("r2", "info", "cortex.access", 500),
        ("r3", "info", "cortex.access", 404),
    }
    assert about[0]["message"] == "odd\nline \x1b"
    assert all(line["worker"] in (0, 1) for line in about)
    assert [line["path"] for line in about if "path" in line] == ["/predict"] * 2 + ["/é\\n"]


def test_log_that_is_not_read_stops_nothing(scripted, serve):
    server = serve(scripted(), "--access-log")
    with server.not_reading():
        assert {server.status("/" + "x" * 200) for _ in range(500)} == {404}
    eventually(lambda: server.predict({}) and "lines dropped while the log" in server.log)


def test_failed_start_is_a_json_line_too(refused):
    line = json.loads(refused("absent.onnx", env={"CORTEX_LOG_FORMAT": None}))
    assert (line["level"], "absent.onnx does not exist" in line["message"]) == ("error", True)


def test_log_is_text_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    environ = {name: value for name, value in os.environ.items() if name != "CORTEX_LOG_FORMAT"}
    subprocess.run([*Server.COMMAND, "absent.onnx"], stderr=theirs, env=environ, cwd=tmp_path)
    assert os.read(ours, 1000).startswith(b"error: ")


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.exports += ExportTraceServiceRequest.FromString(body).resource_spans
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.exports = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_spans_continue_the_callers_trace_and_are_flushed(project, serve, collector):
    predictor = """
        from opentelemetry import trace

        tracer = trace.get_tracer("mine")

        class PythonPredictor:
            def predict(self, payload):
                with tracer.start_as_current_span("divide"):
                    return 1 / payload
    """
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
    server = serve(project("{name: m, predictor: {path: predictor.py}}", predictor), env=endpoint)
    trace, parent = "1" * 32, "2" * 16
    server.post(json=0, headers={"traceparent": f"00-{trace}-{parent}-01"})
    server.post(json=1, headers={"traceparent": f"00-{'3' * 32}-{parent}-00"})  # not sampled
    proxied = {"traceparent": f"00-{trace}-{parent}-01", "X-Forwarded-Proto": "https"}
    server.post("/?key=secret", json=1, headers=proxied)
    assert server.stop() == 0
    spans = {x.name: x for each in collector.exports for y in each.scope_spans for x in y.spans}
    failed, ours, theirs = spans["POST /predict"], spans["POST /"], spans["divide"]
    assert {span.trace_id.hex() for span in spans.values()} == {trace}
    assert (ours.parent_span_id.hex(), theirs.parent_span_id) == (parent, ours.span_id)
    assert (ours.kind, failed.status.code) == (ours.SPAN_KIND_SERVER, ours.status.STATUS_CODE_ERROR)
    names = ("url.scheme", "url.path", "error.type")
    for span, wanted in ((failed, ["http", "/predict", "500"]), (ours, ["https", "/", None])):
        attributes = {each.key: each.value.string_value for each in span.attributes}
        assert list(map(attributes.get, names)) == wanted
    resource = {x.key: x.value.string_value for x in collector.exports[0].resource.attributes}
    assert resource["service.name"] == "m"
