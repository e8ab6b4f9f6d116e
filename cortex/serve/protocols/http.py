"""The parts of HTTP that engines and protocols share: errors, ids, queries and encodings."""

import gzip
import io
import os
import random
import re
import zlib
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote_to_bytes

from msgspec import json

from cortex.lib.errors import (
    HTTPError,
    InputError,
    TooLarge,
    Unauthorised,
    Unavailable,
    UnsupportedBody,
)
from cortex.lib.multi_values import NO_VALUES, MultiValues
from cortex.lib.wording import quote
from cortex.serve.request import JSON, HttpRequest, Reply

MAX_FIELDS = 1000

_PIECE = re.compile(r".{1,65536}[^%]*", re.DOTALL)  # it ends only before an escape
_REQUEST_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:=-]{0,127}")
# These describe the connection, which is the engine's business.
HOP_BY_HOP = frozenset(
    [
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "te",
        "trailer",
        "trailers",
        "transfer-encoding",
        "upgrade",
    ]
)
_HEADER = re.compile(r"[A-Za-z0-9_.-]{1,200}:[ -~]{0,4000}")
_OUR_HEADERS = re.compile(
    "|".join(
        [*HOP_BY_HOP, "content-.*", "grpc-.*", ".*-bin", "inference-header-.*", "x-request-id"]
    )
)
# Our own generator: user code may seed the shared one, and os.urandom gives up the GIL.
_random = random.Random()
os.register_at_fork(after_in_child=_random.seed)
_REASONS = {status.value: status.phrase for status in HTTPStatus}


def status_line(status: int) -> str:
    return f"{status} {_REASONS.get(status, 'Error')}"


def error_reply(error: HTTPError) -> Reply:
    return Reply(error.status, json.encode(error_body(error)), JSON, error_headers(error))


def refusal(error: HTTPError, http: HttpRequest) -> Reply:
    """Return an error's reply in the form of the request's protocol."""
    return (http.route.refusal or error_reply)(error)


def error_body(error: HTTPError) -> dict[str, object]:
    return {"error": error.message.encode(errors="replace").decode()}


def error_headers(error: HTTPError) -> list[tuple[str, str]]:
    if isinstance(error, Unavailable):
        return [("Retry-After", "1")]
    return [("WWW-Authenticate", "Bearer")] if isinstance(error, Unauthorised) else []


def probe_reply(problem: str | None) -> Reply:
    return error_reply(Unavailable(problem)) if problem else Reply(200, b'{"ok":true}')


def request_id(given: str | None) -> str:
    """The caller's id if it is safe in a header, a log line and a file name; else a new one."""
    return given if given and _REQUEST_ID.fullmatch(given) else _random.randbytes(16).hex()


def new_uuid() -> str:
    """Version 4, in a fifth of the time that the standard library takes."""
    text = f"{_random.getrandbits(128):032x}"
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-a{text[17:20]}-{text[20:]}"


def sendable(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """Those of a predictor's that are well formed, and say nothing of the body or connection."""
    return [
        (name, value)
        for name, value in headers.items()
        if ":" not in name
        and _HEADER.fullmatch(f"{name}:{value}")
        and not _OUR_HEADERS.fullmatch(name.lower())
    ]


def parse_fields(text: str, errors: str = "replace") -> MultiValues[str]:
    """A query string or a URL-encoded form."""
    if not text:
        return NO_VALUES
    if text.count("&") >= MAX_FIELDS:
        raise TooLarge(f"a query or form has at most {MAX_FIELDS} fields")
    fields = (each.partition("=") for each in text.replace("+", " ").split("&") if each)
    return MultiValues((_unquote(key, errors), _unquote(x, errors)) for key, _, x in fields)


def _unquote(text: str, errors: str) -> str:
    """Undo percent escapes a piece at a time: urllib takes some 200 bytes of memory for each."""
    if "%" not in text:
        return text
    pieces = (unquote_to_bytes(piece[0]) for piece in _PIECE.finditer(text))
    return b"".join(pieces).decode(errors=errors)


def body_too_large(limit: int) -> TooLarge:
    return TooLarge(f"the body is over the limit of {limit} bytes (limits.max_body_size)")


def headers_too_large(limit: int) -> HTTPError:
    return HTTPError(431, f"the headers are over {limit} bytes (limits.max_header_size)")


def unknown_transfer_encoding() -> HTTPError:
    """Return the error for a body that is sent in any encoding but chunks."""
    return HTTPError(501, "not implemented: the only Transfer-Encoding is chunked")


def headers_of_environ(environ: Mapping[str, Any]) -> dict[str, str]:
    """Return the headers in a WSGI environ, by their names in lower case."""
    return {
        key.removeprefix("HTTP_").replace("_", "-").lower(): value
        for key, value in environ.items()
        if key.startswith("HTTP_") or key in ("CONTENT_TYPE", "CONTENT_LENGTH")
    }


def inflate(data: bytes, encoding: str, limit: int) -> bytes:
    """Undo a Content-Encoding, never holding more than `limit` bytes."""
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return data
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise UnsupportedBody(
            f"Content-Encoding {quote(encoding)} is not read; use gzip, deflate or none"
        )
    try:
        if encoding == "deflate":
            inflated = (stream := zlib.decompressobj()).decompress(data, limit + 1)
            if len(inflated) <= limit and (not stream.eof or stream.unused_data):
                raise EOFError
        else:
            inflated = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
    except (OSError, EOFError, zlib.error):
        name = encoding.removeprefix("x-")
        problem = f"Content-Encoding is {name}, but the body is not whole {name} data"
        raise InputError(problem) from None
    if len(inflated) > limit:
        raise body_too_large(limit)
    return inflated
