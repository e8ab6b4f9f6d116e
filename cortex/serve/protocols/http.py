"""An HTTP request and reply as protocols see them, whichever engine carries them."""

import gzip
import io
import random
import re
import zlib
from collections.abc import Generator, Mapping
from urllib.parse import parse_qsl

from msgspec import Struct

from cortex.lib.errors import InputError, TooLarge, UnsupportedBody
from cortex.lib.multi_values import NO_VALUES, MultiValues
from cortex.lib.wording import quote

JSON = "application/json"
MAX_FIELDS = 1000

_REQUEST_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:=-]{0,127}")
# Our own generator: user code may seed the shared one, and os.urandom gives up the GIL.
_random = random.Random()


class HttpRequest(Struct):
    id: str
    headers: Mapping[str, str]
    query_string: str
    data: bytes


class Reply(Struct):
    status: int
    body: bytes
    content_type: str | None = JSON
    headers: list[tuple[str, str]] = []
    rest: Generator[bytes] | None = None  # of a body that is streamed; may raise HTTPError


def request_id(given: str | None) -> str:
    """The caller's id if it is safe in a header, a log line and a file name; else a new one."""
    return given if given and _REQUEST_ID.fullmatch(given) else f"{_random.getrandbits(128):032x}"


def parse_fields(text: str, errors: str = "replace") -> MultiValues[str]:
    """A query string or a URL-encoded form."""
    if not text:
        return NO_VALUES
    if text.count("&") >= MAX_FIELDS:
        raise TooLarge(f"a query or form has at most {MAX_FIELDS} fields")
    return MultiValues(parse_qsl(text, keep_blank_values=True, errors=errors))


def body_too_large(limit: int) -> TooLarge:
    return TooLarge(f"the body is over the limit of {limit} bytes (limits.max_body_size)")


def inflate(data: bytes, encoding: str, limit: int) -> bytes:
    """Undo a Content-Encoding, never holding more than `limit` bytes."""
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return data
    if encoding not in ("gzip", "x-gzip"):
        raise UnsupportedBody(f"Content-Encoding {quote(encoding)} is not read; use gzip or none")
    try:
        inflated = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit + 1)
    except (OSError, EOFError, zlib.error):
        raise InputError("Content-Encoding is gzip, but the body is not whole gzip data") from None
    if len(inflated) > limit:
        raise body_too_large(limit)
    return inflated
