"""What is known of a request once its headers have come."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from cortex.lib.admission import Ticket
from cortex.lib.errors import HTTPError

# A call goes to the predictor. A probe needs no key, and the door answers it.
Kind = Literal["call", "query", "admin", "probe"]


class Route(Struct, frozen=True):
    """What a request asks of which protocol."""

    protocol: str  # its `Translator`: a module below cortex.serve.protocols
    action: str
    kind: Kind
    is_counted: bool | None = None  # in the metrics. None: if it is a call
    refusal: Callable[[HTTPError], Any] | None = None  # gives a Reply. None: {"error": ...}
    probe: Callable[[str | None], Any] | None = None  # the same, from why it is not ready
    pattern: str = ""
    model: str | None = None
    version: str | None = None
    label: str | None = None


class Path(Struct, frozen=True):
    pattern: str  # with {model}, {version} and {label}; {rest} is anything
    methods: tuple[str, ...]
    route: Route


class Head(Struct):
    method: str
    path: str
    header: Callable[[str], str | None]  # by WSGI's spelling less its prefix, such as X_API_KEY
    client: str
    length: int  # of the body, if that is declared
    id: str
    arrived: float  # on the clock of time.monotonic, as the two below are
    deadline: float | None = None
    received: float | None = None  # when the body was whole
    ticket: Ticket | None = None
    route: str = ""
    found: Route | None = None  # None: the Flask app answers it by itself
    is_local: bool = False  # it came to a loopback address, and not by a proxy's allowed name

    def __post_init__(self) -> None:
        self.client = self.client.removeprefix("::ffff:")  # an IPv4 caller of an IPv6 socket
        self.route = self.path.rstrip("/") or "/"

    def is_counted(self) -> bool:
        if (found := self.found) is None:
            return False
        return found.kind == "call" if found.is_counted is None else found.is_counted
