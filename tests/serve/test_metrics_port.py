"""The port that serves only metrics."""

import socket
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import requests

from cortex.serve.metrics_port import MAX_CONNECTIONS
from tests.support.process import TIMEOUT


def test_metrics_port_has_one_path_and_checks_the_host(job_project):
    port = job_project.worker("--metrics-port", 0).side_port("metrics")

    def status(path, **headers):
        url = f"http://127.0.0.1:{port}{path}"
        return requests.get(url, headers=headers, timeout=TIMEOUT).status_code

    assert (status("/metrics/?a=b"), status("/predict")) == (200, 404)
    assert status("/metrics", Host="example.com") == 403


def test_metrics_port_closes_each_connection_so_that_scrapers_cannot_fill_it(job_project):
    port = job_project.worker("--metrics-port", 0).side_port("metrics")
    connection = HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)
    with closing(connection):
        connection.request("GET", "/metrics")
        with connection.getresponse() as reply:
            assert (reply.status, reply.will_close) == (200, True)


def test_metrics_port_drops_connections_beyond_its_limit_and_then_recovers(job_project):
    port = job_project.worker("--metrics-port", 0).side_port("metrics")
    request = b"GET /metrics HTTP/1.0\r\n\r\n"
    with ExitStack() as stack:
        *_, last_admitted, excess = (
            stack.enter_context(socket.create_connection(("127.0.0.1", port), TIMEOUT))
            for _ in range(MAX_CONNECTIONS + 1)
        )
        assert excess.recv(1) == b""
        last_admitted.sendall(request)
        with last_admitted.makefile("rb") as reply:
            assert reply.read().startswith(b"HTTP/1.0 200")
        assert requests.get(f"http://127.0.0.1:{port}/metrics", timeout=TIMEOUT).ok
