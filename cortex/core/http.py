"""Defines a request, its route and its reply, as every engine and protocol sees them.

The supervisor imports this module, so it must not import NumPy.
"""

import os
import random
import re
from collections.abc import Callable, Generator, Mapping, Sequence
from http import HTTPStatus
from importlib import import_module
from typing import Any, Literal, Protocol
from urllib.parse import unquote_to_bytes

from msgspec import Struct, json
from msgspec.structs import replace

from cortex.config import plugins
from cortex.config.spec import ApiSpec
from cortex.core.context import UNSET, Body, RawResponse, RequestContext, Served
from cortex.lib.client.settings import Task
from cortex.lib.errors import HTTPError, TooLarge, Unauthorised, Unavailable
from cortex.lib.mappings import NO_VALUES, MultiValues
from cortex.models.context import Timings

JSON = "application/json"
ENVIRON_KEY = "cortex.request"  # under which a WSGI environ holds its `HttpRequest`
EVENT_STREAM = "text/event-stream; charset=utf-8"
STREAM_HEADERS = (("Cache-Control", "no-cache"), ("X-Accel-Buffering", "no"))  # nginx would buffer
MAX_FIELDS = 1000  # in a query or form
# These headers describe the connection, so only the engine may set them.
HOP_BY_HOP = frozenset(
    {"connection", "keep-alive", "te", "trailer", "trailers", "transfer-encoding", "upgrade"}
    | {"proxy-authenticate", "proxy-authorization"}
)

_RESERVED = ("content-.*", "grpc-.*", ".*-bin", "inference-header-.*", "x-request-id")
_RESERVED_HEADER = re.compile("|".join([*HOP_BY_HOP, *_RESERVED]))
_HEADER = re.compile(r"[A-Za-z0-9_.-]{1,200}:[ -~]{0,4000}")
_REQUEST_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:=-]{0,127}")
_PIECE = re.compile(r".{1,65536}[^%]*", re.DOTALL)  # cuts a query, never inside an escape
_REASONS = {status.value: status.phrase for status in HTTPStatus}
# User code may seed the shared generator, and os.urandom gives up the GIL.
_random = random.Random()
os.register_at_fork(after_in_child=_random.seed)

# What a route does. A call goes to the predictor, a query is answered without it, and an admin
# route changes what is served. A probe, the metrics and a static page need no key, take no place in
# the queue, and are answered while the server starts.
Kind = Literal["call", "query", "admin", "probe", "metrics", "page"]


class Reply(Struct):
    """Holds the answer to a request. For gRPC and other transports, its body is a message."""

    status: int
    body: bytes
    content_type: str | None = JSON  # None: the predictor's own response, with its own headers
    headers: list[tuple[str, str]] = []
    rest: Generator[bytes] | None = None  # a streamed body's later chunks; may raise HTTPError
    reported_status: int = 0  # for the metrics and the log, if a failure is sent with status 200

    def declared_type(self) -> str:
        """Return the content type, which a predictor's own response has among its headers."""
        return self.content_type or dict(self.headers).get("content-type", "")


class Route(Struct, frozen=True):
    """Says which protocol answers a request, and what the request asks of it."""

    protocol: str  # the name of the module that has its `Translator`
    action: str  # which of the protocol's operations it is
    kind: Kind
    # Writes an error that arises before the translator has the request, such as a 401.
    refusal: Callable[[HTTPError], Reply] | None = None
    # Answers a health check, given why the server is not ready, or None if it is.
    probe: Callable[[str | None], Reply] | None = None
    has_cors: bool = True  # the pages that `cors` allows may call it
    is_counted: bool = False  # the metrics count it, although it is not a call
    task: Task | None = None  # of the models that it is for, if it is for one task
    is_addressed_by_body: bool = False  # only its body says whether it is a call, and of what
    # The path's pattern, and what has matched its variables.
    pattern: str = ""
    model: str | None = None
    version: str | None = None
    label: str | None = None


class Path(Struct, frozen=True):
    """Holds one line of the route table."""

    pattern: str  # with {model}, {version} and {label}; {rest} is anything
    methods: tuple[str, ...]
    route: Route


class HttpRequest(RequestContext):
    """Adds to a request's context what its transport knows. gRPC's calls are these too.

    As in WSGI, the path and the headers have one character for each byte.
    """

    method: str
    path: str
    query_string: str
    client: str
    length: int  # the body's length, if it is declared
    arrived: float  # on the clock of time.monotonic
    # The dispatcher calls it once, from any thread, when `reply` has been set.
    respond: Callable[["HttpRequest"], object] = UNSET
    data: bytes = b""  # the body, once it is whole
    is_whole: bool = False  # the body came with the headers, so it does not count as an upload
    call: Any = None  # its `GrpcCall` if it has come by gRPC, or its message if by MCP

    # The dispatcher sets these.
    route: Route = UNSET
    prefix: str = ""  # the start of its path, if that names its API
    shadow: str | None = None  # the API to which a traffic splitter gives a copy of it
    # Passes it on to the API that its body names. It returns False if the body names none.
    forward: Callable[["HttpRequest"], bool] | None = None
    is_local: bool = False  # it came to a loopback address, and not by a proxy's allowed name
    is_admitted: bool = False  # it has a place among the requests in flight
    is_dispatched: bool = False  # its body is whole, and work on it may begin
    had_to_wait: bool = False  # every thread had a request when this one was queued
    resize: Callable[["HttpRequest", int], None] | None = None  # to count an inflated body
    on_release: Callable[[], None] | None = None
    shows_timings: bool = False  # it has asked for debug, even if the log has no room for that
    span: Any = None  # OpenTelemetry's, if tracing is on
    reply: Reply = UNSET
    tracked: Sequence[object] = ()  # the predicted classes or values, for the metrics
    stream: "Generator[bytes] | None" = None  # to be sent in place of the reply's body, and closed

    def trimmed_path(self) -> str:
        """Return the path without the slashes at its end."""
        return self.path.rstrip("/") or "/"

    def child(self) -> "HttpRequest":
        """Return a request like this one, for a query that itself calls the predictor."""
        fresh: dict[str, Any] = {"on_done": [], "leases": [], "pins": {}, "acquired": {}}
        return replace(
            self, **fresh, tree=None, used=set(), answered_by={}, timings=Timings(), since=0.0
        )


class Translator(Protocol):
    """Converts between one protocol and the API. It has those methods that its routes need."""

    def addressed_name(self, http: HttpRequest, spec: ApiSpec, apis: Sequence[Any]) -> str | None:
        """Return the API or model that a body names, or None if it asks about the whole server."""

    def decode(self, http: HttpRequest, api: Any) -> Reply | None:
        """Prepare a call with `set_call`, or return its reply. Raises HTTPError."""

    def answer(self, http: HttpRequest, api: Any) -> Reply:
        """Answer a route that is not a call. It may block. Raises HTTPError."""

    def encode_error(self, error: HTTPError, http: HttpRequest, api: Any) -> Reply:
        """Return the reply for an error. Without this method, the route's `refusal` does."""


class Translators(dict[str, Any]):
    """Holds each `Translator` by its module's name.

    Usually the translator is the module itself, which is imported on first use. One that has state
    is an object, which the server adds as it starts.
    """

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, import_module(name))


PREDICT_ROUTE = Route("cortex.core.predict", "predict", "call")


def predict_route(spec: ApiSpec) -> Route:
    """Return the route of `POST /predict`, whose protocol `protocols.predict` chooses."""
    plugin = plugins.PREDICT_ROUTES.get(spec.protocols.predict)
    route: Route = plugins.load(plugin) if plugin else PREDICT_ROUTE
    return route


def set_call(
    http: HttpRequest,
    spec: ApiSpec,
    body: Body,
    serialise: Callable[[Any], Any],
    model: str | None = None,
    version: str | None = None,
    served: Served | None = None,
) -> None:
    """Fill in what a request gives to which model, and how its result becomes a reply."""
    http.body, http.model, http.version = body, model, version
    http.serialise, http.served, http.wants_tensors = serialise, served, True
    if http.query_string:
        http.query = parse_fields(http.query_string)
        http.debug = spec.debug and http.query.get("debug", "").lower() == "true"
        http.shows_timings = http.debug


def text_stream_reply(content_type: str, chunks: Generator[bytes]) -> Reply:
    """Return a stream of server-sent events or JSON lines. If it fails, it ends with the error."""
    layout = b"event: error\ndata: %s\n\n" if content_type == EVENT_STREAM else b"%s\n"

    def rest() -> Generator[bytes]:
        try:
            yield from chunks
        except HTTPError as error:
            yield layout % error_reply(error).body
            raise

    return Reply(200, b"", content_type, list(STREAM_HEADERS), rest())


def raw_reply(response: RawResponse) -> Reply:
    """Return the predictor's own response. Only a stream keeps the length that it declares."""
    headers = [header for header in response.headers if header[0] not in HOP_BY_HOP]
    body = b"" if response.status in (204, 304) else response.body
    if isinstance(body, bytes):
        return Reply(response.status, body, None, [x for x in headers if x[0] != "content-length"])
    headers = [(k, v) for k, v in headers if k != "content-length" or v.isdecimal()]
    return Reply(response.status, b"", None, headers, body)


def status_line(status: int) -> str:
    """Return a status with its reason, such as "200 OK"."""
    return f"{status} {_REASONS.get(status, 'Error')}"


def error_reply(error: HTTPError) -> Reply:
    """Return an error as `{"error": message}`."""
    return Reply(error.status, json.encode(error_body(error)), JSON, error_headers(error))


def refusal(error: HTTPError, http: HttpRequest) -> Reply:
    """Return an error's reply in the form of the request's protocol."""
    return (http.route.refusal or error_reply)(error)


def error_body(error: HTTPError) -> dict[str, object]:
    """Return an error's JSON object, with any text that is not UTF-8 replaced."""
    return {"error": error.message.encode(errors="replace").decode()}


def error_headers(error: HTTPError) -> list[tuple[str, str]]:
    """Return the headers that a 401 or a 503 needs."""
    if isinstance(error, Unavailable):
        return [("Retry-After", "1")]
    return [("WWW-Authenticate", "Bearer")] if isinstance(error, Unauthorised) else []


def probe_reply(problem: str | None) -> Reply:
    """Return the answer to a health check, given why the server is not ready, if it is not."""
    return error_reply(Unavailable(problem)) if problem else Reply(200, b'{"ok":true}')


def request_id(given: str | None) -> str:
    """Return the caller's id if it is safe in a header, a log and a file name, or a new one."""
    return given if given and _REQUEST_ID.fullmatch(given) else _random.randbytes(16).hex()


def new_uuid() -> str:
    """Return a random UUID, in a fifth of the time that the standard library takes."""
    text = f"{_random.getrandbits(128):032x}"
    return f"{text[:8]}-{text[8:12]}-4{text[13:16]}-a{text[17:20]}-{text[20:]}"


def sendable(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    """Return a predictor's headers, less any that are malformed or that the server must set."""
    return [
        (name, value)
        for name, value in headers.items()
        if ":" not in name
        and _HEADER.fullmatch(f"{name}:{value}")
        and not _RESERVED_HEADER.fullmatch(name.lower())
    ]


def parse_fields(text: str, errors: str = "replace") -> MultiValues[str]:
    """Parse a query string or a URL-encoded form. Raises TooLarge."""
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
    """Return the error for a body that is over its limit."""
    return TooLarge(f"the body is over the limit of {limit} bytes (limits.max_body_size)")


def headers_too_large(limit: int) -> HTTPError:
    """Return the error for headers that are over their limit."""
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
