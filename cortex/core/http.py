"""A request, its route and its reply, as every engine and protocol sees them."""

import gzip
import io
import os
import random
import re
import zlib
from collections.abc import Callable, Generator, Mapping, Sequence
from http import HTTPStatus
from importlib import import_module
from typing import Any, Literal, Protocol
from urllib.parse import unquote_to_bytes

from msgspec import Struct, json
from msgspec.structs import replace

from cortex.config import plugins
from cortex.config.spec import ApiSpec
from cortex.core.context import PREDICT, UNSET, Body, RequestContext, Served
from cortex.lib.errors import (
    HTTPError,
    InputError,
    TooLarge,
    Unauthorised,
    Unavailable,
    UnsupportedBody,
)
from cortex.lib.mappings import NO_VALUES, MultiValues
from cortex.lib.wording import quote
from cortex.models.context import Timings

JSON = "application/json"
ENVIRON_KEY = "cortex.request"  # under which a WSGI environ holds its `HttpRequest`

# A call goes to the predictor, and a query does not. The last three need no key, take no place in
# the queue, and are answered while the server starts.
Kind = Literal["call", "query", "admin", "probe", "metrics", "page"]


class Reply(Struct):
    """An answer. For gRPC and FlatBuffers, its body is a message."""

    status: int
    body: bytes
    content_type: str | None = JSON  # None: the predictor's own response, with its own headers
    headers: list[tuple[str, str]] = []
    rest: Generator[bytes] | None = None  # of a body that is streamed; may raise HTTPError


class Route(Struct, frozen=True):
    """What a request asks of which protocol."""

    protocol: str  # its `Translator`: a module below cortex.serve.protocols
    action: str  # for the protocol "methods": those that the path takes
    kind: Kind
    refusal: Callable[[HTTPError], Reply] | None = None  # None: {"error": ...}
    probe: Callable[[str | None], Reply] | None = None  # it gets why the server is not ready
    has_cors: bool = True  # the pages that `cors` allows may call it
    is_counted: bool = False  # in the metrics, as every call is
    pattern: str = ""
    model: str | None = None
    version: str | None = None
    label: str | None = None


class Path(Struct, frozen=True):
    """One line of the route table."""

    pattern: str  # with {model}, {version} and {label}; {rest} is anything
    methods: tuple[str, ...]
    route: Route


class HttpRequest(RequestContext):
    """A request's context, with what a transport knows of it. gRPC's calls are these too.

    As in WSGI, the path and the headers have one character for each byte.
    """

    method: str
    path: str
    query_string: str
    client: str
    length: int  # of the body, if that is declared
    arrived: float  # on the clock of time.monotonic
    # The dispatcher calls it once, from any thread, when `reply` has been set.
    respond: Callable[["HttpRequest"], object] = UNSET
    data: bytes = b""  # the body, once it is whole
    is_whole: bool = False  # set before `admit`, it spares the request being counted as an upload
    call: Any = None  # if it has come by gRPC

    # The dispatcher sets these.
    route: Route = UNSET
    is_local: bool = False  # it came to a loopback address, and not by a proxy's allowed name
    is_admitted: bool = False
    is_dispatched: bool = False
    size: int = 0  # that counts against limits.max_queued_bytes
    had_to_wait: bool = False
    resize: Callable[["HttpRequest", int], None] | None = None  # to count an inflated body
    on_release: Callable[[], None] | None = None
    shows_timings: bool = False  # it has asked for debug, even if the log has no room for that
    span: Any = None
    reply: Reply = UNSET
    tracked: Sequence[object] = ()
    stream: "Generator[bytes] | None" = None  # to be sent in place of the reply's body, and closed

    def trimmed_path(self) -> str:
        """Return the path without the slashes at its end."""
        return self.path.rstrip("/") or "/"

    def child(self) -> "HttpRequest":
        """Return a request like this one, for a query that itself calls the predictor."""
        fresh: dict[str, Any] = {"on_done": [], "held": [], "pins": {}, "leases": {}}
        return replace(self, **fresh, used=set(), overruled={}, timings=Timings(), since=0.0)


# The parts of HTTP that engines and protocols share: errors, ids, queries and encodings.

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


def set_call(
    http: HttpRequest,
    spec: ApiSpec,
    body: Body,
    serialise: Callable[[Any], Any],
    model: str | None = None,
    version: str | None = None,
    served: Served | None = None,
    *,
    operation: str = PREDICT,
    serialise_chunk: Callable[[Any], Any] | None = None,
    wants_tensors: bool = True,
) -> None:
    """Fill in what a request asks of the predictor, and how its result becomes a reply."""
    http.body, http.operation, http.model, http.version = body, operation, model, version
    http.serialise, http.serialise_chunk = serialise, serialise_chunk
    http.served, http.wants_tensors = served, wants_tensors
    if http.query_string:
        http.query = parse_fields(http.query_string)
        http.debug = spec.debug and http.query.get("debug", "").lower() == "true"
        http.shows_timings = http.debug


class Translator(Protocol):
    """Converts between one protocol and the API. It is the module that a `Route` names."""

    def decode(self, http: HttpRequest, api: Any) -> Reply | None:
        """Prepare a call with `set_call`, or return its reply. Raises HTTPError."""

    def answer(self, http: HttpRequest, api: Any) -> Reply:
        """Answer any other route. It may wait. Raises HTTPError."""

    def encode_error(self, error: HTTPError, http: HttpRequest, api: Any) -> Reply:
        """Return the reply for an error."""


class Translators(dict[str, Any]):
    """Holds each `Translator` by its module's name, and imports it on first use."""

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, import_module(name))


PREDICT_ROUTE = Route("cortex.core.predict", "predict", "call")


def predict_route(spec: ApiSpec) -> Route:
    """Return the route of `POST /predict`, whose protocol `protocols.predict` chooses."""
    plugin = plugins.PREDICT_ROUTES.get(spec.protocols.predict)
    route: Route = plugins.load(plugin) if plugin else PREDICT_ROUTE
    return route
