"""Keeps track of the calls that are running, for the checks on those that take too long."""

from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any

from cortex.core.context import RequestContext


class Activity:
    """Knows which request each thread is running user code or a model for, and since when."""

    def __init__(self) -> None:
        self._running: dict[int, tuple[float, str]] = {}  # each thread changes only its own entry

    def run(self, context: RequestContext, work: Callable[..., Any], *arguments: Any) -> Any:
        """Call `work` in the request's context."""
        thread = get_ident()
        self._running[thread] = monotonic(), context.id
        try:
            if context.scope is None:
                return context.run(work, *arguments)
            with context.scope():
                return context.run(work, *arguments)
        finally:
            del self._running[thread]

    def __len__(self) -> int:
        return len(self._running)

    def running(self) -> dict[int, tuple[float, str]]:
        """Return each running call's start and request id, by its thread."""
        return self._running.copy()
