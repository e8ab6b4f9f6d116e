"""Starts granian in this process, from its native parts.

Its own server would bind the port and supervise, which ours has done. It reports events on one
thread of its own, and would post each to asyncio; we handle them there and save that hand-off.
"""

import logging
import math
import sys
from collections.abc import Callable
from typing import Any

from granian import _granian
from granian.http import HTTP1Settings

from cortex.lib.log import logger
from cortex.lib.spec.api_spec import Limits

_LEAST_BUFFER = 512 * 1024  # hyper reads so much of a body at once, and no larger head


class _AtOnce:
    """To granian, this is the event loop. An exception must not reach it."""

    def call_soon(
        self, callback: Callable[[Any], None], event: Any, context: object = None
    ) -> None:
        try:
            callback(event)
        except Exception as error:
            logger.error("a connection failed", exc_info=error)

    call_soon_threadsafe = call_soon


class Runtime:
    """It serves until the process ends. `receive` gets each request's RSGI scope and protocol."""

    def __init__(
        self, listener: int, backlog: int, limits: Limits, receive: Callable[[Any, Any], None]
    ) -> None:
        def on_request(watcher: Any) -> None:
            try:
                receive(watcher.scope, watcher.proto)
            except Exception as error:
                logger.error("a connection failed", exc_info=error)
                watcher.done()

        logging.getLogger("_granian").setLevel(logging.ERROR)
        native: Any = _granian
        has_backlog = sys.platform.startswith(("linux", "freebsd"))
        holder = native.SocketHolder(listener, False, *[backlog] * has_backlog)
        settings = HTTP1Settings(
            header_read_timeout=math.ceil(limits.idle_timeout * 1000),  # it runs while idle too
            max_buffer_size=max(_LEAST_BUFFER, 2 * limits.max_header_size),
        )
        self._worker = native.RSGIWorker(
            1, (None, holder), None, backpressure=limits.max_connections, http1_opts=settings
        )
        loop, self._never = _AtOnce(), native.WorkerSignal()
        scheduler = native.CallbackScheduler(loop, None, None, None, None)
        scheduler._schedule_fn = on_request
        self._worker.serve_str(scheduler, loop, self._never)
