"""Decides on each request as its headers arrive. Probes and refusals never reach a thread."""

from collections.abc import Callable
from time import monotonic
from typing import Protocol

from cortex.lib.errors import HTTPError, TimedOut, Unavailable
from cortex.lib.log import logger
from cortex.lib.metrics.outcome import Outcome
from cortex.lib.rate_limit import RateLimit
from cortex.lib.spec.api_spec import ApiSpec
from cortex.serve.access import Access
from cortex.serve.console.page import PAGE_ROUTES, page_reply
from cortex.serve.cors import allowed_origins
from cortex.serve.head import Head
from cortex.serve.protocols.http import Reply, body_too_large, error_reply, probe_reply, refusal
from cortex.serve.sending import Sending

PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
_WARNING_SECONDS = 10.0

# A reply that takes too long to be made on the engine's loop.
Later = Callable[[], Reply]


class Host(Protocol):
    """The process behind the door."""

    def unready(self) -> str | None:
        """Why the server as a whole is not ready, if it is not."""

    def models_unready(self) -> str | None:
        """The same, for a model that says so of itself."""

    def admit(self, head: Head) -> None:
        """Gives it a ticket, or raises Unavailable."""

    def record(self, outcome: Outcome) -> None: ...

    def metrics(self) -> bytes:
        """Of all workers. It waits for them, and may raise Unavailable."""


class Door:
    def __init__(self, spec: ApiSpec, access: Access, host: Host, *, warns: bool = True) -> None:
        self._spec = spec
        self._limits = spec.limits
        self._access = access
        self._host = host
        self._sending = Sending(spec, host.record)
        self._warnings = RateLimit(3 if warns else 0, _WARNING_SECONDS)

    def receive(self, head: Head, *, is_shut: bool = False) -> Reply | Later | None:
        """None if it is admitted."""
        found = head.found = head.found or self._sending.routes.find(head)
        head.is_local = self._access.is_local(head)
        route = head.route if head.method in ("GET", "HEAD") else None
        if route in ("/healthz", "/readyz") or (found and found.probe):
            problem = None if route == "/healthz" else self._host.unready()
            if found and found.probe:
                reply: Reply = found.probe(problem or self._host.models_unready())
            else:
                reply = probe_reply(problem)
            self._sending.add_headers(head, reply)
            return reply
        try:
            if route == "/metrics":
                self._access.check_host(head)
                return lambda: self._metrics(head)
            if route in PAGE_ROUTES and self._sending.routes.has_console:
                self._access.check_host(head)
                self._sending.add_headers(head, reply := page_reply(head.path))
                return reply
            self._check_access(head)
            if head.length > self._limits.max_body_size:
                raise body_too_large(self._limits.max_body_size)
            if is_shut:
                raise Unavailable("the server is stopping; try again")
            self._host.admit(head)
        except HTTPError as error:
            return self.refuse(head, error)
        if not found and head.ticket and head.route.startswith("/console/"):
            head.ticket.has_begun = True  # or the page would plot itself as the queue
        if not found or found.kind != "admin":  # a load takes as long as it does
            head.deadline = self._limits.timeout and head.arrived + self._limits.timeout
        return None

    def turn_away(self, head: Head) -> Reply | None:
        """For a stream, before its first request: the refusal, if its caller may not be here."""
        try:
            self._check_access(head)
        except HTTPError as error:
            return self.refuse(head, error)
        return None

    def refuse(self, head: Head, error: HTTPError) -> Reply:
        """Also for a request that was admitted, and that the app will not answer."""
        if isinstance(error, Unavailable | TimedOut) and self._warnings.allows():
            logger.warning("answering %d: %s", error.status, error.message)
        head.found = head.found or self._sending.routes.find(head)
        reply = refusal(error, head)
        self._sending.add_headers(head, reply)
        seconds, was_admitted = monotonic() - head.arrived, head.ticket is not None
        self._sending.report(head, Outcome(error.status, seconds, was_admitted=was_admitted))
        return reply

    def _check_access(self, head: Head) -> None:
        self._access.check_host(head)
        self._access.check_origin(head, allowed_origins(self._spec, head))
        if head.found:
            is_admin = head.found.kind == "admin"
        else:
            is_admin = head.path.startswith("/admin/") and head not in self._sending.routes
        if is_admin:
            self._access.check_admin(head)
        else:
            self._access.check_caller(head)

    def _metrics(self, head: Head) -> Reply:
        try:
            reply = Reply(200, self._host.metrics(), PROMETHEUS)
        except Unavailable as error:
            reply = error_reply(error)
        self._sending.add_headers(head, reply)
        return reply
