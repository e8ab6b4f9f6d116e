"""Between WSGI's request and response and the plain ones that protocols use."""

import io
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import lru_cache
from http import HTTPStatus
from typing import Any

import flask
from flask.sessions import NullSession, SessionInterface

from cortex.lib.errors import HTTPError
from cortex.lib.predictor.tracebacks import log_failure
from cortex.serve.protocols.http import Reply, body_too_large

Environ = dict[str, Any]

# An engine sets this key on a request whose body it stopped reading at the limit.
BODY_REFUSED = "cortex.body_refused"
# And this one to the headers with "_" in their names, by those names in lower case.
UNDERSCORED = "cortex.underscored_headers"

_UNPREFIXED = ("CONTENT_TYPE", "CONTENT_LENGTH")
_REASONS = {status.value: status.phrase for status in HTTPStatus}


@lru_cache(maxsize=256)
def _environ_key(name: str) -> str:
    key = name.upper().replace("-", "_")
    return key if key in _UNPREFIXED else "HTTP_" + key


class RequestHeaders(Mapping[str, str]):
    """Read-only, and blind to letter case. Names are listed in lower case."""

    __slots__ = ("_environ",)

    def __init__(self, environ: Environ) -> None:
        self._environ = environ

    def __getitem__(self, name: str) -> str:
        value: str | None = self.get(name)
        if value is None:
            raise KeyError(name)
        return value

    def get(self, name: str, default: Any = None) -> Any:
        if "_" in name and name.lower() in self._environ.get(UNDERSCORED, ()):
            return self._environ[UNDERSCORED][name.lower()]
        return self._environ.get(_environ_key(name), default)

    def getlist(self, name: str) -> list[str]:
        """At most one value: a repeated header's are joined with commas."""
        return [self[name]] if name in self else []

    def __iter__(self) -> Iterator[str]:
        keys = (key for key in self._environ if key.startswith("HTTP_") or key in _UNPREFIXED)
        yield from (key.removeprefix("HTTP_").replace("_", "-").lower() for key in keys)
        yield from self._environ.get(UNDERSCORED, ())

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))


def read_body(environ: Environ, limit: int) -> bytes:
    length = int(environ.get("CONTENT_LENGTH") or 0)
    if length > limit or BODY_REFUSED in environ:
        raise body_too_large(limit)
    stream = environ["wsgi.input"]
    # getvalue() hands over the buffer, where read() would copy it.
    data: bytes = stream.getvalue() if type(stream) is io.BytesIO else stream.read(length)
    return data


class ReplyResponse(flask.Response):
    """A finished reply. Skips the header checks and rewrites that Werkzeug makes for pages."""

    def __init__(
        self, reply: Reply, request: str = "-", ended: Callable[[], None] | None = None
    ) -> None:
        """`ended` is called when a stream closes."""
        self.reply = reply
        self._request = request
        self._ended = ended
        self._status_code = reply.status
        self._status = f"{reply.status} {_REASONS.get(reply.status, 'Error')}"

    def __call__(self, environ: Environ, start_response: Any) -> Iterable[bytes]:
        reply = self.reply
        headers = [("Content-Type", reply.content_type)] if reply.content_type else []
        if reply.rest is not None:
            start_response(self._status, headers + reply.headers)
            return _Stream(reply.body, reply.rest, self._request, self._ended)
        headers.append(("Content-Length", str(len(reply.body))))
        start_response(self._status, headers + reply.headers)
        return () if environ["REQUEST_METHOD"] == "HEAD" else (reply.body,)


class StreamBroken(Exception):
    """The status has been sent, so all that an engine can do is to cut the reply short."""


class _Stream:
    def __init__(
        self, first: bytes, rest: Generator[bytes], request: str, ended: Callable[[], None] | None
    ) -> None:
        self._first, self._rest, self._request, self._ended = first, rest, request, ended

    def __iter__(self) -> Iterator[bytes]:
        yield self._first
        try:
            yield from self._rest
        except HTTPError as error:
            log_failure(error, self._request)
            raise StreamBroken from None

    def close(self) -> None:
        self._rest.close()
        if self._ended:
            self._ended()


class NoSessions(SessionInterface):
    """Spares each request the cookie session that nothing here uses."""

    _SESSION = NullSession()

    def open_session(self, app: flask.Flask, request: flask.Request) -> NullSession:
        return self._SESSION

    def save_session(self, app: flask.Flask, session: Any, response: flask.Response) -> None:
        """There is nothing to save."""
