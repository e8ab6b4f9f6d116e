"""Keeps what callers can cause from flooding the log."""

import threading
import time
from collections.abc import Callable


class RateLimit:
    """Allows `burst` at once, and one more for every `seconds` that pass."""

    def __init__(
        self, burst: int, seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._burst = burst
        self._seconds = seconds
        self._clock = clock
        self._lock = threading.Lock()  # guards _left and _counted_at
        self._left = float(burst)
        self._counted_at = clock()

    def allows(self) -> bool:
        with self._lock:
            now = self._clock()
            self._left = min(self._burst, self._left + (now - self._counted_at) / self._seconds)
            self._counted_at = now
            if allowed := self._left >= 1:
                self._left -= 1
            return allowed
