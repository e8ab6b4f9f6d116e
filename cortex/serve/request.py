"""A request, its route and its reply, as every engine and protocol sees them."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from cortex.core.context import UNSET, RequestContext
from cortex.lib.call import Timings
from cortex.lib.errors import HTTPError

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
