"""Puts an HTTP proxy in front of the tests' S3 server, to record requests and fail them."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Seen(NamedTuple):
    """Describes one request that the proxy has had."""

    method: str
    path: str
    headers: dict

    @property
    def is_download(self):
        return self.method == "GET" and "range" in self.headers


class FaultyProxy:
    """A proxy that asks `fault(request)` what to do with each request.

    That returns None to pass it on, a status to answer with, "drop", "cut" or "stall". The last two
    send half of the body, and then close or wait for `resume`.
    """

    def __init__(self, upstream_port):
        self.upstream_port = upstream_port
        self.seen = []
        self.fault = lambda request: None
        self.stalled = threading.Event()
        self.resume = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.proxy = self
        self._server.handle_error = lambda *_: None  # clients are killed on purpose
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    @property
    def downloads(self):
        """List the keys whose content was asked for."""
        return [each.path.split("/", 2)[2] for each in self.seen if each.is_download]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.resume.set()
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        proxy = self.server.proxy
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = Seen(self.command, self.path, {k.lower(): v for k, v in self.headers.items()})
        proxy.seen.append(request)
        fault = proxy.fault(request)
        self.close_connection = True
        if isinstance(fault, int):
            self.send_error(fault)
        if isinstance(fault, int) or fault == "drop":
            return
        upstream = http.client.HTTPConnection("127.0.0.1", proxy.upstream_port)
        upstream.request(self.command, self.path, body, dict(self.headers))
        response = upstream.getresponse()
        content = response.read()
        upstream.close()
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in ("transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content[: len(content) // 2])
        if fault == "stall":
            proxy.stalled.set()
            proxy.resume.wait()
        if fault != "cut":
            self.wfile.write(content[len(content) // 2 :])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass
