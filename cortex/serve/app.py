"""The Flask app: routes, errors, and the `after_request` hook that feeds the metrics."""

from collections.abc import Sequence
from time import perf_counter

import flask
from msgspec import Struct
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from cortex.lib.api import Api
from cortex.lib.call import Request
from cortex.lib.errors import HTTPError, ServerFault
from cortex.lib.log import logger
from cortex.lib.metrics.recorder import Outcome
from cortex.lib.predictor.tracebacks import log_failure
from cortex.lib.tensor.json_writer import write_json
from cortex.serve.cors import cors_headers
from cortex.serve.probes import InFlight
from cortex.serve.protocols.cortex import predict as protocol
from cortex.serve.protocols.http import HttpRequest, Reply, request_id
from cortex.serve.wsgi import Environ, NoSessions, ReplyResponse, RequestHeaders, read_body

_PREDICTION = "cortex.prediction"


class _Prediction(Struct):
    """How far one POST came, for the hook to report."""

    id: str
    started: float
    request: Request | None = None
    tracked: Sequence[object] = ()


def create_app(api: Api, in_flight: InFlight | None = None) -> flask.Flask:
    app = flask.Flask("cortex.serve", static_folder=None)
    app.session_interface = NoSessions()
    app.url_map.strict_slashes = False
    app.url_map.merge_slashes = False
    spec = api.spec
    routes = {"/predict", "/", spec.endpoint or "/"}

    def predict() -> ReplyResponse:
        environ = _environ()
        state = _Prediction(request_id(environ.get("HTTP_X_REQUEST_ID")), perf_counter())
        environ[_PREDICTION] = state
        ended = in_flight.begin(state.id) if in_flight else None
        reply = None
        try:
            data = read_body(environ, spec.limits.max_body_size)
            http = HttpRequest(state.id, RequestHeaders(environ), environ["QUERY_STRING"], data)
            state.request = request = protocol.decode(http, spec)
            result = api.call(request)
            reply = protocol.encode(result)
            state.tracked = result.tracked
        except HTTPError as error:
            reply = failure(error, state.id)
        finally:
            if ended and not (reply and reply.rest):
                ended()
        return ReplyResponse(reply, state.id, ended)

    def failure(error: HTTPError, request: str) -> Reply:
        """A caller's own mistakes are not logged, unless the reply keeps them from the caller."""
        reply = protocol.encode_error(error, api)
        if max(error.status, reply.status) >= 500:
            log_failure(error, request)
        return reply

    def summary() -> ReplyResponse:
        return ReplyResponse(protocol.summary(api))

    def preflight() -> ReplyResponse:
        allow = ("Allow", "GET, HEAD, POST, OPTIONS")
        return ReplyResponse(Reply(spec.dialect.preflight_status, b"", "text/plain", [allow]))

    for route in routes:
        for method, view in (("POST", predict), ("GET", summary), ("OPTIONS", preflight)):
            app.add_url_rule(route, None, view, methods=[method], provide_automatic_options=False)

    def signature() -> ReplyResponse:
        return ReplyResponse(protocol.signature(api))

    if spec.dialect.signature_route:
        for route in {f"{route}/signature" for route in routes - {"/"}} - routes:
            app.add_url_rule(route, None, signature, provide_automatic_options=False)
            routes.add(route)

    @app.get("/healthz", provide_automatic_options=False)
    def alive() -> ReplyResponse:
        return _json(200, {"ok": True})

    @app.get("/readyz", provide_automatic_options=False)
    def ready() -> ReplyResponse:
        return _json(200, {"ok": True}) if api.ready else _json(503, {"error": "stopping"})

    @app.errorhandler(HTTPException)
    def no_route(error: HTTPException) -> ReplyResponse:
        if not isinstance(error, MethodNotAllowed):
            return _json(error.code or 500, {"error": f"{error.name.lower()}; POST to /predict"})
        allowed = ", ".join(sorted(error.valid_methods or ()))
        response = _json(405, {"error": f"method not allowed; use {allowed}"})
        response.reply.headers.append(("Allow", allowed))
        return response

    @app.errorhandler(Exception)
    def fault(error: Exception) -> ReplyResponse:
        state = _environ().get(_PREDICTION)
        request = state.id if state else "-"
        if isinstance(error, HTTPError):
            return ReplyResponse(failure(error, request))
        logger.error("[%s] the request failed", request, exc_info=error)
        fault = ServerFault("internal server error; the server's log has the cause")
        return ReplyResponse(protocol.encode_error(fault, api))

    @app.after_request
    def report(response: ReplyResponse) -> ReplyResponse:
        environ, reply = _environ(), response.reply
        # Left in place it would close a cycle, and hold the body until the next collection.
        state: _Prediction | None = environ.pop(_PREDICTION, None)
        ours = [
            ("X-Request-Id", state.id if state else request_id(environ.get("HTTP_X_REQUEST_ID")))
        ]
        if spec.cors_origins and (environ["PATH_INFO"].rstrip("/") or "/") in routes:
            asked = environ.get("HTTP_ACCESS_CONTROL_REQUEST_HEADERS", "")
            ours += cors_headers(spec, environ.get("HTTP_ORIGIN", ""), asked)
        if reply.content_type is None:  # the predictor's own response, whose headers stand
            theirs = {name for name, _ in reply.headers} - {"vary"}
            ours = [header for header in ours if header[0].lower() not in theirs]
        reply.headers += ours
        if state is not None:
            if state.request and state.request.debug:
                reply.headers.append(
                    ("Server-Timing", protocol.server_timing(state.request.timings))
                )
            api.record(Outcome(reply.status, perf_counter() - state.started, state.tracked))
        return response

    return app


def _environ() -> Environ:
    return flask.request.environ


def _json(status: int, body: object) -> ReplyResponse:
    return ReplyResponse(Reply(status, write_json(body)))
