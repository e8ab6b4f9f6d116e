"""What is known of a request once its headers have come."""

from collections.abc import Callable

from msgspec import Struct

from cortex.lib.admission import Ticket
from cortex.lib.spec.api_spec import ApiSpec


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

    def __post_init__(self) -> None:
        self.route = self.path.rstrip("/") or "/"


class Routes:
    """The paths of an API."""

    def __init__(self, spec: ApiSpec) -> None:
        self.predictions = frozenset({"/predict", "/", spec.endpoint or "/"})
        below = {f"{route}/signature" for route in self.predictions - {"/"}} - self.predictions
        self.signatures = frozenset(below if spec.dialect.signature_route else ())
        self._all = self.predictions | self.signatures

    def __contains__(self, head: Head) -> bool:
        return head.route in self._all

    def is_prediction(self, head: Head) -> bool:
        return head.method == "POST" and head.route in self.predictions
