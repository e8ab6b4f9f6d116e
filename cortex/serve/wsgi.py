"""Serves APIs under someone else's WSGI server, whose thread waits for each request."""

import ipaddress
import os
from collections.abc import Mapping
from functools import lru_cache, partial
from time import monotonic
from typing import Any

import flask
from werkzeug.exceptions import ClientDisconnected, RequestEntityTooLarge
from werkzeug.wsgi import get_content_length, get_input_stream

from cortex.core.group import ApiGroup
from cortex.core.http import (
    ENVIRON_KEY,
    HttpRequest,
    Route,
    body_too_large,
    headers_of_environ,
    request_id,
)
from cortex.lib.drift.report import DriftReport
from cortex.lib.errors import CallerGone, HTTPError, ServerFault
from cortex.lib.metrics.prometheus import ServerMetrics
from cortex.serve.access import Access
from cortex.serve.app import VIEW, Environ, Response, create_app
from cortex.serve.dispatch import Dispatcher, serve_and_wait
from cortex.serve.engines.sockets import listening_addresses
from cortex.serve.served_api import process_metrics
from cortex.serve.tracing import Tracing
from cortex.serve.workers.status import TF_SERVING_DOWN

_ADDED_ROUTE = Route("", "", "query", has_cors=False)
_FLUSH_SECONDS = 3.0
_FORKED = (
    "cortex.create_app ran before this process was forked; call it in each worker (no --preload)"
)


class WsgiMiddleware:
    """Puts the dispatcher's keys, limits and metrics around the Flask app, which is `app`.

    `local` is the access for a server that listens only on loopback, and `public` for any other.
    It is also the dispatcher's `Host`, with `why_not_ready` and `scrape`.
    """

    def __init__(
        self, group: ApiGroup, public: Access, local: Access, tracing: Tracing | None = None
    ) -> None:
        self._group = group
        self._public, self._local = public, local
        self._pid = os.getpid()
        self._metrics = ServerMetrics({x.name: x.max_classes for x in group.server.apis})
        self._dispatcher = Dispatcher(group.server, public, self, group.served, tracing)
        for name, api in group.apis.items():
            api.drift.connect(partial(self._drift_reports, name))
        self.app = create_app(self._dispatcher, self._serve)
        self.app.before_request(self._guard_added_routes)
        self.app.teardown_request(self._release)

    def why_not_ready(self) -> str | None:
        return None if any(api.ready for api in self._group.served) else TF_SERVING_DOWN

    def scrape(self) -> bytes:
        self._collect_metrics()
        return self._metrics.text(lambda _: {})

    def close(self) -> None:
        """Send the last metrics and captures, and end the idle threads."""
        if os.getpid() == self._pid:
            self._dispatcher.close()
            self._group.close(_FLUSH_SECONDS)

    def _collect_metrics(self) -> None:
        snapshots = process_metrics(self._group, self._dispatcher, {}, with_drift=True)
        self._metrics.update(self._pid, 0, snapshots)

    def _drift_reports(self, api: str) -> list[DriftReport]:
        self._collect_metrics()
        return self._metrics.of(api).drift.reports()

    def _serve(self, environ: Environ) -> HttpRequest:
        request = environ[ENVIRON_KEY] = _request_of(environ)
        if os.getpid() != self._pid:  # a fork has none of the predictor's threads
            self._dispatcher.refuse(request, ServerFault(_FORKED))
        else:
            access = self._access_for(environ)
            serve_and_wait(self._dispatcher, request, lambda: self._body(environ), access=access)
        return request

    def _guard_added_routes(self) -> Response | None:
        """Ask for the API's key on the routes that a user has added to the app."""
        if flask.request.endpoint not in (VIEW, None):
            request = _request_of(environ := flask.request.environ)
            request.route = _ADDED_ROUTE
            try:
                self._dispatcher.check_access(request, self._access_for(environ))
            except HTTPError as error:
                self._dispatcher.refuse(request, error)
                return Response(request)
        return None

    def _release(self, error: BaseException | None) -> None:
        """Free a request's place, in case a user's hook has failed before ours could run."""
        request = flask.request.environ.pop(ENVIRON_KEY, None)
        if request is not None and request.stream is None:
            self._dispatcher.release(request)

    def _access_for(self, environ: Environ) -> Access:
        return self._local if _is_on_loopback(environ) else self._public

    def _body(self, environ: Environ) -> bytes:
        limit = self._dispatcher.limits.max_body_size
        try:
            return get_input_stream(environ, max_content_length=limit + 1).read()
        except RequestEntityTooLarge:
            raise body_too_large(limit) from None
        except ClientDisconnected:
            raise CallerGone from None


def _request_of(environ: Environ) -> HttpRequest:
    headers = headers_of_environ(environ)
    return HttpRequest(
        environ["REQUEST_METHOD"],
        "/" + environ.get("PATH_INFO", "").lstrip("/"),
        environ.get("QUERY_STRING", ""),
        environ.get("REMOTE_ADDR", "").removeprefix("::ffff:"),
        get_content_length(environ) or 0,
        monotonic(),
        respond=lambda _: None,
        id=request_id(headers.get("x-request-id")),
        headers=headers,
    )


def _is_on_loopback(environ: Mapping[str, Any]) -> bool:
    """Tell whether the caller is on this machine, and the port is closed to other machines.

    WSGI does not give the address that the server has bound, so its sockets are looked at.
    """
    return _is_loopback(environ.get("REMOTE_ADDR", "")) and not _is_public(environ["SERVER_PORT"])


@lru_cache(maxsize=64)
def _is_public(port: str) -> bool:
    """Tell whether anything listens on this port at an address other than loopback."""
    addresses = listening_addresses(int(port)) if port.isdecimal() else []
    return not all(map(_is_loopback, addresses))


@lru_cache(maxsize=64)
def _is_loopback(text_or_packed: str | bytes) -> bool:
    try:
        address = ipaddress.ip_address(text_or_packed)
    except ValueError:  # a caller on a Unix socket has none
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
