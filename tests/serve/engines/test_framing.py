"""However a connection's bytes are cut up, both engines read the same requests from them."""

from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.serve.engines.fast import FastEngine
from cortex.serve.engines.framing import RequestReader
from cortex.serve.engines.waitress import WaitressEngine

LIMITS = SimpleNamespace(max_connections=1, max_header_size=1000, max_body_size=999, idle_timeout=1)
SPEC = SimpleNamespace(limits=LIMITS, predictor=SimpleNamespace(config={}))
DISPATCHER = SimpleNamespace(limits=LIMITS, conclude=None)
ENGINES = {"waitress": WaitressEngine(SPEC, DISPATCHER, None, 0), "fast": FastEngine(DISPATCHER)}

TARGETS = {
    "/predict": ("/predict", ""),
    "//a%20b%C3%A9/?x=%20&y": ("/a b\xc3\xa9/", "x=%20&y"),
    "http://localhost:1/v2?a#b": ("/v2", "a"),
}
PIECES = st.sampled_from(
    [b"\r\n", b"\r\n\r\n", b"0\r\n\r\n", b"GET / HTTP/1.1", b"\xff", b"x" * 40]
)
REQUESTS = st.tuples(
    st.sampled_from(sorted(TARGETS)),
    st.text("ab ,:\xe9", max_size=5),
    st.lists(PIECES, max_size=4),
    st.sampled_from(["length", "length and a blank line", "chunks", "chunks and a trailer"]),
)


def written(target, value, pieces, framing):
    head = f"POST {target} HTTP/1.1\r\nX-One: {value}\r\nx-one: z\r\nX_Two:2\r\n".encode("latin-1")
    if framing.startswith("length"):
        body, blank = b"".join(pieces), b"\r\n" * ("blank line" in framing)
        return head + b"Content-Length: %d\r\n\r\n" % len(body) + body + blank
    chunks = b"".join(b"%x;a=b\r\n%s\r\n" % (len(each), each) for each in pieces)
    trailer = b"X-One: late\r\n" * ("trailer" in framing)
    return head + b"Transfer-Encoding: Chunked\r\n\r\n" + chunks + b"0\r\n" + trailer + b"\r\n"


@pytest.mark.parametrize("name", ENGINES)
@given(st.lists(REQUESTS, min_size=1, max_size=4), st.data())
def test_requests_come_out_as_they_were_sent(name, requests, data):
    stream = b"".join(written(*each) for each in requests)
    cuts = data.draw(st.sets(st.integers(0, len(stream)), max_size=30))
    reader, head, read = RequestReader(ENGINES[name].parse_head, 1000), None, []
    for start, end in pairwise(sorted({0, len(stream), *cuts})):
        reader.feed(stream[start:end])
        while head or (reader.unread and (head := reader.read_head())):
            if (body := reader.read_body(head)) is None:
                break
            headers = head.headers["x-one"], head.headers["x_two"]
            read.append((head.path, head.query_string, *headers, body))
            head = None
    assert read == [
        (*TARGETS[target], f"{value.strip(' ')}, z", "2", b"".join(pieces))
        for target, value, pieces, _ in requests
    ]
