"""What every reply is given on its way out, whoever made it: headers, metrics, a log line."""

import logging
from collections.abc import Callable

from cortex.lib.log import access_logger, escape, log_request
from cortex.lib.metrics.outcome import Outcome
from cortex.lib.spec.api_spec import ApiSpec
from cortex.serve.cors import cors_headers
from cortex.serve.head import Head
from cortex.serve.protocols.grpc import GRPC
from cortex.serve.protocols.http import Reply
from cortex.serve.routes import Routes

_MAX_LOGGED = 200


class Sending:
    def __init__(self, spec: ApiSpec, record: Callable[[Outcome], None]) -> None:
        self.routes = Routes(spec)
        self._spec = spec
        self._record = record

    def add_headers(self, head: Head, reply: Reply) -> None:
        ours = [("X-Request-Id", head.id)]
        if self._spec.cors_origins and head in self.routes and reply.content_type != GRPC:
            ours += cors_headers(self._spec, head)
        if reply.content_type is None:  # the predictor's own response, whose headers stand
            theirs = {name for name, _ in reply.headers} - {"vary"}
            ours = [header for header in ours if header[0].lower() not in theirs]
        reply.headers += ours

    def report(self, head: Head, outcome: Outcome) -> None:
        if head.is_counted():
            self._record(outcome)
        if access_logger.isEnabledFor(logging.INFO):  # never the query or headers: they hold keys
            fields = {
                "client": head.client,
                "method": head.method[:_MAX_LOGGED],
                "path": escape(head.path[:_MAX_LOGGED].encode("latin-1").decode(errors="replace")),
                "status": outcome.status,
                "duration_ms": round(outcome.seconds * 1000, 3),
            }
            layout = "%s %s %s %d %.1f ms"
            log_request(
                access_logger, logging.INFO, head.id, layout, *fields.values(), fields=fields
            )
