"""A generator's chunks as server-sent events or JSON lines."""

from collections.abc import Generator
from functools import lru_cache

from werkzeug.datastructures import MIMEAccept
from werkzeug.http import parse_accept_header

from cortex.lib.errors import HTTPError
from cortex.lib.tensor.json_codec import write_json
from cortex.serve.protocols.http import error_reply
from cortex.serve.request import Reply

_EVENTS = "text/event-stream"
_TYPES = ["application/x-ndjson", "application/jsonl", _EVENTS]
# The second keeps nginx from holding chunks back.
_HEADERS = (("Cache-Control", "no-cache"), ("X-Accel-Buffering", "no"))


@lru_cache(maxsize=64)
def _media_type(accept: str) -> str:
    return parse_accept_header(accept, MIMEAccept).best_match(_TYPES, _TYPES[0])


def write_chunk(accept: str, value: object) -> bytes:
    """JSON has no line break in it, so no value can end its event or forge another."""
    return (b"data: %s\n\n" if _media_type(accept) == _EVENTS else b"%s\n") % write_json(value)


def stream_reply(accept: str, chunks: Generator[bytes]) -> Reply:
    kind = _media_type(accept)
    label = f"{kind}; charset=utf-8" if kind == _EVENTS else kind
    return Reply(200, b"", label, list(_HEADERS), _with_failure(kind, chunks))


def _with_failure(kind: str, chunks: Generator[bytes]) -> Generator[bytes]:
    try:
        yield from chunks
    except HTTPError as error:
        layout = b"event: error\ndata: %s\n\n" if kind == _EVENTS else b"%s\n"
        yield layout % error_reply(error).body
        raise
