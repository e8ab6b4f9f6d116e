"""Defines the interface of a durable queue. `sqlite` has one for one machine, `sqs` for many."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct


class QueueMessage(Struct, frozen=True):
    """Describes one delivery of a message."""

    id: str  # the same in each delivery
    body: bytes
    receipt: str  # identifies this delivery
    deliveries: int  # this one included
    attributes: Mapping[str, str] = {}


class MessageQueue(Protocol):
    """Delivers each message at least once, in about the order sent.

    It is thread-safe, and each method raises StorageError.
    """

    url: str  # for SQLite, the path of its file
    poll_seconds: float  # how long `receive` should wait on an empty queue
    lag_seconds: float  # how long `depth` may stay wrong

    def can_carry(self, body: bytes) -> bool:
        """Tell whether a body is small enough to send, and would arrive unchanged."""

    def send(self, bodies: Sequence[bytes], attributes: Mapping[str, str] = {}) -> None:
        """Send messages, which are durable once this returns. After an error, some may be sent."""

    def receive(self, lease: float, wait: float) -> QueueMessage | None:
        """Wait up to `wait` seconds for a message, and hide it from others for `lease` seconds."""

    def hide(self, message: QueueMessage, seconds: float) -> None:
        """Renew a message's lease from now, or with 0 release it. A lost lease is no error."""

    def delete(self, message: QueueMessage) -> None:
        """Acknowledge a message. If its lease was lost, it may still be delivered again."""

    def depth(self) -> int:
        """Return about how many messages there are, hidden and delayed ones included."""

    def close(self) -> None:
        """Close the queue's file or connections. The messages stay."""
