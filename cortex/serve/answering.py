"""From a whole request to its reply and its metrics, the same under either engine."""

import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from time import monotonic
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple, replace

from cortex.lib.api import Api
from cortex.lib.call import Request, Result
from cortex.lib.crew import waiting
from cortex.lib.errors import CallerGone, HTTPError, ServerFault, Unavailable
from cortex.lib.log import log_request, logger
from cortex.lib.metrics.outcome import Outcome
from cortex.lib.predictor.tracebacks import log_failure
from cortex.lib.rate_limit import RateLimit
from cortex.serve.engine.contract import StreamBroken
from cortex.serve.head import Head
from cortex.serve.protocols.calls import encode, translator
from cortex.serve.protocols.cortex.examples import exchange
from cortex.serve.protocols.cortex.predict import server_timing
from cortex.serve.protocols.http import HttpRequest, Reply
from cortex.serve.sending import Sending
from cortex.serve.tracing import Tracing

_NO_REPLY = Reply(500, b"")
_OWN = "cortex.predict"


class Chunks:
    """A streamed body. It raises StreamBroken if it fails, and is reported when it is closed."""

    def __init__(
        self, first: bytes, rest: Generator[bytes], ended: Callable[[HTTPError | None], None]
    ) -> None:
        self._first, self._rest, self._ended = first, rest, ended
        self.failure: HTTPError | None = CallerGone()  # unless it is read to its end

    def __iter__(self) -> Iterator[bytes]:
        yield self._first
        try:
            yield from self._rest
        except HTTPError as error:
            self.failure = error
            raise StreamBroken from None
        self.failure = None

    def close(self) -> None:
        self._rest.close()
        self._ended(self.failure)


class Answer(Struct):
    head: Head
    reply: Reply
    span: Any = None
    request: Request | None = None
    tracked: Sequence[object] = ()
    captured: HttpRequest | None = None  # if it has been drawn for that
    # `conclude` sets these.
    is_late: bool = False  # the engine has answered in its place
    stream: Chunks | None = None  # to be sent in place of the reply's body


class Answering:
    """Nothing here raises: a failure becomes the reply."""

    def __init__(self, api: Api, tracing: Tracing | None) -> None:
        self._api = api
        self._tracing = tracing
        self._sending = Sending(api.spec, api.record)
        self._outage_lines = RateLimit(10, 1.0)
        self.routes = self._sending.routes

    def call(self, http: HttpRequest) -> Answer:
        answer = Answer(http.head, _NO_REPLY)
        try:
            if http.route.kind != "call":
                answer.reply = self._look_up(http)
            elif (request := self._decode(answer, http)) is not None:
                self._encode(answer, self._api.call(request))
        except Exception as error:
            answer.reply = self.failure(error, http.head)
        return answer

    def begin(self, http: HttpRequest, deliver: Callable[[Answer], None]) -> Answer | None:
        """As `call`, with None in place of a wait. The crew then concludes it, and delivers it."""
        if http.route.kind != "call":
            return self.call(http)
        answer = Answer(http.head, _NO_REPLY)
        try:
            if (request := self._decode(answer, http)) is None:
                return answer
            if (result := self._api.begin(request, partial(self._settle, answer, deliver))) is None:
                return None
            self._encode(answer, result)
        except Exception as error:
            answer.reply = self.failure(error, http.head)
        return answer

    def explain(self, error: HTTPError, head: Head) -> Reply:
        name = head.found.protocol if head.found else _OWN
        return translator(name).encode_error(error, head, self._api)

    def failure(self, error: BaseException, head: Head) -> Reply:
        if isinstance(error, HTTPError):
            try:
                return self._refusal(error, head)
            except Exception as second:  # it may quote user code's error, whose __str__ may fail
                return self._fault(second, head)
        return self._fault(error, head)

    def conclude(self, answer: Answer) -> None:
        """Just before it is sent: gives it its headers, and reports it."""
        head, reply, request = answer.head, answer.reply, answer.request
        seconds = monotonic() - head.arrived
        stages = astuple(request.timings) if request else ()
        answer.is_late = not (head.ticket and head.ticket.claim())
        if answer.captured and request and not answer.is_late:
            self._capture(answer.captured, request, reply)
        self._sending.add_headers(head, reply)
        if request and request.debug:
            reply.headers.append(("Server-Timing", server_timing(request.timings)))
        outcome = Outcome(504 if answer.is_late else reply.status, seconds, answer.tracked, stages)
        if reply.rest is not None and not answer.is_late:
            ended = partial(self._stream_ended, head, answer.span, outcome)
            answer.stream = Chunks(reply.body, reply.rest, ended)
            return
        if reply.rest is not None:
            reply.rest.close()
        if self._tracing and answer.span:
            self._tracing.end(answer.span, outcome)
        if not answer.is_late:  # or the engine has reported its own answer
            self._sending.report(head, outcome)

    def _capture(self, http: HttpRequest, request: Request, reply: Reply) -> None:
        """Not what says more of the server's state than of the request."""
        is_retired = reply.status == 404 and request.version
        if self._api.capture and reply.status not in (499, 503, 504) and not is_retired:
            self._api.capture.add(exchange(http, request, reply))

    def _refusal(self, error: HTTPError, head: Head) -> Reply:
        """A caller's own mistakes are not logged, unless the reply keeps them from the caller."""
        reply = self.explain(error, head)
        is_outage = isinstance(error, Unavailable)
        if max(error.status, reply.status) >= 500 and (
            not is_outage or self._outage_lines.allows()
        ):
            log_failure(error, head.id)
        return reply

    def _fault(self, error: BaseException, head: Head) -> Reply:
        log_request(logger, logging.ERROR, head.id, "the request failed", exc_info=error)
        fault = ServerFault("internal server error; the server's log has the cause")
        return self.explain(fault, head)

    def _look_up(self, http: HttpRequest) -> Reply:
        with waiting(indefinitely=http.route.kind == "admin"):
            return translator(http.route.protocol).answer(http, self._api)

    def _decode(self, answer: Answer, http: HttpRequest) -> Request | None:
        """None if the answer has its reply already."""
        name, tracing = http.route.protocol, self._tracing
        if tracing is not None:
            answer.span = tracing.begin(http.head, http.headers)
        request = translator(name).decode(http, self._api)
        if isinstance(request, Reply):
            answer.reply = request
            return None
        if tracing is not None:
            request = replace(request, scope=partial(tracing.scope, answer.span))
        answer.request = request
        if (capture := self._api.capture) is not None and name == _OWN and capture.is_drawn():
            answer.captured = http
        return request

    def _encode(self, answer: Answer, result: Result) -> None:
        if result.value.rest is None:
            answer.reply = encode(result)
        else:
            with waiting(indefinitely=True):  # for its first chunk
                answer.reply = encode(result)
        answer.tracked = result.tracked

    def _settle(
        self, answer: Answer, deliver: Callable[[Answer], None], result: Callable[[], Result]
    ) -> bool:
        try:
            self._encode(answer, result())
        except BaseException as error:  # a result's own code may call sys.exit
            answer.reply = self.failure(error, answer.head)
        self._api.crew.resume(partial(self._hand_over, answer, deliver))
        return True

    def _hand_over(self, answer: Answer, deliver: Callable[[Answer], None]) -> None:
        self.conclude(answer)
        deliver(answer)

    def _stream_ended(
        self, head: Head, span: Any, outcome: Outcome, failure: HTTPError | None
    ) -> None:
        outcome = replace(outcome, status=failure.status) if failure else outcome
        if self._tracing and span:
            self._tracing.end(span, outcome)
        self._sending.report(head, outcome)
        if failure and failure.status >= 500:
            log_failure(failure, head.id)
