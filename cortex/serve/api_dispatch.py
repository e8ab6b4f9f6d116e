"""Admits one API's requests under its own limits, and takes each from its body to its reply.

A small prediction is decoded and queued on the engine's thread, which never waits for a model or
for user code. Thread pools take large or compressed bodies, streams, and all other routes.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from cortex.config.spec import ApiSpec
from cortex.core.context import Result
from cortex.core.http import (
    HttpRequest,
    Reply,
    Route,
    Translators,
    body_too_large,
    error_reply,
    refusal,
)
from cortex.lib.errors import (
    HTTPError,
    InternalError,
    TimedOut,
    TooSlow,
    Unavailable,
    WouldBlock,
)
from cortex.lib.log import RateLimit, log_failure, log_request, logger
from cortex.lib.metrics.prometheus import Outcome
from cortex.lib.threads import ThreadPool
from cortex.serve.access import Access
from cortex.serve.admission import Admission
from cortex.serve.console.page import page_reply
from cortex.serve.reporting import Reporter
from cortex.serve.routes import SERVER_PROBE
from cortex.serve.tracing import Tracing

if TYPE_CHECKING:  # the supervisor has a dispatcher too, and must not import NumPy
    from cortex.compat.cortex.probes import InFlight
    from cortex.core.api import Api

PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"

_SMALL_BYTES = 16 * 1024  # a larger body is decoded off the engine's thread
_SMALL_CSV_BYTES = 1024  # CSV takes many times as long to read as JSON
_DECODING_THREADS, _QUERY_THREADS = 4, 8
_DEEP_QUEUE = 256  # with this many requests waiting, the engine may sleep between loop iterations
_WARNING_SECONDS = 10.0


class Host(Protocol):
    """Gives a dispatcher the readiness and the metrics of the server that it is part of."""

    def why_not_ready(self) -> str | None:
        """Return why the server as a whole is not ready, if it is not."""

    def scrape(self) -> bytes:
        """Return the Prometheus text of all workers. It waits, and may raise Unavailable."""


class ApiDispatcher:
    """Admits, answers and times out the requests to one API, or to a server's own routes.

    `apis` has that API, or all of the server's. If it is empty, no request is admitted.
    """

    def __init__(
        self,
        access: Access,
        host: Host,
        pool: ThreadPool,
        tracing: Tracing | None,
        in_flight_files: "InFlight | None",
        spec: ApiSpec,
        apis: Sequence["Api"],
        record: Callable[[Outcome], None],
    ) -> None:
        api = apis[0] if apis else None
        self.spec, self.apis, self.limits = spec, apis, spec.limits
        self.admission = Admission(spec.predictor.threads, spec.limits)
        capture = api.capture if api else None
        self.conclude = Reporter(spec, record, self.release, capture, tracing).conclude
        self._pool = pool  # for work that may wait long: loads and streams
        self._access = access
        self._host = host
        self._api: Any = api
        self._tracing = tracing
        self._in_flight_files = in_flight_files
        self._translators = api.translators if api else Translators()
        self._scrapes = ThreadPool("cortex-scrape", 1)
        self._queries = ThreadPool("cortex-query", _QUERY_THREADS)
        self._decoders = ThreadPool("cortex-decode", _DECODING_THREADS)
        # A decoded body is many times its bytes. So a large one needs a permit to be decoded, and
        # there are only as many permits as keep the executor busy.
        self._permits = threading.Semaphore(_max_decoded(api) if api else 0)
        self._permit_holders: set[HttpRequest] = set()  # each use is atomic under the GIL
        # With no API, refusals are expected and get no warning.
        self._warnings = RateLimit(3 if api else 0, _WARNING_SECONDS)
        self._outage_logs = RateLimit(10, 1.0)

    def close(self) -> None:
        """Let the threads of its pools end once they are idle."""
        for pool in (self._scrapes, self._queries, self._decoders):
            pool.close()

    def admit(self, request: HttpRequest, access: Access | None = None) -> bool:
        """Decide on a request by its headers. Return whether its body is wanted."""
        route = request.route
        try:
            self.check_access(request, access)
            if route.kind != "call" and self._answer_unqueued(request):
                return False
            if request.length > self.limits.max_body_size:
                raise body_too_large(self.limits.max_body_size)
            if self._api is None:
                problem = self._host.why_not_ready() or "the server is starting"
                raise Unavailable(f"{problem}; try again")
            request.on_done.append(self._on_outcome)
            self.admission.admit(request)
        except HTTPError as error:
            self.refuse(request, error)
            return False
        request.is_admitted = True
        if self.limits.timeout and route.kind != "admin":  # loading a model has no time limit
            request.deadline = request.arrived + self.limits.timeout
        if self._in_flight_files and (route.kind == "call" or route.is_counted):
            request.on_release = self._in_flight_files.begin(request.id)
        return True

    def check_access(self, request: HttpRequest, access: Access | None = None) -> None:
        """Raise HTTPError if the caller may not use the request's route."""
        (access or self._access).check(request, self.spec)

    def refuse(self, request: HttpRequest, error: HTTPError) -> None:
        """Answer with an error that has kept a request from being served."""
        if isinstance(error, Unavailable | TimedOut) and self._warnings.allows():
            logger.warning("answering %d: %s", error.status, error.message)
        request.failure = request.failure or error
        error.__traceback__ = None  # its frames refer to the request
        self._respond(request, refusal(error, request))

    def dispatch(self, requests: Sequence[HttpRequest]) -> None:
        """Start on admitted requests, whose `data` is now whole.

        All are decoded before any is queued, so that they can make one batch.
        """
        now, quick = monotonic(), []
        for request in self.admission.enqueue(requests):
            request.is_dispatched, request.since = True, now
            is_small = request.size <= _SMALL_BYTES and "content-encoding" not in request.headers
            if request.forward and is_small and request.route.kind == "call":
                self._forward(request)
                continue
            if (kind := request.route.kind) != "call" or request.forward:
                pool = self._pool if kind == "admin" else self._queries
                pool.start(self._answer_query, request)
                continue
            request.may_block = False
            if self._tracing is not None:
                request.span = self._tracing.begin(request)
                request.scope = partial(self._tracing.scope, request.span)
            if is_small and request.size > _SMALL_CSV_BYTES:
                is_small = "csv" not in request.headers.get("content-type", "").lower()
            if is_small and self._api.prepares_quickly:
                quick.append(request)
            else:
                request.resize = self.admission.resize
                self._decoders.start(self._submit_with_permit, request)
        if quick:
            self._submit(quick)

    def name_reader(self, route: Route) -> Callable[..., str | None] | None:
        """Return the `addressed_name` of a route's protocol, if it has one."""
        return getattr(self._translators[route.protocol], "addressed_name", None)

    def hand_over(self, request: HttpRequest) -> bool:
        """Let go of a request that is to be admitted anew. Return False if it has been answered."""
        try:
            request.on_done.pop()
        except IndexError:
            return False
        self._free(request)
        self.admission.admitted -= 1
        request.is_dispatched = False
        return True

    def release(self, request: HttpRequest) -> None:
        """Free all that an answered request holds. `conclude` calls it; a second call is safe."""
        request.is_gone, request.data = True, b""
        self._free(request)

    def _free(self, request: HttpRequest) -> None:
        self.admission.release(request)
        if (on_release := request.on_release) is not None:
            request.on_release = None
            on_release()

    def check_timeouts(self, now: float) -> None:
        """Cancel the requests that have passed a time limit. The engine calls it periodically."""
        for request, progress_at in self.admission.uploads.copy().items():
            is_late = request.deadline is not None and now > request.deadline
            if is_late or now > progress_at + self.limits.read_timeout:
                key = "timeout" if is_late else "read_timeout"
                request.cancel(TooSlow(f"the request came too slowly (limits.{key})"))
        for request in self.admission.requests.copy():
            # A stream that has begun has no `on_done`, and times its own chunks.
            if request.on_done and request.deadline is not None and now > request.deadline:
                request.cancel(TimedOut())

    def is_backed_up(self) -> bool:
        """Tell whether a pause of the engine would leave no thread idle, and hold up no stream."""
        is_deep = self._api is not None and self._api.executor.backlog() >= _DEEP_QUEUE
        return is_deep and not any(each.stream for each in self.admission.requests.copy())

    def in_flight(self) -> list[HttpRequest]:
        """Return the requests that have been admitted and not yet answered in full."""
        return [*self.admission.uploads.copy(), *self.admission.requests.copy()]

    def encode_error(self, error: HTTPError, request: HttpRequest) -> Reply:
        """Return an error's reply in the form of the request's protocol."""
        encode = getattr(self._translators[request.route.protocol], "encode_error", None)
        reply: Reply = encode(error, request, self._api) if encode else refusal(error, request)
        return reply

    def _answer_unqueued(self, request: HttpRequest) -> bool:
        """Answer a probe, a scrape or a console file, and return False for any other request."""
        route = request.route
        if route.probe is not None:
            problem = self._host.why_not_ready()
            if route.action != SERVER_PROBE and not all(x.repository.is_ready() for x in self.apis):
                problem = problem or "a model is not ready"
            self._respond(request, route.probe(problem))
        elif route.kind == "page":
            self._respond(request, page_reply(request.path.removeprefix(request.prefix)))
        elif route.kind == "metrics":
            self._scrapes.start(self._answer_scrape, request)
        return route.kind in ("probe", "page", "metrics")

    def _answer_scrape(self, request: HttpRequest) -> None:
        try:
            reply = Reply(200, b"" if request.is_gone else self._host.scrape(), PROMETHEUS)
        except Unavailable as error:
            reply = error_reply(error)
        self._respond(request, reply)

    def _forward(self, request: HttpRequest) -> bool:
        """Pass on a request whose body may name an API. Return False if it stays here."""
        forward, request.forward = request.forward, None
        try:
            return forward is not None and forward(request)
        except BaseException as error:
            self._pool.start(request.complete, error)
            return True

    def _answer_query(self, request: HttpRequest) -> None:
        if not request.is_gone and not self._forward(request):
            request.has_begun = True
            try:
                reply = self._translators[request.route.protocol].answer(request, self._api)
                request.complete(Result(reply, None))
            except BaseException as error:
                request.complete(error)

    def _submit(self, requests: Sequence[HttpRequest]) -> None:
        """Decode calls, and give them to the API."""
        api, decoded = self._api, []
        for request in requests:
            try:
                reply = self._translators[request.route.protocol].decode(request, api)
                if reply is None:
                    decoded.append(request)
                else:  # the protocol has answered without the predictor
                    request.complete(Result(reply, None))
            except BaseException as error:
                self._fail_or_retry(request, error)
        for request in decoded:
            try:
                api.submit(request)
            except BaseException as error:
                self._fail_or_retry(request, error)

    def _fail_or_retry(self, request: HttpRequest, error: BaseException) -> None:
        """Answer with the error. A call that only has to wait starts again on another thread."""
        if isinstance(error, WouldBlock):
            self._return_permit(request)
            request.may_block = True
            self._pool.start(self._submit, [request])
        else:  # an error's reply may hold an example, which takes a run of the model to make
            self._pool.start(request.complete, error)

    def _submit_with_permit(self, request: HttpRequest) -> None:
        if request.is_gone:
            return
        self._permits.acquire()
        self._permit_holders.add(request)
        if request.is_gone:
            self._return_permit(request)
            return
        now = monotonic()
        request.timings.queue, request.since = now - request.since, now
        self._submit([request])

    def _return_permit(self, request: HttpRequest) -> None:
        try:
            self._permit_holders.remove(request)
        except KeyError:
            return
        self._permits.release()

    def _on_outcome(self, request: HttpRequest, outcome: Result | BaseException) -> None:
        """Make the reply for an admitted request's outcome. Any thread may call this."""
        if self._permit_holders:
            self._return_permit(request)
        if type(outcome) is Result:
            reply, version, request.tracked = outcome.value, outcome.version, outcome.tracked
            if version is not None and version.isascii() and version.isprintable():
                reply.headers.append(("X-Model-Version", version))
            if reply.rest is None:
                self._respond(request, reply)
            else:
                self._pool.start(self._start_stream, request, reply)
        elif outcome is request.failure:  # the request was cancelled
            self.refuse(request, request.failure)
        else:
            assert isinstance(outcome, BaseException)
            self._respond(request, self._failure_reply(outcome, request))

    def _failure_reply(self, error: BaseException, request: HttpRequest) -> Reply:
        """Return the reply for a failure, and log the failure unless it is the caller's."""
        if isinstance(error, HTTPError):
            try:
                reply = self.encode_error(error, request)
                is_server_error = max(error.status, reply.status) >= 500
                is_outage = isinstance(error, Unavailable)  # which may fail every request
                if is_server_error and (not is_outage or self._outage_logs.allows()):
                    log_failure(error, request.id)
                return reply
            except Exception as encoding_error:  # __str__ of a user's exception may fail
                error = encoding_error
        log_request(logger, logging.ERROR, request.id, "the request failed", exc_info=error)
        return self.encode_error(InternalError(), request)

    def _start_stream(self, request: HttpRequest, reply: Reply) -> None:
        """Wait for a stream's first chunk, so that one which fails at once gets its status."""
        assert reply.rest is not None
        try:
            reply.body = next(reply.rest, b"")
        except BaseException as error:
            reply = self._failure_reply(error, request)
        self._respond(request, reply)

    def _respond(self, request: HttpRequest, reply: Reply) -> None:
        request.reply = reply
        request.respond(request)


def _max_decoded(api: "Api") -> int:
    """Return how many large requests may be decoded and unanswered at once.

    That is a batch for each of the executor's threads, one more batch that fills meanwhile, and
    one request for each decoding thread.
    """
    predictor, batching = api.predictor(), api.spec.batching
    is_batched = predictor.takes_batches or not predictor.has_code
    batch_size = batching.max_batch_size if batching and is_batched else 1
    return (api.spec.predictor.threads + 1) * batch_size + _DECODING_THREADS
