"""The seam between Cortex Serve and a queue."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct


class QueueMessage(Struct, frozen=True):
    id: str  # the same in each delivery
    body: bytes
    receipt: str  # of this delivery
    deliveries: int  # this one included
    attributes: Mapping[str, str] = {}


class Queue(Protocol):
    """Each message comes at least once, in about the order sent. For any thread.

    Each method raises StorageError.
    """

    place: str  # its file or URL
    poll_seconds: float  # a wait that is worth a `receive`
    lag_seconds: float  # how long `depth` may stay wrong

    def carries(self, body: bytes) -> bool:
        """Whether it would arrive as it is."""

    def send(self, bodies: Sequence[bytes], attributes: Mapping[str, str] = {}) -> None:
        """They are durable once it returns. After an error, some may have been sent."""

    def receive(self, lease: float, wait: float) -> QueueMessage | None:
        """Hides it from others for `lease` seconds."""

    def hide(self, message: QueueMessage, seconds: float) -> None:
        """Counted from now: it renews a lease, or with 0 gives it up. A lost lease is no error."""

    def delete(self, message: QueueMessage) -> None:
        """After a lost lease it may come again all the same."""

    def depth(self) -> int:
        """About how many messages there are, hidden and delayed ones included."""

    def close(self) -> None:
        """Close its file or its connections. The messages stay."""
