"""What an engine is given, and what it offers."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec import Struct

from cortex.lib.admission import Admission
from cortex.lib.crew import Crew
from cortex.lib.errors import HTTPError
from cortex.lib.spec.api_spec import ApiSpec
from cortex.serve.door import Door
from cortex.serve.head import Head
from cortex.serve.port import Port

# In the environ: the request's Head, with its ticket.
HEAD = "cortex.head"
# And the headers with "_" in their names, by those names in lower case.
UNDERSCORED = "cortex.underscored_headers"
# And if the engine can do without the reply for now, what to call with the response later.
DELIVER = "cortex.deliver"


class StreamBroken(Exception):
    """A status has been sent, so all that an engine can do is to close the connection."""


class Deferred(Exception):
    """The app raises it in place of a reply that will come through DELIVER."""


class Turns(Protocol):
    """Whether this process is the one to take connections."""

    def is_off(self) -> bool:
        """It is to take none, and to pass on those that it has."""

    def wait(self) -> float:
        """0 if the next is its own. Otherwise how long to wait before asking again."""

    def count(self, connections: int, took_one: bool) -> None: ...


class Parts(Struct, frozen=True):
    app: Any  # for WSGI; None if the door admits nobody
    spec: ApiSpec
    door: Door
    admission: Admission
    crew: Crew
    port: Port
    turns: Turns
    is_last: Callable[[], bool]  # whether a reply is to send its caller to another connection


class Caller(Protocol):
    @property
    def head(self) -> Head | None:
        """Of the request that it has a ticket for."""

    def abandon(self, error: HTTPError) -> None:
        """Answers with the error, if its request has no answer yet."""


class Engine(Protocol):
    """It is run by one thread. Any may wake it, or count its connections."""

    def run(self, tick: Callable[[float], None], is_done: Callable[[], bool]) -> None: ...

    def wake(self) -> None: ...

    def share_gil_with(self, threads: int, are_busy: Callable[[], bool]) -> None:
        """So many threads run user code, which may compute for long."""

    def keep(self, count: int) -> None:
        """The connections beyond that many are to leave."""

    def callers(self) -> Sequence[Caller]: ...

    def count_connections(self) -> int: ...

    def is_empty(self) -> bool:
        """The process could end, and no caller would lose by it."""


class Sideline(Protocol):
    """A further transport, beside the engine. It listens from when it is made."""

    def start(self) -> None: ...

    def tick(self, now: float) -> None: ...

    def drain(self) -> None:
        """It takes no more connections, and sends its callers away. May be repeated."""

    def is_empty(self) -> bool: ...

    def close(self) -> None: ...
