"""The Flask app: routes, errors, and the `after_request` hook that feeds the metrics."""

import logging
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

import flask
from msgspec import Struct
from msgspec.structs import astuple, replace
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from cortex.lib.api import Api
from cortex.lib.call import Request
from cortex.lib.errors import HTTPError, ServerFault, Unavailable
from cortex.lib.log import log_request, logger
from cortex.lib.metrics.outcome import Outcome
from cortex.lib.predictor.tracebacks import log_failure
from cortex.lib.rate_limit import RateLimit
from cortex.serve.protocols.cortex import predict as protocol
from cortex.serve.protocols.http import HttpRequest, Reply, error_reply, probe_reply
from cortex.serve.sending import Sending
from cortex.serve.tracing import Tracing
from cortex.serve.workers.board import MODELS_AWAY
from cortex.serve.wsgi import Environ, NoSessions, ReplyResponse, RequestHeaders, head_of, read_body

_PREDICTION = "cortex.prediction"


class _Prediction(Struct):
    """How far one POST came, for the hook to report."""

    request: Request | None = None
    tracked: Sequence[object] = ()
    span: Any = None


def create_app(api: Api, tracing: Tracing | None = None) -> flask.Flask:
    """Keys, admission and `/metrics` are the door's, which an engine puts in front of this."""
    app = flask.Flask("cortex.serve", static_folder=None)
    app.session_interface = NoSessions()
    app.url_map.strict_slashes = False
    app.url_map.merge_slashes = False
    spec = api.spec
    sending = Sending(spec, api.record)
    outage_lines = RateLimit(10, 1.0)

    def predict() -> ReplyResponse:
        environ = _environ()
        head, headers = head_of(environ, spec), RequestHeaders(environ)
        environ[_PREDICTION] = state = _Prediction(span=tracing and tracing.begin(head, headers))
        try:
            data = read_body(environ, spec.limits.max_body_size)
            request = protocol.decode(
                HttpRequest(head, headers, environ["QUERY_STRING"], data), spec
            )
            if tracing:
                request = replace(request, scope=partial(tracing.scope, state.span))
            state.request = request
            result = api.call(request)
            reply = protocol.encode(result)
            state.tracked = result.tracked
        except HTTPError as error:
            reply = failure(error, head.id)
        return ReplyResponse(reply)

    def failure(error: HTTPError, request: str) -> Reply:
        """A caller's own mistakes are not logged, unless the reply keeps them from the caller."""
        reply = protocol.encode_error(error, api)
        is_outage = isinstance(error, Unavailable)
        if max(error.status, reply.status) >= 500 and (not is_outage or outage_lines.allows()):
            log_failure(error, request)
        return reply

    def summary() -> ReplyResponse:
        return ReplyResponse(protocol.summary(api))

    def preflight() -> ReplyResponse:
        allow = ("Allow", "GET, HEAD, POST, OPTIONS")
        return ReplyResponse(Reply(spec.dialect.preflight_status, b"", "text/plain", [allow]))

    for route in sending.routes.predictions:
        for method, view in (("POST", predict), ("GET", summary), ("OPTIONS", preflight)):
            app.add_url_rule(route, None, view, methods=[method], provide_automatic_options=False)

    def signature() -> ReplyResponse:
        return ReplyResponse(protocol.signature(api))

    for route in sending.routes.signatures:
        app.add_url_rule(route, None, signature, provide_automatic_options=False)

    @app.get("/healthz", provide_automatic_options=False)
    def alive() -> ReplyResponse:
        return ReplyResponse(probe_reply(None))

    @app.get("/readyz", provide_automatic_options=False)
    def ready() -> ReplyResponse:
        return ReplyResponse(probe_reply(None if api.ready else MODELS_AWAY))

    @app.errorhandler(HTTPException)
    def no_route(error: HTTPException) -> ReplyResponse:
        if not isinstance(error, MethodNotAllowed):
            problem = f"{error.name.lower()}; POST to /predict"
            return ReplyResponse(error_reply(HTTPError(error.code or 500, problem)))
        allowed = ", ".join(sorted(error.valid_methods or ()))
        reply = error_reply(HTTPError(405, f"method not allowed; use {allowed}"))
        reply.headers.append(("Allow", allowed))
        return ReplyResponse(reply)

    @app.errorhandler(Exception)
    def fault(error: Exception) -> ReplyResponse:
        request = head_of(_environ(), spec).id
        if isinstance(error, HTTPError):
            return ReplyResponse(failure(error, request))
        log_request(logger, logging.ERROR, request, "the request failed", exc_info=error)
        fault = ServerFault("internal server error; the server's log has the cause")
        return ReplyResponse(protocol.encode_error(fault, api))

    @app.after_request
    def report(response: ReplyResponse) -> ReplyResponse:
        environ, reply = _environ(), response.reply
        head = head_of(environ, spec)
        # Left in place it would close a cycle, and hold the body until the next collection.
        state = environ.pop(_PREDICTION, None) or _Prediction()
        request, seconds = state.request, monotonic() - head.arrived
        stages = astuple(request.timings) if request else ()
        response.is_late = is_late = not (head.ticket and head.ticket.claim())

        def ended(failure: HTTPError | None) -> None:
            status = 504 if is_late else failure.status if failure else reply.status
            outcome = Outcome(status, seconds, state.tracked, stages)
            if tracing and state.span:
                tracing.end(state.span, outcome)
            if not is_late:  # or the engine has answered, and reported that
                sending.report(head, outcome)
            if failure and failure.status >= 500:
                log_failure(failure, head.id)

        sending.add_headers(head, reply)
        if request and request.debug:
            reply.headers.append(("Server-Timing", protocol.server_timing(request.timings)))
        if reply.rest is None or is_late:
            ended(None)
        else:
            response.stream_ended = ended
        return response

    return app


def _environ() -> Environ:
    return flask.request.environ
