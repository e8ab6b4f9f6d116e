"""The classes that an API has predicted: capped, and kept in storage for dashboards."""

import base64
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import SimpleQueue

from cortex.lib.errors import StorageError
from cortex.lib.log import logger
from cortex.lib.storage import urls
from cortex.lib.storage.base import Storage

OTHER = "_other"
RETRY_SECONDS = 10.0


class ClassRegistry:
    """Each class is one object below `folder`, named by its URL-safe base64.

    Storage is touched only by a thread of its own, so that statsd never waits for it.
    """

    def __init__(
        self, storage: Storage, folder: str, limit: int, retry_seconds: float = RETRY_SECONDS
    ) -> None:
        self._storage = storage
        self._folder = folder
        self._limit = limit
        self._retry_seconds = retry_seconds
        self._lock = threading.Lock()  # guards _known
        self._known: set[str] = set()
        self._overflowed = False
        self._failed = False
        self._new: SimpleQueue[str | None] = SimpleQueue()
        self._closing = threading.Event()
        self.loaded = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="cortex-classes", daemon=True)
        self._thread.start()

    def admit(self, name: str) -> str:
        """The name to report: its own, or OTHER once the cap is reached."""
        with self._lock:
            if name in self._known:
                return name
            if len(self._known) < self._limit:
                self._known.add(name)
                self._new.put(name)
                return name
        if not self._overflowed:
            self._overflowed = True
            logger.warning(
                "over %d classes: new ones count as %s; raise tracker.max_classes, or clear %s",
                *(self._limit, OTHER, self._folder),
            )
        return OTHER

    def close(self, timeout: float) -> None:
        self._closing.set()
        self._new.put(None)
        self._thread.join(timeout)

    def _keep(self) -> None:
        stored: set[str] = set()
        self._persistently(lambda: stored.update(self._list()))
        with self._lock:
            self._known |= stored
        self.loaded.set()
        for name in iter(self._new.get, None):
            if name not in stored and len(stored) < self._limit:
                stored.add(name)
                url = urls.join(self._folder, base64.urlsafe_b64encode(name.encode()).decode())
                self._persistently(partial(self._storage.write, url, b'""'))

    def _list(self) -> set[str]:
        names = set()
        for entry in islice(self._storage.walk(self._folder), self._limit):
            with suppress(ValueError):
                names.add(base64.b64decode(entry.name, b"-_", validate=True).decode())
        return names

    def _persistently(self, action: Callable[[], None]) -> None:
        while True:
            try:
                return action()
            except StorageError as error:
                if not self._failed:
                    self._failed = True
                    logger.warning("cannot record the predicted classes; will try again: %s", error)
            if self._closing.wait(self._retry_seconds):
                return None
