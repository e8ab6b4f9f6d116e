"""Writes replies as HTTP/1.1, for the fast engine and for what Waitress answers without Flask."""

import time
from email.utils import formatdate
from functools import lru_cache

from cortex.core.http import Reply, status_line
from cortex.serve.engines.connection import Write
from cortex.serve.engines.framing import RequestHead

JOINED_BYTES = 64 * 1024  # a body up to this size is sent in one write with its headers


def http_date() -> str:
    """Return the value of the Date header."""
    return _date(int(time.time()))


def format_head(head: RequestHead, reply: Reply, server: str, closes: bool, framing: str) -> bytes:
    """Return a reply's status line and headers. `framing` is the header line for its length."""
    if reply.content_type is not None:
        text = _start(reply.status, reply.content_type, server, int(time.time())) + framing
    else:  # the predictor's own response, whose headers stand
        given, usual = dict(reply.headers), (("Date", http_date()), ("Server", server))
        lines = (f"{name}: {value}\r\n" for name, value in usual if name.lower() not in given)
        text = f"HTTP/1.1 {status_line(reply.status)}\r\n{''.join(lines)}{framing}"
    if closes or head.is_http_1_0:
        text += "Connection: close\r\n" if closes else "Connection: keep-alive\r\n"
    for name, value in reply.headers:
        text += f"{name}: {value}\r\n"
    return f"{text}\r\n".encode("latin-1")


def write_whole(head: RequestHead, reply: Reply, server: str, closes: bool, write: Write) -> None:
    """Write a reply that is not streamed."""
    body = reply.body
    if reply.status in (204, 304):
        write(format_head(head, reply, server, closes, ""))
        return
    start = format_head(head, reply, server, closes, f"Content-Length: {len(body)}\r\n")
    if head.method == "HEAD":
        write(start)
    elif len(body) <= JOINED_BYTES:
        write(start + body)
    else:
        write(start)
        write(body)


@lru_cache(maxsize=1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)


@lru_cache(maxsize=64)
def _start(status: int, content_type: str, server: str, second: int) -> str:
    text = f"HTTP/1.1 {status_line(status)}\r\nContent-Type: {content_type}\r\n"
    return f"{text}Date: {_date(second)}\r\n" + (f"Server: {server}\r\n" if server else "")
