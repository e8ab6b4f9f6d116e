"""Each limit on a request is set low, and tried at its edge."""

import gzip
import io
import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import reply_on
from tests.support.shared_server import shared_server

pytestmark = pytest.mark.usefixtures("engine")

SPEC = """
predictor: {path: predictor.py}
limits:
  max_body_size: 4Ki
  max_header_size: 1Ki
  max_json_depth: 3
  max_tensor_elements: 6
  max_json_objects: 11
  max_uploads: 2
"""
PREDICTOR = "class PythonPredictor:\n  def predict(self, payload): return 'taken'"


@pytest.fixture(scope="module")
def server(tmp_path_factory, engine):
    files = {"cortex.yaml": SPEC, "predictor.py": PREDICTOR}
    with shared_server(tmp_path_factory, files, "--engine", engine, grpc=False) as server:
        yield server


def npy(count):
    np.save(file := io.BytesIO(), np.zeros((count, 1), bool))
    return {"data": file.getvalue(), "headers": {"Content-Type": "application/x-npy"}}


def inflating(size):
    return {"data": gzip.compress(b"1".ljust(size)), "headers": {"Content-Encoding": "gzip"}}


@pytest.mark.parametrize(
    ("key", "status", "request_of", "most"),
    [
        ("max_body_size", 413, lambda n: {"data": b"1".ljust(n)}, 4096),
        ("max_body_size", 413, inflating, 4096),
        ("max_json_depth", 400, lambda n: {"data": "[" * n + '"[[{"' + "]" * n}, 3),
        ("max_tensor_elements", 413, lambda n: {"json": {"x": [[0]] * (n - 1), "y": ",,"}}, 6),
        ("max_tensor_elements", 413, npy, 6),
        ("max_json_objects", 413, lambda n: {"json": [{"a": "[{"}] * 3 + [{}] * (n - 10)}, 11),
        ("max_uploads", 413, lambda n: {"files": [("f", b"x")] * n, "data": {"a": "1"}}, 2),
    ],
)
def test_limit_is_exact_and_named(server, key, status, request_of, most):
    assert server.post(**request_of(most)).json() == "taken"
    response = server.post(**request_of(most + 1))
    assert (response.status_code, f"limits.{key}" in response.text) == (status, True)


def test_header_limit_also_bounds_chunk_sizes_and_trailers(server):
    assert server.post(json=1, headers={"X-Long": "x" * 700}).status_code == 200
    response = server.post(json=1, headers={"X-Long": "x" * 1024})
    assert (response.status_code, "max_header_size" in response.text) == (431, True)
    with server.connect() as connection:
        line = b"1;" + b"x" * 2000
        connection.sendall(b"POST / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + line)
        assert "max_header_size" in reply_on(connection).text


def test_continue_is_sent_only_for_a_body_that_is_wanted(server):
    with server.connect() as connection:
        connection.sendall(b"POST / HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n")
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(b"1")
        assert reply_on(connection).text == '"taken"'


def test_pipelined_replies_keep_their_order_whoever_makes_them(server):
    hidden = b"GET /hidden HTTP/1.1\r\n\r\n"
    refused = b"POST / HTTP/1.1\r\nOrigin: null\r\nContent-Length: %d\r\n\r\n" % len(hidden)
    requests = [
        b"POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\n1\r\n",
        b"GET /metrics HTTP/1.1\r\n\r\n",
        refused + hidden,
        b"HEAD /healthz HTTP/1.1\r\n\r\n",
        b"PUT / HTTP/1.1\r\nConnection: close\r\n\r\n",
    ]
    with server.connect() as connection:
        connection.sendall(b"".join(requests))
        replies = connection.makefile("rb").read()
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"200", b"200", b"403", b"200", b"405"]


STARTS = [b"POST /predict HTTP/1.1", b"POST //predict/ HTTP/1.0", b"GET http://[ HTTP/1.1", b"\xff"]
STARTS += [b"GET /metrics HTTP/1.1", b"HEAD /readyz HTTP/9.9", b"POST /\xe9%ff%0a?%zz HTTP/1.1"]
HEADERS = [b"Content-Length: " + size for size in (b"0", b"3", b"9", b"-1", b"9" * 30)]
HEADERS += [b"Transfer-Encoding: " + name for name in (b"chunked", b"gzip")]
HEADERS += [b"Expect: 100-continue", b"Content-Encoding: gzip", b"Host: \xff", b"Origin: \xe9"]
HEADERS += [b"Content-Type: multipart/form-data; boundary=\xff", b"Accept: */;q=x", b" a", b"a_b:"]
BODIES = [b"[1]", b"3\r\n[1]\r\n", b"0\r\n\r\n", b"\r\n", b"ffffffffffffffffff\r\n", b"\0"]


@settings(max_examples=500)
@given(
    st.sampled_from(STARTS),
    st.lists(st.sampled_from(HEADERS), max_size=3),
    st.lists(st.sampled_from(BODIES), max_size=4),
)
def test_no_bytes_give_a_500_or_a_hang(server, start, headers, body):
    with server.connect() as connection:
        connection.sendall(b"\r\n".join([start, *headers, b"", b"".join(body)]))
        connection.shutdown(1)
        replies = connection.makefile("rb").read()
    assert b" 500 " not in replies.partition(b"\r\n")[0]
    text = replies.partition(b"\r\n\r\n")[2].decode()
    if re.match(rb"HTTP/1.. 4", replies) and not start.startswith(b"HEAD"):
        assert json.JSONDecoder().raw_decode(text)[0]["error"]
    server.until("cortex_requests_in_flight", 0)
    assert "ERROR" not in server.log
