"""What a predictor's annotations say of its payload and its result."""

from collections.abc import Mapping
from typing import Any, Protocol

from msgspec import Struct

from cortex.lib.call import Body


class Column(Struct):
    types: set[str] = set()  # JSON Schema's, or "any"
    choices: list[object] = []


class PayloadType(Protocol):
    """`read` and `finish` raise HTTPError."""

    @property
    def columns(self) -> Mapping[str, Column]:
        """Its fields, if it has any."""

    def read(self, body: Body) -> Any:
        """Check the payload, before its request is queued."""

    def finish(self, read: Any) -> Any:
        """Do what takes more memory than the queue has counted, as the call begins; maybe twice."""

    def example(self) -> object | None:
        """A made-up request that it accepts."""


class Annotations(Struct, frozen=True):
    """Of one request. None is no annotation."""

    payload: Any = None
    result: Any = None  # of a stream, one chunk
    is_stream: bool = False
