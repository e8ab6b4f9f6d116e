"""Adds the common headers to each reply, and reports it to metrics, tracing, capture and log."""

import logging
from collections.abc import Callable, Generator, Iterator
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import asdict, astuple, replace

from cortex.config.spec import ApiSpec
from cortex.core.grpc import GRPC
from cortex.core.http import PREDICT_ROUTE, HttpRequest, error_reply
from cortex.lib.errors import CallerGone, HTTPError
from cortex.lib.log import access_logger, escape, log_failure, log_request
from cortex.lib.metrics.prometheus import Outcome
from cortex.serve.access import cors_headers
from cortex.serve.tracing import Tracing

if TYPE_CHECKING:  # the supervisor has a reporter too, and must not import NumPy
    from cortex.core.capture import Capture

_MAX_LOGGED = 200  # the most characters of a method or a path that are logged


class Reporter:
    """Completes replies and reports them. `release` frees what an admitted request holds."""

    def __init__(
        self,
        spec: ApiSpec,
        record: Callable[[Outcome], None],
        release: Callable[[HttpRequest], None],
        capture: "Capture | None",
        tracing: Tracing | None,
    ) -> None:
        self._spec = spec
        self._record = record
        self._release = release
        self._capture = capture
        self._tracing = tracing

    def conclude(self, request: HttpRequest) -> None:
        """Give a reply its last headers and report it. It is called once, just before sending.

        A streamed reply is reported when `request.stream`, which is set here, has been closed.
        """
        reply, route = request.reply, request.route
        added = [("X-Request-Id", request.id)]
        has_cors = self._spec.cors_origins and route.has_cors and route.kind != "admin"
        if has_cors and reply.content_type != GRPC:
            added += cors_headers(self._spec, request)
        if reply.content_type is None:  # the predictor made the response, and its headers win
            taken = {name for name, _ in reply.headers} - {"vary"}
            added = [header for header in added if header[0].lower() not in taken]
        reply.headers += added
        if not request.is_admitted and request.failure is None:  # a probe, a scrape or a page
            return
        is_decoded = request.body is not None and request.failure is None
        if request.shows_timings and is_decoded:
            stages = (f"{x};dur={s * 1000:.3f}" for x, s in asdict(request.timings).items())
            reply.headers.append(("Server-Timing", ", ".join([*stages, *_step_timings(request)])))
        if self._capture and is_decoded and route is PREDICT_ROUTE:
            self._add_to_capture(request)
        status, seconds = reply.reported_status or reply.status, monotonic() - request.arrived
        timings = astuple(request.timings) if is_decoded else ()
        outcome = Outcome(status, seconds, request.tracked, timings, request.is_admitted)
        if reply.rest is None:
            self._report(request, outcome)
        else:
            request.stream = self._stream_and_report(request, reply.rest, outcome)
            next(request.stream)  # start the generator, or closing it would skip its `finally`

    def _stream_and_report(
        self, request: HttpRequest, rest: Generator[bytes], outcome: Outcome
    ) -> Generator[bytes]:
        """Yield a streamed body, which may raise HTTPError, and report how it has ended."""
        failure: HTTPError | None = CallerGone()  # unless it is read to its end
        try:
            yield b""
            yield request.reply.body
            yield from rest
            failure = None
        except HTTPError as error:
            failure = error
            if "stream-error=last" not in request.headers.get("prefer", ""):
                raise
            # A browser drops the last bytes of a connection that is cut, and with them the error.
            yield b"\n\x1e" + error_reply(error).body
        finally:
            rest.close()
            self._report(request, replace(outcome, status=failure.status) if failure else outcome)
            if failure and failure.status >= 500:
                log_failure(failure, request.id)
            del failure  # its traceback refers to this frame

    def _add_to_capture(self, request: HttpRequest) -> None:
        """Capture a sample of predictions, but none whose status reflects the server's state."""
        status = request.reply.status
        is_about_server = status in (499, 503, 504) or (status == 404 and request.version)
        if self._capture and not is_about_server and self._capture.is_sampled():
            self._capture.add(request)

    def _report(self, request: HttpRequest, outcome: Outcome) -> None:
        if request.is_admitted:
            self._release(request)  # before the caller can send another
        if request.route.kind == "call" or request.route.is_counted:
            self._record(outcome)
        if request.span is not None and self._tracing:
            self._tracing.end(request.span, outcome)
        if access_logger.isEnabledFor(logging.INFO):  # never the query or headers: they hold keys
            path = request.path[:_MAX_LOGGED].encode("latin-1").decode(errors="replace")
            fields = {
                "client": request.client,
                "method": request.method[:_MAX_LOGGED],
                "path": escape(path),
                "status": outcome.status,
                "duration_ms": round(outcome.seconds * 1000, 3),
            }
            layout = "%s %s %s %d %.1f ms"
            log_request(
                access_logger, logging.INFO, request.id, layout, *fields.values(), fields=fields
            )


def _step_timings(request: HttpRequest) -> Iterator[str]:
    """Yield an entry of Server-Timing for each API that a request has called, with the total."""
    by_api: dict[str, list[float]] = {}
    for name, seconds in (request.tree and request.tree.seconds) or ():
        by_api.setdefault(name, []).append(seconds)
    for name, times in by_api.items():
        count = f';desc="{len(times)} calls"' if len(times) > 1 else ""
        yield f"call.{name};dur={sum(times) * 1000:.3f}{count}"
