"""A port for /metrics alone, where Prometheus has been set to find another server's."""

import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import ThreadingMixIn

from cortex.core.http import HttpRequest, Reply, error_reply
from cortex.lib.errors import HTTPError
from cortex.serve.access import Access
from cortex.serve.dispatch import PROMETHEUS

MAX_CONNECTIONS = 64
_SECONDS = 5.0


def serve_metrics(
    listener: socket.socket, path: str, access: Access, metrics: Callable[[], bytes]
) -> None:
    """From threads of the supervisor, until it ends."""
    room = threading.Semaphore(MAX_CONNECTIONS)

    def reply_to(asked: str, host: str | None) -> Reply:
        try:
            access.check_host(
                HttpRequest("GET", asked, "", "", 0, 0.0, headers={"host": host or ""})
            )
            if asked.partition("?")[0].rstrip("/") != path.rstrip("/"):
                raise HTTPError(404, f"not found; this port has only {path}")
        except HTTPError as error:
            return error_reply(error)
        return Reply(200, metrics(), PROMETHEUS)

    class Handler(BaseHTTPRequestHandler):
        timeout = _SECONDS

        def do_GET(self) -> None:
            reply = reply_to(self.path, self.headers.get("Host"))
            self.send_response(reply.status)
            self.send_header("Content-Type", str(reply.content_type))
            self.send_header("Content-Length", str(len(reply.body)))
            self.end_headers()
            self.wfile.write(reply.body)

        def log_message(self, format: str, *args: object) -> None:
            """As /metrics on the main port, it leaves no line."""

    class Server(ThreadingMixIn, HTTPServer):
        daemon_threads = True

        def verify_request(self, request: object, client_address: object) -> bool:
            return room.acquire(False)

        def finish_request(self, request: socket.socket, client_address: object) -> None:  # type: ignore[override]
            try:
                Handler(request, client_address, self)
            except OSError:
                pass
            finally:
                room.release()

    server = Server(("", 0), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, name="cortex-metrics-port", daemon=True).start()
