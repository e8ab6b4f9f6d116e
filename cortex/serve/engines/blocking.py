"""Serves a request on a thread that waits for it: a gRPC stream's, FlatBuffers' or WSGI's."""

from collections.abc import Callable
from queue import Empty, SimpleQueue
from time import monotonic

from cortex.lib.errors import CallerGone, HTTPError, TimedOut
from cortex.serve.access import Access
from cortex.serve.dispatch import Dispatcher
from cortex.serve.request import HttpRequest


def serve_and_wait(
    dispatcher: Dispatcher,
    request: HttpRequest,
    read: Callable[[], bytes],
    interrupt: Callable[[], object] | None = None,
    access: Access | None = None,
) -> None:
    """Return once the request has its reply, which the caller is to conclude and send.

    `read` gives the body or raises HTTPError, and is called only if the request is admitted.
    `interrupt` ends its wait, if another thread cancels the request meanwhile.
    """
    answered, is_reading = SimpleQueue[None](), False

    def respond(_: HttpRequest) -> None:
        if is_reading and interrupt:
            interrupt()
        answered.put(None)

    request.respond = respond
    if dispatcher.admit(request, access):
        try:
            is_reading = True
            try:
                request.data = read()
            finally:
                is_reading = False
        except (HTTPError, OSError) as error:
            request.cancel(error if isinstance(error, HTTPError) else CallerGone())
        else:
            dispatcher.dispatch([request])
    try:
        answered.get(timeout=request.deadline and max(request.deadline - monotonic(), 0))
    except Empty:
        if request.on_done:  # a stream has had its outcome, and keeps its own time
            request.cancel(TimedOut())
        answered.get()
