"""What the supervisor and a worker say to each other, and the socket that carries it."""

import pickle
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from msgspec import Struct

from cortex.lib.errors import StartError
from cortex.lib.metrics.prometheus import Snapshot


class Message(Struct, frozen=True):
    pass


# From a worker.


class Loaded(Message, frozen=True):
    example: str | None
    pins: dict[str, str]  # the downloads of its spec and project
    fixed_settings: dict[str, object]  # as its spec has them


class Failed(Message, frozen=True):
    problem: StartError


class Retire(Message, frozen=True):
    """It serves on until its successor has loaded."""

    reason: str


class Counts(Message, frozen=True):
    round: int
    snapshot: Snapshot


class Scrape(Message, frozen=True):
    number: int


class Drained(Message, frozen=True):
    """Only its exit is left."""


class Errand(Message, frozen=True):
    """A call of one of the `Steward`'s methods, or the `Switchboard`'s."""

    number: int
    method: str
    arguments: tuple[Any, ...]


# To a worker.


class Done(Message, frozen=True):
    number: int  # the errand's
    value: Any = None
    failure: StartError | None = None
    refusal: tuple[int, str] | None = None  # an HTTPError's status and message


class NewPlans(Message, frozen=True):
    plans: Any


class Switch(Message, frozen=True):
    """Load or unload a model, and say so with the errand `switched`."""

    number: int
    name: str
    is_on: bool
    anew: bool


class Begin(Message, frozen=True):
    refused: int  # predictions that no worker was there to take, for it to report


class Keep(Message, frozen=True):
    connections: int


class Drain(Message, frozen=True):
    deadline: float  # on the clock of time.monotonic, which processes share


class Report(Message, frozen=True):
    round: int


class Scraped(Message, frozen=True):
    number: int
    text: bytes


class Link:
    """`receive` is called on a thread of its own, and with None once the other end has closed."""

    def __init__(self, end: socket.socket, receive: Callable[[Message | None], None]) -> None:
        self._end = end
        self._receive = receive
        self._outbox: SimpleQueue[Message | None] = SimpleQueue()
        self._reader = threading.Thread(target=self._read, name="cortex-link-in", daemon=True)
        self._writer = threading.Thread(target=self._write, name="cortex-link-out", daemon=True)

    def start(self) -> None:
        self._reader.start()
        self._writer.start()

    def send(self, message: Message) -> None:
        """Never waits, even for a frozen process, and is safe in a signal handler."""
        self._outbox.put(message)

    def flush(self) -> None:
        """Nothing can be sent after it."""
        self._outbox.put(None)
        self._writer.join(1.0)

    def close(self) -> None:
        """For when the other process has ended. All that it sent is received first."""
        with suppress(OSError):
            self._end.shutdown(socket.SHUT_WR)
        self.flush()
        self._reader.join(1.0)
        self._end.close()

    def _read(self) -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError), self._end.makefile("rb") as file:
            while True:
                self._receive(pickle.load(file))
        self._receive(None)

    def _write(self) -> None:
        with suppress(OSError):
            for message in iter(self._outbox.get, None):
                self._end.sendall(pickle.dumps(message))
