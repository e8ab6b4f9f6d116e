"""Between WSGI's request and response and the plain ones that protocols use."""

import io
from collections.abc import Iterable, Iterator
from functools import lru_cache
from time import monotonic
from typing import Any

import flask
from flask.sessions import NullSession, SessionInterface
from werkzeug.exceptions import ClientDisconnected, RequestEntityTooLarge
from werkzeug.wsgi import get_content_length, get_input_stream

from cortex.lib.admission import Ticket
from cortex.lib.errors import CallerGone
from cortex.lib.spec.api_spec import ApiSpec
from cortex.serve.answering import Answer
from cortex.serve.engine.contract import HEAD, UNDERSCORED, Deferred, StreamBroken
from cortex.serve.head import Head
from cortex.serve.headers import HeaderMapping
from cortex.serve.protocols.http import body_too_large, request_id, status_line

Environ = dict[str, Any]

_UNPREFIXED = ("CONTENT_TYPE", "CONTENT_LENGTH")


@lru_cache(maxsize=256)
def _environ_key(name: str) -> str:
    key = name.upper().replace("-", "_")
    return key if key in _UNPREFIXED else "HTTP_" + key


class RequestHeaders(HeaderMapping):
    __slots__ = ("_environ",)

    def __init__(self, environ: Environ) -> None:
        self._environ = environ

    def get(self, name: str, default: Any = None) -> Any:
        if "_" in name and name.lower() in self._environ.get(UNDERSCORED, ()):
            return self._environ[UNDERSCORED][name.lower()]
        return self._environ.get(_environ_key(name), default)

    def __iter__(self) -> Iterator[str]:
        keys = (key for key in self._environ if key.startswith("HTTP_") or key in _UNPREFIXED)
        yield from (key.removeprefix("HTTP_").replace("_", "-").lower() for key in keys)
        yield from self._environ.get(UNDERSCORED, ())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


def head_of(environ: Environ, spec: ApiSpec) -> Head:
    """The door's. With none in front of the app, all are admitted."""
    head: Head | None = environ.get(HEAD)
    if head is None:
        head, timeout = read_head(environ), spec.limits.timeout
        head.ticket, head.deadline = Ticket(), timeout and head.arrived + timeout
    return head


def read_head(environ: Environ) -> Head:
    """Under a WSGI server that is not one of our engines."""
    headers = {key[5:]: value for key, value in environ.items() if key.startswith("HTTP_")}
    method, path = environ["REQUEST_METHOD"], environ.get("PATH_INFO") or "/"
    client, length = environ.get("REMOTE_ADDR", ""), get_content_length(environ) or 0
    name, now = request_id(headers.get("X_REQUEST_ID")), monotonic()
    environ.setdefault("QUERY_STRING", "")
    environ[HEAD] = head = Head(method, path, headers.get, client, length, name, now)
    return head


def read_body(environ: Environ, limit: int) -> bytes:
    """Raises HTTPError."""
    stream = environ["wsgi.input"]
    if type(stream) is io.BytesIO:
        data = stream.getvalue()  # hands over the buffer, where read() would copy it
    else:
        try:
            data = get_input_stream(environ, max_content_length=limit + 1).read()
        except RequestEntityTooLarge:
            raise body_too_large(limit) from None
        except ClientDisconnected:
            raise CallerGone from None
    if len(data) > limit:
        raise body_too_large(limit)
    return data


class Response(flask.Response):
    """A finished reply. Skips the header checks and rewrites that Werkzeug makes for pages."""

    def __init__(self, answer: Answer | None) -> None:
        self.answer = answer

    def __call__(self, environ: Environ, start_response: Any) -> Iterable[bytes]:
        if (answer := self.answer) is None:
            raise Deferred
        if answer.is_late:
            raise StreamBroken
        reply, status = answer.reply, status_line(answer.reply.status)
        headers = [("Content-Type", reply.content_type)] if reply.content_type else []
        if answer.stream is not None:
            start_response(status, headers + reply.headers)
            return answer.stream
        headers.append(("Content-Length", str(len(reply.body))))
        start_response(status, headers + reply.headers)
        return () if environ["REQUEST_METHOD"] == "HEAD" else (reply.body,)


class _NoSessions(SessionInterface):
    """Spares each request the cookie session that nothing here uses."""

    _SESSION = NullSession()

    def open_session(self, app: flask.Flask, request: flask.Request) -> NullSession:
        return self._SESSION

    def save_session(self, app: flask.Flask, session: Any, response: flask.Response) -> None:
        """There is nothing to save."""


class LeanFlask(flask.Flask):
    session_interface = _NoSessions()
