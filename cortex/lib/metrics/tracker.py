"""Reads the tracked class or value out of each prediction, and keeps a list of the classes."""

import base64
import math
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any

import numpy as np
from msgspec import Struct

from cortex.lib.errors import StorageError
from cortex.lib.log import logger
from cortex.lib.metrics.prometheus import OTHER_CLASS
from cortex.lib.storage import urls
from cortex.lib.storage.stores import Storage
from cortex.lib.tensor.arrays import as_array
from cortex.lib.tensor.results import as_mapping
from cortex.lib.wording import quote

MAX_ROWS = 10_000
MAX_CLASS_BYTES = 180  # so that its base64 fits in a file name
RETRY_SECONDS = 10.0


class Untrackable(Exception):
    """The prediction does not hold what the tracker was told to expect."""


class Tracker(Struct, frozen=True):
    """Says which class or number to read from each prediction."""

    key: str | None  # the entry to read; None is the whole prediction
    is_classifier: bool  # it reads classes, and not numbers
    has_rows: bool = True  # a list or an array holds a value for each row

    def read(self, prediction: Any) -> list[str] | list[float]:
        """Return one class or finite number for each row. Raises Untrackable."""
        key, classify = self.key, self.is_classifier
        if classify and type(prediction) is dict and type(label := prediction.get(key)) is str:
            return [_class_name(label)]  # the commonest case, without the checks below
        values = self._values(prediction)
        for value in values:
            if isinstance(value, bool) or not isinstance(
                value, str | int if classify else int | float
            ):
                expected = "a str or an int" if classify else "a number"
                hint = "; set tracker.key" if isinstance(value, Mapping) and not key else ""
                raise Untrackable(f"expected {expected} for each row, got {quote(value)}{hint}")
        if classify:
            return [_class_name(value) for value in values]
        return [value for value in values if math.isfinite(value)]

    def _values(self, prediction: Any) -> list[Any]:
        if self.has_rows and self.key and type(prediction) is list:
            return [_scalar(_entry(record, self.key)) for record in prediction[:MAX_ROWS]]
        entry = _entry(prediction, self.key)
        if hasattr(entry, "__array__"):
            entry = as_array(entry)
        if self.has_rows and (isinstance(entry, list | tuple) or getattr(entry, "ndim", 0) > 0):
            return list(map(_scalar, entry[:MAX_ROWS]))
        return [_scalar(entry)]


def _entry(record: Any, key: str | None) -> Any:
    if key is None:
        return record
    record = as_mapping(record)
    if not isinstance(record, Mapping) or record.get(key) is None:
        raise Untrackable(f"the prediction has no entry {quote(key)}: {quote(record)}")
    return record[key]


def _scalar(value: Any) -> Any:
    """Return a NumPy value of one element as a Python scalar, and any other value as it is."""
    if not isinstance(value, np.ndarray | np.generic) or value.size != 1:
        return value
    # Converted through text, so that the float32 0.1 is sent as 0.1.
    return float(str(value.flat[0])) if value.dtype.kind == "f" else value.item()


def _class_name(value: str | int) -> str:
    """Return a class as valid, non-empty text of at most MAX_CLASS_BYTES."""
    name = str.__str__(value) if isinstance(value, str) else str(int(value))
    data = name[:MAX_CLASS_BYTES].encode(errors="replace")[:MAX_CLASS_BYTES]
    return data.decode(errors="ignore") or "_"


class ClassRegistry:
    """Caps the number of predicted classes, and keeps their names in storage for dashboards.

    Each class is one object below `folder`, named by its URL-safe base64. Only a thread of the
    registry's own touches storage, so that metrics never wait for it.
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
        self._has_warned_of_limit = False
        self._has_warned_of_storage = False
        self._new: SimpleQueue[str | None] = SimpleQueue()
        self._closing = threading.Event()
        self._thread = threading.Thread(
            target=self._store_new_classes, name="cortex-classes", daemon=True
        )
        self._thread.start()

    def admit(self, name: str) -> str:
        """Return the name to count a class under: `name`, or OTHER_CLASS beyond the limit."""
        with self._lock:
            if name in self._known:
                return name
            if len(self._known) < self._limit:
                self._known.add(name)
                self._new.put(name)
                return name
        if not self._has_warned_of_limit:
            self._has_warned_of_limit = True
            logger.warning(
                "over %d classes: new ones count as %s; raise tracker.max_classes, or clear %s",
                self._limit,
                OTHER_CLASS,
                self._folder,
            )
        return OTHER_CLASS

    def close(self, timeout: float) -> None:
        """Store the classes that are still waiting, for up to `timeout` seconds."""
        self._closing.set()
        self._new.put(None)
        self._thread.join(timeout)

    def _store_new_classes(self) -> None:
        stored: set[str] = set()
        self._retry(lambda: stored.update(self._stored_classes()))
        with self._lock:
            self._known |= stored
        for name in iter(self._new.get, None):
            if name not in stored and len(stored) < self._limit:
                stored.add(name)
                url = urls.join(self._folder, base64.urlsafe_b64encode(name.encode()).decode())
                self._retry(partial(self._storage.write, url, b'""'))

    def _stored_classes(self) -> set[str]:
        names = set()
        for entry in islice(self._storage.walk(self._folder), self._limit):
            with suppress(ValueError):
                names.add(base64.b64decode(entry.name, b"-_", validate=True).decode())
        return names

    def _retry(self, action: Callable[[], None]) -> None:
        """Repeat an action until storage takes it, or until the registry is closed."""
        while True:
            try:
                return action()
            except StorageError as error:
                if not self._has_warned_of_storage:
                    self._has_warned_of_storage = True
                    logger.warning("cannot record the predicted classes; will try again: %s", error)
            if self._closing.wait(self._retry_seconds):
                return None
