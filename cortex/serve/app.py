"""Creates the Flask app, with the view that returns replies and the hook that reports them."""

from collections.abc import Callable, Iterable
from typing import Any

import flask
from flask.sessions import NullSession, SessionInterface
from werkzeug.exceptions import HTTPException
from werkzeug.routing import Rule

from cortex.core.http import HttpRequest, status_line
from cortex.serve.dispatch import Dispatcher

Environ = dict[str, Any]

VIEW = "answer"


def create_app(dispatcher: Dispatcher, serve: Callable[[Environ], HttpRequest]) -> flask.Flask:
    """Return the app. `serve` gives the answered request for an environ.

    Our Waitress engine enters the app only once the reply is ready, so no thread waits in it.
    Under another WSGI server, `serve` dispatches the request and waits.
    """
    app = flask.Flask("cortex.serve", static_folder=None)
    app.session_interface = _NoSessions()
    app.url_map.merge_slashes = app.url_map.strict_slashes = False  # no path is redirected

    def answer(**_: object) -> Response:
        return Response(serve(flask.request.environ))

    # Every path and method goes to one view, since the dispatcher has its own route table.
    for path in (*dispatcher.routes.endpoints, "/<path:rest>"):
        app.url_map.add(Rule(path, endpoint=VIEW))
    app.view_functions[VIEW] = answer

    @app.errorhandler(HTTPException)
    def answer_unmatched(error: HTTPException) -> Response | HTTPException:
        """Answer a path that no rule matches. An error from a user's own hook is left as it is."""
        return answer() if error is flask.request.routing_exception else error

    @app.after_request
    def report(response: flask.Response) -> flask.Response:
        """Send the request's latency, status and predicted class to statsd and Prometheus."""
        if type(response) is Response:
            dispatcher.conclude(response.request)
        return response

    return app


class Response(flask.Response):
    """Sends a finished reply, without the header checks and rewrites that Werkzeug would make."""

    def __init__(self, request: HttpRequest) -> None:
        self.request = request

    def __call__(self, environ: Environ, start_response: Any) -> Iterable[bytes]:
        reply, stream = self.request.reply, self.request.stream
        headers = [("Content-Type", reply.content_type)] if reply.content_type else []
        if stream is None:
            headers.append(("Content-Length", str(len(reply.body))))
        start_response(status_line(reply.status), headers + reply.headers)
        return stream or (() if self.request.method == "HEAD" else (reply.body,))


class _NoSessions(SessionInterface):
    """Spares each request the cookie session that nothing here uses."""

    _SESSION = NullSession()

    def open_session(self, app: flask.Flask, request: flask.Request) -> NullSession:
        return self._SESSION

    def save_session(self, app: flask.Flask, session: Any, response: flask.Response) -> None:
        """Do nothing, as there is no session to save."""
