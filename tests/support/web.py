"""Runs a web server on loopback, with real servers' habits to switch on and off."""

import gzip
import hashlib
import re
import ssl
import threading
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import trustme


class Site(ThreadingHTTPServer):
    """The server. Like a presigned URL, it gives its files only to GET."""

    def __init__(self, tls=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files, self.seen = {}, []
        self.ranges = self.length = self.dated = True
        self.etag = '"{}"'
        self.gzip = False
        self.range_cap = None
        self.extra = {}
        self.cuts = []  # for the next answers, how many bytes of the body to send
        self.answer = lambda request: None  # or a status, headers and a body
        self._writes = 0
        if tls:
            self.authority = trustme.CA()
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            self.authority.issue_cert("127.0.0.1").configure_cert(context)
            self.socket = context.wrap_socket(self.socket, server_side=True)

    def put(self, name, data):
        url = name if "://" in name else f"{self.url}/{name}"
        self._writes += 1
        self.files[unquote(urlsplit(url).path)] = data, 1_700_000_000 + self._writes
        return url

    def handle_error(self, request, address):
        """Clients hang up on bodies that they do not want."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        site = self.server
        site.seen.append(self)
        status, headers, body = site.answer(self) or self._file(site)
        self.send_response(status)
        framing = {"Content-Length": len(body)} if site.length else {"Transfer-Encoding": "chunked"}
        for name, value in (framing | headers | {"Connection": "close"}).items():
            self.send_header(name, value)
        self.end_headers()
        if not site.length:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        self.wfile.write(body[: site.cuts.pop(0)] if site.cuts else body)

    def do_PUT(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.do_GET()

    do_POST = do_PUT

    def do_HEAD(self):
        self.send_error((self.server.answer(self) or [403])[0])

    def _file(self, site):
        if (path := unquote(urlsplit(self.path).path)) not in site.files:
            return 404, {}, b""
        body, modified = site.files[path]
        headers = {"Last-Modified": formatdate(modified, usegmt=True)} if site.dated else {}
        if site.etag:
            headers["ETag"] = site.etag.format(hashlib.sha256(body).hexdigest())
        if site.gzip:
            body, headers["Content-Encoding"] = gzip.compress(body, 1, mtime=0), "gzip"
        headers |= site.extra
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (match and site.ranges):
            return 200, headers, body
        start = int(match[1])
        if not (part := body[start : int(match[2]) + 1][: site.range_cap]):
            return 416, {"Content-Range": f"bytes */{len(body)}"}, b""
        total = len(body) if site.length else "*"
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{total}"
        return 206, headers, part

    def log_message(self, *_):
        pass
