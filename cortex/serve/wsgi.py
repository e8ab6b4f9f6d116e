"""Between WSGI's request and response and the plain ones that protocols use."""

import io
from collections.abc import Iterable, Iterator
from functools import lru_cache
from time import monotonic
from typing import Any

import flask
from flask.sessions import NullSession, SessionInterface

from cortex.lib.admission import Ticket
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
    """The engine's. Under any other WSGI server, such as Flask's test client, all are admitted."""
    head: Head | None = environ.get(HEAD)
    if head is None:
        headers = {key.removeprefix("HTTP_"): environ[key] for key in environ if "HTTP_" in key}
        method, path, now = environ["REQUEST_METHOD"], environ["PATH_INFO"], monotonic()
        name, timeout = request_id(headers.get("X_REQUEST_ID")), spec.limits.timeout
        deadline, client = timeout and now + timeout, environ.get("REMOTE_ADDR", "")
        head = Head(method, path, headers.get, client, 0, name, now, deadline, now, Ticket())
        environ[HEAD] = head
    return head


def read_body(environ: Environ, limit: int) -> bytes:
    length = int(environ.get("CONTENT_LENGTH") or 0)
    if length > limit:
        raise body_too_large(limit)
    stream = environ["wsgi.input"]
    # getvalue() hands over the buffer, where read() would copy it.
    data: bytes = stream.getvalue() if type(stream) is io.BytesIO else stream.read(length)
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
