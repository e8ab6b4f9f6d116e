"""Serves the port that has only metrics, from threads of the supervisor or of a queue worker."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from cortex.core.http import HttpRequest, Reply, error_reply
from cortex.lib.errors import HTTPError
from cortex.serve.access import Access
from cortex.serve.api_dispatch import PROMETHEUS

MAX_CONNECTIONS = 64
_IDLE_SECONDS = 5.0


def serve_metrics(
    listener: socket.socket, path: str, access: Access, scrape: Callable[[], bytes]
) -> None:
    """Answer each GET of `path` with `scrape()`, on daemon threads, until the process ends.

    A connection is closed after its reply, and at once if it is over the limit. Waitress would keep
    the first open and leave the second in the backlog, where each would delay later scrapes.
    """
    free_places = threading.Semaphore(MAX_CONNECTIONS)

    def reply_to(target: str, host: str) -> Reply:
        try:
            access.check_host(HttpRequest("GET", target, "", "", 0, 0.0, headers={"host": host}))
            if target.partition("?")[0].rstrip("/") != path.rstrip("/"):
                raise HTTPError(404, f"not found; this port has only {path}")
        except HTTPError as error:
            return error_reply(error)
        return Reply(200, scrape(), PROMETHEUS)

    class MetricsHandler(BaseHTTPRequestHandler):
        """Answers one request."""

        timeout = _IDLE_SECONDS

        def do_GET(self) -> None:
            """Send the metrics, or an error."""
            reply = reply_to(self.path, self.headers.get("Host", ""))
            self.send_response(reply.status)
            self.send_header("Content-Type", str(reply.content_type))
            self.send_header("Content-Length", str(len(reply.body)))
            self.end_headers()
            self.wfile.write(reply.body)

        def log_message(self, format: str, *args: object) -> None:
            """Log nothing, as for /metrics on the HTTP port."""

    class MetricsServer(ThreadingHTTPServer):
        """Gives each connection a thread, up to the limit."""

        def verify_request(self, request: Any, client_address: Any) -> bool:
            """Take a place for a connection, or return False to have it closed."""
            return free_places.acquire(blocking=False)

        def finish_request(self, request: Any, client_address: Any) -> None:
            """Answer a connection, and free its place."""
            try:
                with suppress(OSError):  # the client has left
                    super().finish_request(request, client_address)
            finally:
                free_places.release()

    server = MetricsServer(("", 0), MetricsHandler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, name="cortex-metrics-port", daemon=True).start()
