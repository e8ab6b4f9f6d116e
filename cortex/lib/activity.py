"""Runs user code and models in their call's context, and knows since when each has run."""

from collections.abc import Callable
from threading import get_ident
from time import monotonic
from typing import Any

from cortex.lib.call import Request
from cortex.lib.context import CURRENT, CallContext
from cortex.lib.log import REQUEST_ID


class Activity:
    def __init__(self) -> None:
        self._running: dict[int, tuple[float, str]] = {}  # each thread changes only its own entry

    def run(
        self, request: Request, context: CallContext, work: Callable[..., Any], *arguments: Any
    ) -> Any:
        thread = get_ident()
        self._running[thread] = monotonic(), request.id
        call, name = CURRENT.set(context), REQUEST_ID.set(request.id)
        try:
            if request.scope is None:
                return work(*arguments)
            with request.scope():
                return work(*arguments)
        finally:
            CURRENT.reset(call)
            REQUEST_ID.reset(name)
            del self._running[thread]

    def is_busy(self) -> bool:
        return bool(self._running)

    def __len__(self) -> int:
        return len(self._running)

    def running(self) -> dict[int, tuple[float, str]]:
        """By thread: when it began, and for which request."""
        return self._running.copy()
