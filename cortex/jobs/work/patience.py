"""Waits out a full disk or an outage, for as long as the worker stays."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from cortex.lib.errors import ObjectChanged, StorageError
from cortex.lib.log import RateLimit, logger
from cortex.lib.metrics.jobs import JobMetrics

T = TypeVar("T")

_FIRST_SECONDS, _LONGEST_SECONDS = 0.1, 5.0


class Left(Exception):
    """The work in hand is given up: the job has ended, or the worker has to."""


class Patience:
    """For any thread."""

    def __init__(self, metrics: JobMetrics) -> None:
        self.leaving = threading.Event()  # no more work is to be taken
        self.over = threading.Event()  # nor is any to be finished
        self.pauses = 0
        self._metrics = metrics
        self._lines = RateLimit(1, 30.0)

    def __call__(self, step: Callable[..., T], *arguments: Any) -> T:
        """Takes the step until it works. Raises Left."""
        seconds, has_said = _FIRST_SECONDS, False
        try:
            while not self.over.is_set():
                try:
                    result = step(*arguments)
                except ObjectChanged:
                    raise
                except StorageError as error:
                    # A job that has just been stopped has lost its queue, which is no news.
                    if seconds > 8 * _FIRST_SECONDS and self._lines.allows():
                        logger.warning("work is paused: %s", error)
                        has_said = True
                    self.pauses += 1
                    self._metrics.pause(True)
                    if self.leaving.wait(seconds):
                        break
                    seconds = min(2 * seconds, _LONGEST_SECONDS)
                else:
                    if has_said:
                        logger.info("work goes on")
                    return result
            raise Left
        finally:
            self._metrics.pause(False)

    def give_up(self) -> None:
        self.over.set()
        self.leaving.set()
