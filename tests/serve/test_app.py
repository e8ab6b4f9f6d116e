import gc
import gzip
import io

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from cortex.core.http import HttpRequest
from tests.support import models
from tests.support.process import eventually

TYPES = [
    "",
    "application/json",
    "application/x-npy",
    "application/x-www-form-urlencoded",
    "multipart/form-data; boundary=b",
    "text/plain; charset=utf-16",
]
PIECES = [
    b"[",
    b"]",
    b"{",
    b"}",
    b'"x":',
    b"1",
    b",",
    b"null",
    b"x=",
    b"\xff",
    b"--b",
    b"--",
    b"\r\n",
    b"Content-Disposition: form-data",
    b'; name="x"',
    b"; filename=f",
]


def test_no_body_gives_a_500(model_app):
    client = model_app(models.identity(shape=["N"]))

    @given(st.sampled_from(TYPES), st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join))
    def check(content_type, body):
        response = client.post("/predict", data=body, content_type=content_type)
        assert (response.status_code, next(iter(response.json))) in [(200, "y"), (400, "error")]

    check()


def test_no_damage_to_a_body_gives_a_500(model_app):
    client = model_app(models.identity(shape=["N"]), top="limits: {max_json_depth: 4}")
    np.save(npy := io.BytesIO(), np.float32([1, 2]))
    form = b'--b\r\nContent-Disposition: form-data; name="x"; filename="f"\r\n\r\n1\r\n--b--\r\n'
    text = '{"x": [1.5, "2"], "y": "\\""}'
    bodies = [
        ("application/x-npy", npy.getvalue()),
        ("multipart/form-data; boundary=b", form),
        *(("application/json", text.encode(encoding)) for encoding in ("utf-8", "utf-16")),
    ]

    @settings(max_examples=600)
    @given(st.sampled_from(bodies), st.sampled_from(["", "before", "after"]), st.data())
    def check(sample, zipping, data):
        body = gzip.compress(sample[1], mtime=0) if zipping == "before" else sample[1]
        at = data.draw(st.integers(0, len(body)))
        body = body[:at] + data.draw(st.binary(max_size=3)) + body[at + 1 :]
        response = client.post(
            "/predict",
            data=gzip.compress(body) if zipping == "after" else body,
            headers={"Content-Type": sample[0], "Content-Encoding": "gzip" if zipping else ""},
        )
        assert (response.status_code, next(iter(response.json))) in [(200, "y"), (400, "error")]

    check()


def test_debug_can_be_turned_off(model_app):
    for setting, shown in (("true", True), ("false", False)):
        response = model_app(models.times(2), top=f"debug: {setting}").post(
            "/predict?debug=true", json=[1]
        )
        assert ("Server-Timing" in response.headers) == shown


def test_no_cors_unless_configured(model_app):
    response = model_app(models.times(2)).options(
        "/predict", headers={"Origin": "https://app.example"}
    )
    assert "Access-Control-Allow-Origin" not in response.headers


def test_readiness_follows_the_api(model_app):
    client = model_app(models.times(2))
    client.api.ready = False
    assert [client.get(probe).status_code for probe in ("/healthz", "/readyz")] == [200, 503]


def test_request_is_freed_without_waiting_for_the_collector(model_app):
    client = model_app(models.times(2))
    gc.collect()
    gc.disable()
    try:
        for payload in ([1], ["bad"]):
            client.post("/predict", json=payload, headers={"X-Request-Id": "freed"})
        eventually(
            lambda: not any(type(x) is HttpRequest and x.id == "freed" for x in gc.get_objects())
        )
    finally:
        gc.enable()
