"""The Flask app: routes, errors, and the `after_request` hook that feeds the metrics."""

from pathlib import Path

import flask
from msgspec import Struct
from werkzeug.exceptions import HTTPException, MethodNotAllowed

from cortex.lib.api import Api
from cortex.lib.crew import waiting
from cortex.lib.errors import Forbidden, HTTPError
from cortex.serve.answering import Answer, Answering
from cortex.serve.console.blueprint import console
from cortex.serve.engine.contract import DELIVER
from cortex.serve.protocols.cortex import predict as protocol
from cortex.serve.protocols.http import HttpRequest, Reply, error_reply, probe_reply
from cortex.serve.routes import TOPS
from cortex.serve.tracing import Tracing
from cortex.serve.workers.board import MODELS_AWAY
from cortex.serve.wsgi import LeanFlask, RequestHeaders, Response, head_of, read_body

_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_ID_METHODS = ("GET", "OPTIONS")


class Site(Struct, frozen=True):
    """What the console and the API's description say of the server around it."""

    needs_key: bool = False
    state_dir: Path | None = None


def create_app(api: Api, tracing: Tracing | None = None, site: Site | None = None) -> flask.Flask:
    """Keys, admission and `/metrics` are the door's, which an engine puts in front of this."""
    app = LeanFlask("cortex.serve", static_folder=None)
    app.url_map.strict_slashes = False
    app.url_map.merge_slashes = False
    spec, answering, site = api.spec, Answering(api, tracing), site or Site()

    def respond(reply: Reply) -> Response:
        return Response(Answer(head_of(flask.request.environ, spec), reply))

    def translate(**_: str) -> Response:
        """Every protocol's routes lead here."""
        environ = flask.request.environ
        head = head_of(environ, spec)
        if head.found is None and (found := answering.routes.find(head)):  # there is no door
            if found.probe:
                return respond(found.probe(None if api.ready else MODELS_AWAY))
            if found.kind == "admin":
                raise Forbidden("routes that change the server need `cortex serve`")
            head.found = found
        if head.found is None:
            flask.abort(404)
        data = read_body(environ, spec.limits.max_body_size)
        http = HttpRequest(head, RequestHeaders(environ), environ["QUERY_STRING"], data)
        if (deliver := environ.get(DELIVER)) is None:
            return Response(answering.call(http))
        return Response(answering.begin(http, lambda answer: deliver(Response(answer))))

    def summary() -> Response:
        head = head_of(flask.request.environ, spec)
        if answering.routes.find(head):
            return translate()
        return respond(protocol.summary(api, head.route == "/"))

    def preflight() -> Response:
        allow = ("Allow", "GET, HEAD, POST, OPTIONS")
        return respond(Reply(spec.dialect.preflight_status, b"", "text/plain", [allow]))

    for route in answering.routes.predictions:
        for method, view in (("POST", translate), ("GET", summary), ("OPTIONS", preflight)):
            app.add_url_rule(route, None, view, methods=[method], provide_automatic_options=False)
        if answering.routes.takes_jobs:
            app.add_url_rule(
                route, None, translate, methods=["DELETE"], provide_automatic_options=False
            )
        if answering.routes.takes_requests:
            app.add_url_rule(f"{route.rstrip('/')}/<id>", None, translate, methods=_ID_METHODS)

    for rule in (each for top in TOPS for each in (f"/{top}", f"/{top}/<path:rest>")):
        if rule not in answering.routes.predictions:
            app.add_url_rule(rule, None, translate, methods=_METHODS)

    def signature() -> Response:
        return respond(protocol.signature(api))

    for route in answering.routes.signatures:
        app.add_url_rule(route, None, signature, provide_automatic_options=False)

    def models() -> Response:
        with waiting():
            return respond(protocol.models(api))

    def openapi() -> Response:
        from cortex.serve.openapi import describe_api

        return respond(describe_api(api, site.needs_key))

    for route, view in (("/models", models), ("/openapi.json", openapi)):
        if route not in answering.routes.predictions:  # the API's own endpoint comes first
            app.add_url_rule(route, None, view, provide_automatic_options=False)

    if answering.routes.has_console:
        app.register_blueprint(console(api, site.state_dir, respond))

    @app.post("/admin/models/<name>/<any(promote, reject):word>", provide_automatic_options=False)
    def decide(name: str, word: str) -> Response:
        if not head_of(flask.request.environ, spec).path.startswith("/admin/"):
            flask.abort(404)  # Flask forgives slashes in front, and the door has asked for no key
        with waiting():
            return respond(protocol.verdict(api, name, word == "promote"))

    @app.get("/healthz", provide_automatic_options=False)
    def alive() -> Response:
        return respond(probe_reply(None))

    @app.get("/readyz", provide_automatic_options=False)
    def ready() -> Response:
        return respond(probe_reply(None if api.ready else MODELS_AWAY))

    @app.errorhandler(HTTPException)
    def no_route(error: HTTPException) -> Response:
        if not isinstance(error, MethodNotAllowed):
            problem = f"{error.name.lower()}; POST to /predict"
            return respond(error_reply(HTTPError(error.code or 500, problem)))
        allowed = ", ".join(sorted(error.valid_methods or ()))
        reply = error_reply(HTTPError(405, f"method not allowed; use {allowed}"))
        reply.headers.append(("Allow", allowed))
        return respond(reply)

    @app.errorhandler(Exception)
    def fault(error: Exception) -> Response:
        return respond(answering.failure(error, head_of(flask.request.environ, spec)))

    @app.after_request
    def report(response: Response) -> Response:
        if response.answer is not None:  # or the same is done once it has come
            answering.conclude(response.answer)
        return response

    return app
