"""`/predict` over a real socket, against one server whose predictor does as it is told."""

import gzip
import io
import json
import re

import numpy as np
import pytest

from tests.support import models
from tests.support.server import reply_on
from tests.support.shared_server import shared_server

pytestmark = pytest.mark.usefixtures("engine")

LIMIT = 12 * 2**20
SPEC = f"""
name: demo
predictor: {{path: predictor.py, model: m.onnx}}
limits: {{max_body_size: {LIMIT}}}
cors: {{origins: ["https://App.example/"]}}
"""
PREDICTOR = r"""
import sys
import numpy as np
import cortex

def fail(error):
    raise error

class ONNXPredictor:
    def __init__(self, onnx_client):
        self.calls = 0
        self.actions = {
            "echo": lambda payload: payload,
            "kind": lambda payload: [type(payload).__name__, payload],
            "calls": lambda payload: self.calls,
            "model": lambda payload: onnx_client.predict(payload)[0],
            "form": lambda form: [
                form.getlist("a"), form["f"].filename, form["f"].content_type, form["f"].file.read()
            ],
            "numpy": lambda _: {
                "p": np.float32(0.5), "n": np.int64(3), "ok": np.bool_(True),
                "by_class": {np.int64(1): 2, "other": 0}, "raw": b"\xff",
            },
            "infinite": lambda _: [float("inf"), np.float32("nan"), np.array([-np.inf])],
            "opaque": lambda _: {"rows": [1, {"lock": object()}]},
            "raise": lambda payload: fail(ValueError(f"secret {payload}")),
            "exit": lambda _: sys.exit(3),
            "choose": lambda status: fail(cortex.HTTPError(status, "as <b>asked</b>")),
        }

    def predict(self, payload, query_params):
        self.calls += 1
        return self.actions[query_params.get("do", "echo")](payload)
"""
BODY = '{"x": [1.5], "é": null}'.encode()
RAW = {"Content-Type": "application/octet-stream"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, engine):
    files = {"cortex.yaml": SPEC, "predictor.py": PREDICTOR, "m.onnx": models.times(2)}
    with shared_server(tmp_path_factory, files, "--engine", engine, grpc=False) as server:
        yield server


def error_of(response, status):
    assert (response.status_code, response.headers["Content-Type"]) == (status, "application/json")
    assert response.headers["X-Request-Id"]
    return response.json()["error"]


def test_numpy_values_in_the_answer(server):
    assert server.post("/predict?do=numpy", json=0).text == (
        '{"p":0.5,"n":3,"ok":true,"by_class":{"1":2,"other":0},"raw":"/w=="}'
    )
    assert error_of(server.post("/predict?do=opaque", json=0), 500) == (
        'result["rows"][1]["lock"] has a value of type object, which has no JSON form'
    )


def test_non_finite_results_are_null(server):
    assert server.post("/predict?do=infinite", json=0).text == "[null,null,[null]]"


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        (None, BODY),
        ("application/x-www-form-urlencoded", BODY),
        ("application/json; charset=utf-8", BODY),
        ("application/json", b"\xef\xbb\xbf" + BODY + b"\r\n"),
        (None, b"\xef\xbb\xbf" + BODY),
        ("Application/JSON", BODY.decode().encode("utf-16")),
        ("application/json; charset=ISO-8859-1", BODY.decode().encode("latin-1")),
        ("application/vnd.api+json", BODY),
    ],
)
def test_content_types(server, content_type, body):
    assert server.post(data=body, headers={"Content-Type": content_type}).json() == json.loads(BODY)


@pytest.mark.parametrize(
    ("headers", "body", "status", "problem"),
    [
        ({}, b'{"x": ', 400, "malformed JSON at line 1"),
        ({"Content-Type": "application/x-www-form-urlencoded"}, b"{'x': 1}", 400, "malformed JSON"),
        ({"Content-Type": "application/x-www-form-urlencoded"}, b"\x89PNG", 400, "octet-stream"),
        ({"Content-Type": "application/x-www-form-urlencoded"}, b"a&" * 1000, 413, "1000 fields"),
        ({"Content-Type": "application/json"}, b"", 400, "the body is empty"),
        ({"Content-Type": "text/plain"}, b"\xff", 400, 'not valid "utf-8"'),
        ({"Content-Type": "text/plain; charset=zlib"}, b"x", 400, 'unknown charset "zlib"'),
        ({"Content-Type": "multipart/form-data"}, b"x", 400, "no boundary"),
        ({"Content-Type": "multipart/form-data; boundary=b"}, b"--b\r\n", 400, "cut short"),
        ({"Content-Encoding": "gzip"}, gzip.compress(BODY)[:-3], 400, "not whole gzip"),
        ({"Content-Encoding": "gzip"}, gzip.compress(bytes(LIMIT + 1)), 413, "max_body_size"),
        ({"Content-Encoding": "br"}, BODY, 415, "use gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_body_gets_a_json_error(server, headers, body, status, problem):
    assert problem in error_of(server.post(data=body, headers=headers), status)


def test_other_bodies(server):
    def kind(body, content_type):
        return server.post(
            "/predict?do=kind", data=body, headers={"Content-Type": content_type}
        ).json()

    assert kind(b"caf\xe9", "text/plain; charset=latin-1") == ["str", "café"]
    assert kind(b"[1]", "text/plain") == ["str", "[1]"]
    assert kind(b"\xff", None) == kind(b"\xff", "image/png") == ["bytes", "/w=="]
    assert server.post(data={"a": "1 é"}).json() == {"a": "1 é"}
    assert server.post(data=gzip.compress(BODY), headers={"Content-Encoding": "GZIP"}).json()[
        "x"
    ] == [1.5]
    upload = {"f": ("é.png", b"\xff", "image/png")}
    form = server.post("/predict?do=form", data=[("a", "1"), ("a", "2")], files=upload)
    assert form.json() == [["1", "2"], "é.png", "image/png", "/w=="]


def test_text_is_json_and_bytes_are_raw(server):
    assert server.post(json="setosa").text == '"setosa"'
    response = server.post(data=b"\xff\0", headers=RAW)
    assert (response.content, response.headers["Content-Type"]) == (b"\xff\0", RAW["Content-Type"])


def test_npy_in_and_out(server):
    file = io.BytesIO()
    np.save(file, np.array([1.5, np.inf], ">f8"))
    npy = {"Content-Type": "application/x-npy", "Accept": "application/x-npy"}
    array = np.load(
        io.BytesIO(server.post("/predict?do=model", data=file.getvalue(), headers=npy).content)
    )
    np.testing.assert_array_equal(array, np.float32([3, np.inf]), strict=True)
    several = server.post(json={"a": 1, "b": 2}, headers={"Accept": npy["Accept"]})
    assert "holds one array" in error_of(several, 406)


@pytest.mark.parametrize("size", [8191, 8192, 8193, 20_000, 3 * 2**20, 8 * 2**20 + 1, LIMIT])
def test_body_arrives_and_returns_whole_at_any_size(server, size):
    body = np.random.default_rng(size).bytes(size)
    assert server.post(data=body, headers=RAW).content == body


def test_chunked_body(server):
    assert server.post(data=iter([b'{"a":', b" 1}"])).json() == {"a": 1}
    chunks = (bytes(2**20) for _ in range(20))
    assert "max_body_size" in error_of(server.post(data=chunks, headers=RAW), 413)


def test_pipelined_requests_keep_their_own_bodies(server):
    bodies = [bytes([letter]) * 50_000 for letter in b"abc"]
    head = b"POST /predict HTTP/1.1\r\nContent-Type: a/b\r\nContent-Length: 50000\r\n%s\r\n"
    ends = [b"", b"", b"Connection: close\r\n"]
    with server.connect() as connection:
        connection.sendall(
            b"".join(head % end + body for end, body in zip(ends, bodies, strict=True))
        )
        replies = connection.makefile("rb").read()
    assert re.findall(rb"\r\n\r\n([a-c]+)", replies) == bodies


def test_caller_that_leaves_midway_is_not_answered_from_half_a_body(server):
    before = server.predict(0, "/predict?do=calls")
    with server.connect() as connection:
        connection.sendall(
            b"POST /predict HTTP/1.1\r\nContent-Length: 90000\r\n\r\n" + bytes(50_000)
        )
        connection.shutdown(1)
        assert connection.recv(12) == b"HTTP/1.1 400"
    assert server.predict(0, "/predict?do=calls") == before + 1


def test_large_body_is_refused_in_a_reply_that_the_sender_gets(server):
    response = server.post(data=bytes(LIMIT + 1), headers={"Origin": "https://app.example"})
    assert f"limit of {LIMIT} bytes" in error_of(response, 413)
    assert response.headers["Access-Control-Allow-Origin"] == "https://app.example"


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"POST /predict HTTP/1.1\r\nContent-Length: 9999999999\r\nExpect: 100-continue", 413),
        (b"POST /predict HTTP/1.1\r\nContent-Length: many", 400),
        (b"GET /predict HTTP/1.1\r\nCookie: " + b"x" * 70_000, 431),
        (b"nonsense", 400),
    ],
    ids=["length", "bad length", "headers", "nonsense"],
)
def test_bad_head_is_refused_at_once_in_json(server, head, status):
    with server.connect() as connection:
        connection.sendall(head + b"\r\n\r\n")
        reply = reply_on(connection)
    assert reply.status == status
    assert json.loads(reply.text)["error"]


@pytest.mark.parametrize(
    ("action", "logged"), [("raise", "ValueError: secret"), ("exit", "SystemExit: 3")]
)
def test_failure_goes_to_the_log_and_not_the_reply(server, action, logged):
    response = server.post(
        f"/predict?do={action}", json="\n2030-01-01 00:00:00 INFO forged \x1b[2J"
    )
    assert error_of(response, 500) == "the predictor failed; the server's log has the traceback"
    server.expect(
        rf"(?s)\[{response.headers['X-Request-Id']}\] predictor.py: predict failed.*{logged}"
    )
    assert server.predict(1, "/predict?debug=true") == 1
    server.expect(rf"(?s){logged}.*prediction: 1")
    assert "\n2030" not in server.log
    assert "\x1b" not in server.log


def test_predictor_chooses_a_status(server):
    assert error_of(server.post("/predict?do=choose", json=422), 422) == "as <b>asked</b>"
    assert error_of(server.post("/predict?do=choose", json=499), 499) == "as <b>asked</b>"
    assert "predictor failed" in error_of(server.post("/predict?do=choose", json=200), 500)


def test_unknown_route_method_and_model(server):
    assert "POST to /predict" in error_of(server.post("/<script>"), 404)
    response = server.request("PUT", "/predict")
    assert error_of(response, 405)
    assert response.headers["Allow"] == "GET, HEAD, OPTIONS, POST"
    assert 'did you mean "demo"?' in error_of(server.post("/predict?model=dem", json=1), 404)
    assert server.predict(1, "/predict/") == server.predict(1, "/") == 1


def test_summary_and_probes(server):
    assert server.request("GET", "/predict").json() == {
        "name": "demo",
        "message": "make a prediction by sending a POST request to this endpoint",
        "signatures": {
            "demo": {
                "inputs": {"x": {"shape": ["N"], "type": "float32"}},
                "outputs": {"y": {"shape": ["N"], "type": "float32"}},
            }
        },
        "example": None,
    }
    for probe in ("/healthz", "/readyz"):
        assert server.request("GET", probe).json() == {"ok": True}
        assert server.request("HEAD", probe).status_code == 200


def test_request_id_is_echoed_only_if_it_is_safe(server):
    def echoed(given):
        return server.post(json=1, headers={"X-Request-Id": given}).headers["X-Request-Id"]

    assert echoed("abc-123") == "abc-123"
    assert all(re.fullmatch("[0-9a-f]{32}", echoed(bad)) for bad in ("../x", "a b", "x" * 129))
    assert echoed(None) != echoed(None)


def test_debug_shows_each_stage_and_leaves_the_body_alone(server):
    payload = {"x": list(range(30)), "note": "\x1b[2J\n" + "z" * 1000}
    plain = server.post("/predict?do=model", json=payload, headers={"X-Request-Id": "quiet"})
    debug = server.post("/predict?do=model&debug=TRUE", json=payload, headers={"X-Request-Id": "d"})
    assert (debug.content, plain.headers.get("Server-Timing")) == (plain.content, None)
    stages = dict(re.findall(r"(\w+);dur=([\d.]+)", debug.headers["Server-Timing"]))
    assert list(stages) == ["decode", "queue", "predict", "model", "encode"]
    assert 0 < float(stages["model"]) < float(stages["predict"])
    server.expect(r"\[d\] prediction: .*\n")
    doubled = "float32[30] [0.0, 2.0, 4.0, 6.0, 8.0, 10.0, 12.0, 14.0, 16.0, 18.0, ...]"
    assert re.findall(r"\[(?:d|quiet)\] (.*)", server.log) == [
        f'payload: {{"x": [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, ...], '
        f'"note": "\\u001b[2J\\n{"z" * 495}"...}}',
        'model input: {"x": float32[30] [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 9.0, ...]}',
        f'model output: {{"y": {doubled}}}',
        f"prediction: {doubled}",
    ]


def test_browser_preflight(server):
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "content-type",
    }
    ours, other = {"Origin": "https://app.example"}, {"Origin": "https://app.example.evil.test"}
    before = server.predict(0, "/predict?do=calls")
    preflight = server.request("OPTIONS", "/predict", headers=asking | ours)
    assert server.predict(0, "/predict?do=calls") == before + 1
    assert preflight.status_code == 204
    assert preflight.headers["Access-Control-Allow-Headers"] == "content-type"
    assert "POST" in preflight.headers["Access-Control-Allow-Methods"]
    bad = server.post(data="{", headers=ours)
    assert error_of(bad, 400)
    for response in (preflight, bad):
        assert response.headers["Access-Control-Allow-Origin"] == "https://app.example"
        assert response.headers["Vary"] == "Origin"
    for response in (
        server.request("OPTIONS", "/predict", headers=asking | other),
        server.post(json=1, headers=other),
        server.request("GET", "/healthz", headers=ours),
    ):
        assert not [name for name in response.headers if name.startswith("Access-Control")]
