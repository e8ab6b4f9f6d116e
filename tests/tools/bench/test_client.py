from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cortex.tools.bench.client import MAX_HEAD_BYTES, MalformedReply, ReplyParser

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"
chunks = st.lists(st.binary(min_size=1) | st.sampled_from([b"\r\n", b"0\r\n\r\n", OK]), max_size=5)


@given(
    chunks=chunks,
    framing=st.sampled_from(["length", "chunked", "close"]),
    status=st.sampled_from([200, 400, 503]),
    interim=st.sampled_from([b"", b"HTTP/1.1 100 Continue\r\n\r\n"]),
    trailer=st.sampled_from([b"", b"Digest: x\r\n"]),
    closing=st.booleans(),
    keep=st.integers(0, 100),
    data=st.data(),
)
def test_any_split_gives_the_same_reply(
    chunks, framing, status, interim, trailer, closing, keep, data
):
    body = b"".join(chunks)
    framed = b"".join(b"%X;a=b\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
    wire = interim + b"HTTP/1.1 %d Why\r\nX-Content-Length: 7\r\n" % status
    wire += b"Connection: Close\r\n" * closing
    wire += {
        "length": b"content-LENGTH:  %d\r\n\r\n%s" % (len(body), body),
        "chunked": b"Transfer-Encoding: chunked\r\n\r\n%s0\r\n%s\r\n" % (framed, trailer),
        "close": b"\r\n" + body,
    }[framing]
    cuts = sorted(data.draw(st.sets(st.integers(1, len(wire) - 1))))

    parser = ReplyParser(keep)
    whole = [parser.feed(wire[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]

    assert whole == [False] * len(cuts) + [framing != "close"]
    assert (parser.status, parser.body) == (status, body[:keep])
    assert parser.ends_at_close() == (framing == "close")
    assert parser.reusable == (framing != "close" and not closing)


@given(st.sampled_from([b"", OK, CHUNKED, OK + b"Content-Length:"]), chunks)
def test_noise_raises_nothing_but_malformed_reply(start, noise):
    parser = ReplyParser()
    with suppress(MalformedReply):
        for piece in (start, *noise, b"\r\n\r\n"):
            parser.feed(piece)


@pytest.mark.parametrize(
    ("wire", "reusable"),
    [
        (b"HTTP/1.1 204\r\n\r\n", True),
        (b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n", False),
        (b"HTTP/1.0 200 OK\r\nConnection: Keep-Alive\r\nContent-Length: 0\r\n\r\n", True),
        (OK + b"Content-Length: 1\r\n\r\nab", False),
    ],
)
def test_whether_the_connection_can_be_used_again(wire, reusable):
    parser = ReplyParser()
    assert parser.feed(wire)
    assert parser.reusable == reusable


@pytest.mark.parametrize(
    "wire",
    [
        b"SSH-2.0",
        OK + b"Content-Length: -1\r\n\r\n",
        OK + b"x" * MAX_HEAD_BYTES,
        CHUNKED + b"-1\r\n",
        CHUNKED + b"1\r\nab\r\n",
    ],
    ids=range(5),
)
def test_malformed_replies_are_refused(wire):
    with pytest.raises(MalformedReply):
        ReplyParser().feed(wire)
