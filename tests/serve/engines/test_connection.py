"""What callers do with a connection, under both engines."""

import json
import re

import pytest

from tests.support.server import reply_on
from tests.support.shared_server import shared_server

pytestmark = pytest.mark.usefixtures("engine")

PREDICTOR = """
    class PythonPredictor:
        def predict(self, payload, headers, query_params):
            if payload in ("query", "length"):
                return query_params.get("a") or headers["content-length"]
            if payload == "stream":
                return (each for each in (1, 2))
            return [payload, headers.get("X-Name")]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory, engine):
    files = {"cortex.yaml": "predictor: {path: predictor.py}", "predictor.py": PREDICTOR}
    with shared_server(tmp_path_factory, files, "--engine", engine, grpc=False) as server:
        yield server


def post(body, headers=b"", version=b"1.1"):
    head = b"POST /predict HTTP/%s\r\n%sContent-Length: %d\r\n\r\n" % (version, headers, len(body))
    return head + body


def test_requests_with_the_same_head_keep_their_own_bodies_and_ids(server):
    with server.connect() as connection:
        connection.sendall(b"".join(post(b"%d" % n) for n in range(1000, 2000)))
        connection.shutdown(1)
        replies = connection.makefile("rb").read()
    assert re.findall(rb"\[(\d+),null]", replies) == [b"%d" % n for n in range(1000, 2000)]
    assert len(set(re.findall(rb"X-Request-Id: (\w+)", replies))) == 1000


def test_offer_of_http_2_is_ignored_and_the_body_is_read(server):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n"
    with server.connect() as connection:
        for number in (1, 2):
            connection.sendall(post(b"%d" % number, offer))
            assert json.loads(reply_on(connection).text) == [number, None]


def test_header_beyond_ascii_is_read_as_latin_1(server):
    assert server.post(json=1, headers={"X-Name": b"zo\xe9"}).json() == [1, "zoé"]


def test_http_1_0_keeps_its_connection_only_if_it_asks(server):
    with server.connect() as connection:
        connection.sendall(post(b"1", b"Connection: Keep-Alive\r\n", b"1.0"))
        assert reply_on(connection).getheader("Connection").lower() == "keep-alive"
        connection.sendall(post(b'"stream"', version=b"1.0"))
        assert connection.makefile("rb").read().endswith(b"\r\n\r\n1\n2\n")


def test_late_body_of_a_refused_request_is_skipped(server):
    refused = post(post(b"1"), b"Origin: null\r\n")
    with server.connect() as connection:
        connection.sendall(refused[:-20])
        assert reply_on(connection).status == 403
        connection.sendall(refused[-20:] + post(b"2"))
        assert json.loads(reply_on(connection).text) == [2, None]


@pytest.mark.parametrize(
    "head",
    [
        b"Content-Length: 1\r\nContent-Length: 2",
        b"Content-Length: 1\n\nGET /healthz HTTP/1.1",
        b"Content-Length : 1",
        b"Content-Length: " + b"0" * 5000 + b"1",
        b"Content-Length: 1\r\nTransfer-Encoding: chunked",
        b"Transfer-Encoding: gzip, chunked",
    ],
    ids=range(6),
)
def test_head_whose_body_could_end_in_two_places_is_refused(server, head):
    with server.connect() as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\n" + head + b"\r\n\r\n1" + post(b"2"))
        reply = reply_on(connection)
        assert (reply.status in (400, 501), reply.will_close) == (True, True)


def test_query_may_be_sent_as_it_was_typed(server):
    with server.connect() as connection:
        connection.sendall(post(b'"query"').replace(b"/predict", "/predict?a=café%21".encode()))
        assert json.loads(reply_on(connection).text) == "café!"


def test_chunked_body_has_a_length_for_the_predictor(server):
    assert server.post(data=iter([b'"len', b'gth"'])).json() == "8"


def test_line_feeds_with_no_carriage_return_are_named_at_once(server):
    with server.connect() as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\nHost: localhost\n\n")
        assert "must end with CR LF" in reply_on(connection).text


def test_http_1_0_has_no_chunks(server):
    with server.connect() as connection:
        head = b"POST / HTTP/1.0\r\nConnection: keep-alive\r\nTransfer-Encoding: chunked\r\n\r\n"
        connection.sendall(head + post(b"2"))
        assert re.findall(rb"HTTP/1.. (\d+)", connection.makefile("rb").read()) == [b"400"]


def test_target_with_no_path_is_the_root(server):
    with server.connect() as connection:
        connection.sendall(post(b"1").replace(b"/predict", b"http://localhost"))
        assert json.loads(reply_on(connection).text) == [1, None]
    server.until("cortex_requests_in_flight", 0)


@pytest.mark.parametrize(
    "member",
    ["def __post_init__(self): wait()", "x: int = dataclasses.field(default_factory=wait)"],
    ids=["validator", "default"],
)
def test_slow_code_in_a_payload_holds_up_no_probe(scripted, serve, member):
    project = scripted()
    project.edit("def predict(self, payload)", "def predict(self, payload: Slow)")
    project.edit('        self.calls.append(payload.get("name"))', "        return 1")
    project.edit(
        "class PythonPredictor",
        "def wait(): os.path.exists('armed') and wait_for_latch('validator')\n"
        f"import dataclasses\n@dataclasses.dataclass\nclass Slow:\n    {member}\n"
        "class PythonPredictor",
    )
    server = serve(project)
    (project.folder / "armed").touch()
    connection = server.send({})
    server.expect("waiting for the latch: validator")
    assert server.status("/healthz") == 200
    project.open_latch()
    assert reply_on(connection).text == "1"
