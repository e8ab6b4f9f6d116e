"""What a predictor's annotations say of its payload and its result."""

from typing import Any, Protocol

from msgspec import Struct

from cortex.lib.call import Body


class PayloadType(Protocol):
    """`read` and `finish` raise HTTPError."""

    def read(self, body: Body) -> Any:
        """Before the slot."""

    def finish(self, read: Any) -> Any:
        """In the slot: what takes more memory than the queue has counted. It may be repeated."""

    def example(self) -> object | None:
        """A made-up request that it accepts."""


class Annotations(Struct, frozen=True):
    """Of one request. None is no annotation."""

    payload: Any = None
    result: Any = None  # of a stream, one chunk
    is_stream: bool = False
