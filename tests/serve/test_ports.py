"""The port that serves only metrics."""

import socket

import requests

from cortex.serve.access import Access
from cortex.serve.ports import serve_metrics
from tests.support.process import TIMEOUT as PATIENCE


def test_metrics_port_has_one_path_and_checks_the_host():
    listener = socket.create_server(("127.0.0.1", 0))
    serve_metrics(listener, "/prometheus", Access({}, True, ()), lambda: b"up 1\n")

    def get(path, **headers):
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{path}"
        return requests.get(url, headers=headers, timeout=PATIENCE)

    assert (get("/prometheus/?a=b").text, get("/metrics").status_code) == ("up 1\n", 404)
    assert get("/prometheus", Host="example.com").status_code == 403
