"""A real Prometheus, and waits that are too long for the tests."""

import json
import subprocess
import time

import pytest

from conformance.tools import Prometheus, tool
from tests.support.process import eventually
from tests.support.server import ROOT, reply_on

TRACKER = "name: m\ntracker: {model_type: classification, key: label}"
OWN = [
    ["increment", "cache.hitCount", 1, {"Tier": 'a"\\\n', "le": "é", "": 1}],
    ["increment", "3d-scans_total"],
    ["gauge", "level", 0.5],
    ["histogram", "score", 0.3, {"kind": "x"}],
]


@pytest.fixture
def busy(scripted, serve):
    folder = scripted(TRACKER, "models: {path: predictor.py}")
    (folder.folder / "reference.csv").write_text("size\n" + "1\n2\n" * 20)
    server = serve(folder, "--workers", 2)
    for label in ("plain", 'a"\\\n{é}') * 5:
        server.predict({"label": label, "metrics": OWN, "size": [1, 2] * 5})
    return server


def test_promtool_accepts_the_metrics(busy):
    text = busy.request("GET", "/metrics").content
    checked = subprocess.run(
        [tool("promtool"), "check", "metrics"], input=text, capture_output=True
    )
    assert (checked.returncode, checked.stderr) == (0, b"")
    assert b"cache_hit_count_total" in text


def test_prometheus_scrapes_it_and_answers_every_query_of_the_dashboard(busy, tmp_path):
    def query(text):
        for name, value in (("$api", "m"), ("$instance", ".*"), ("$__rate_interval", "1m")):
            text = text.replace(name, value)
        return prometheus.query(text)

    with Prometheus(tmp_path, [busy.port]) as prometheus:
        eventually(lambda: query("count_over_time(up[1m]) > 2"))
        assert query("min_over_time(up[1m])") == [1]
        assert query('cortex_requests_total{code="200"}') == [10]
        assert query("cortex_predictions_total") == [5, 5]
        assert query("cache_hit_count_total") == query("score_count") == [10]
        for panel in json.loads((ROOT / "monitoring/grafana.json").read_text())["panels"]:
            for target in panel["targets"]:
                assert query(target["expr"]), target


def test_connection_outlasts_a_balancers_idle_minute(scripted, serve):
    connection = serve(scripted()).send({})
    assert reply_on(connection).status == 200
    time.sleep(65)  # the wait is what is tested
    connection.sendall(b"POST /predict HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}")
    assert reply_on(connection).status == 200
