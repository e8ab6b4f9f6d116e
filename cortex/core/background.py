"""Work that goes on after its request is answered, kept count of so that a stop can wait."""

from concurrent import futures
from typing import Any


class Background:
    def __init__(self) -> None:
        self._pending: set[futures.Future[Any]] = set()  # each use is one step under the GIL

    def add(self, future: futures.Future[Any]) -> None:
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)

    def wait(self) -> None:
        futures.wait(self._pending.copy())

    def __len__(self) -> int:
        return len(self._pending)
