"""Serves the metrics on a port of their own, for a Prometheus that is set to look there."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from cortex.core.http import HttpRequest, Reply, error_reply
from cortex.lib.errors import HTTPError
from cortex.serve.access import Access
from cortex.serve.dispatch import PROMETHEUS

_MAX_CONNECTIONS = 64
_TIMEOUT_SECONDS = 5.0


def serve_metrics(
    listener: socket.socket, path: str, access: Access, scrape: Callable[[], bytes]
) -> None:
    """Answer GET requests for `path` with `scrape()`, on daemon threads."""
    slots = threading.Semaphore(_MAX_CONNECTIONS)

    def reply_to(target: str, host: str) -> Reply:
        try:
            access.check_host(HttpRequest("GET", target, "", "", 0, 0.0, headers={"host": host}))
            if target.partition("?")[0].rstrip("/") != path.rstrip("/"):
                raise HTTPError(404, f"not found; this port has only {path}")
        except HTTPError as error:
            return error_reply(error)
        return Reply(200, scrape(), PROMETHEUS)

    class ScrapeHandler(BaseHTTPRequestHandler):
        """Answers one connection."""

        timeout = _TIMEOUT_SECONDS

        def handle(self) -> None:
            with suppress(OSError):  # the client has left
                super().handle()

        def do_GET(self) -> None:
            reply = reply_to(self.path, self.headers.get("Host", ""))
            self.send_response(reply.status)
            self.send_header("Content-Type", str(reply.content_type))
            self.send_header("Content-Length", str(len(reply.body)))
            self.end_headers()
            self.wfile.write(reply.body)

        def log_message(self, format: str, *args: object) -> None:
            """Log nothing, as for /metrics on the main port."""

    class ScrapeServer(ThreadingHTTPServer):
        """Closes the connections that are beyond the limit."""

        def verify_request(self, request: Any, client_address: Any) -> bool:
            return slots.acquire(blocking=False)

        def process_request_thread(self, request: Any, client_address: Any) -> None:
            try:
                super().process_request_thread(request, client_address)
            finally:
                slots.release()

    server = ScrapeServer(("", 0), ScrapeHandler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, name="cortex-metrics-port", daemon=True).start()
