"""A minimal HTTP/1 client: it builds requests as bytes, and parses replies as they arrive.

The parser is our own because the load generator must not be the bottleneck. It takes about 3
microseconds for a small reply where h11 takes 30, and httptools is not in the core install.
"""

import re
import socket
import ssl
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from urllib.parse import quote, urlsplit

from cortex.lib.errors import StartError
from cortex.version import __version__

MAX_HEAD_BYTES = 64 * 1024
MAX_REPLY_BYTES = 16 * 1024**2

_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+):([^\x00-\x08\x0a-\x1f\x7f]*)", re.ASCII)
_STATUS = re.compile(rb"http/1\.([01]) ([1-9]\d\d)(?: |\r\n)")
_FRAMING = re.compile(rb"\r\n(content-length|transfer-encoding|connection):([^\r]*)")
_SIZE_LINE = re.compile(rb"([0-9a-fA-F]{1,16})[ \t]*(?:;.*)?")

# The parser's states: what it expects next. An Enum would slow every reply.
_HEAD, _BODY, _CHUNK_SIZE, _CHUNK, _CHUNK_END, _TRAILER, _ALL_UNTIL_CLOSE, _NOTHING = range(8)


class BadArgument(StartError):
    """Says what is wrong with the command line. It never quotes a URL or a header's value."""


class MalformedReply(Exception):
    """Says that the bytes received are not HTTP/1."""


class Endpoint:
    """Builds the requests for one URL, and sends single ones before and after the load."""

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        try:
            parts = urlsplit(url)
            self.host, port = (parts.hostname or "").encode("idna").decode(), parts.port
            if not re.fullmatch(r"[\w.:%-]+", self.host) or port == 0:
                raise ValueError
        except ValueError:
            problem = "TARGET: expected a URL such as http://localhost:8888/predict"
            raise BadArgument(problem) from None
        if parts.username is not None:
            raise BadArgument("TARGET: give credentials with --header, and not in the URL")
        self.headers = headers
        self.tls = ssl.create_default_context() if parts.scheme == "https" else None
        default_port = 443 if self.tls else 80
        self.port = port or default_port
        # `call` replaces this with the first address that answers, so DNS adds no latency later.
        self.address = self.host
        self._path, query = (
            quote(part, "%/:?@!$&'()*+,;=", errors="surrogateescape")
            for part in (parts.path or "/predict", parts.query)
        )
        self._target = f"{self._path}?{query}" if query else self._path
        host = f"[{self.host}]" if ":" in self.host else self.host
        self._authority = host if self.port == default_port else f"{host}:{self.port}"
        self.url = f"{parts.scheme}://{self._authority}{self._path}"  # A query may hold a key.

    def post(self, body: bytes, content_type: str) -> bytes:
        """Return a POST of the URL."""
        headers = {"Content-Type": content_type, "Content-Length": str(len(body))}
        return self._head("POST", self._target, headers | self.headers) + body

    def get(self, *, metrics: bool = False) -> bytes:
        """Return a GET of the URL, or of /metrics. A proxy's prefix before /predict is kept."""
        prefix, _, last = self._path.rpartition("/")
        metrics_path = f"{prefix}/metrics" if last == "predict" else "/metrics"
        headers = {
            name: value
            for name, value in self.headers.items()
            if not name.lower().startswith(("content-", "accept"))  # These are for predictions.
        }
        return self._head("GET", metrics_path if metrics else self._target, headers)

    def call(self, request: bytes, timeout: float) -> "ReplyParser":
        """Send one request on a new connection, and return its reply. Raises StartError."""
        try:
            return self._call(request, timeout)
        except TimeoutError:
            reason = f"it timed out after {timeout:g} s; see --timeout"
        except MalformedReply:
            reason = "what came is not HTTP/1; check the port and the scheme"
        except OSError as error:
            reason = error.strerror or str(error)
        raise StartError(f"no reply from {self.url}: {reason}")

    def _call(self, request: bytes, timeout: float) -> "ReplyParser":
        deadline, reply = time.monotonic() + timeout, ReplyParser(MAX_REPLY_BYTES)
        with ExitStack() as stack:
            peer = stack.enter_context(socket.create_connection((self.address, self.port), timeout))
            self.address = peer.getpeername()[0]
            if self.tls:
                peer = stack.enter_context(self.tls.wrap_socket(peer, server_hostname=self.host))
            with suppress(ConnectionError):  # The server may refuse it before the body's end.
                peer.sendall(request)
            while (left := deadline - time.monotonic()) > 0:
                peer.settimeout(left)
                data = peer.recv(65536)
                if reply.feed(data) or (not data and reply.ends_at_close()):
                    return reply
                if not data:
                    raise ConnectionError("the server closed the connection")
        raise TimeoutError

    def _head(self, method: str, target: str, headers: dict[str, str]) -> bytes:
        defaults = {"Host": self._authority, "User-Agent": f"cortex-bench/{__version__}"}
        lines = {name.lower(): f"{name}: {value}" for name, value in (defaults | headers).items()}
        head = "\r\n".join([f"{method} {target} HTTP/1.1", *lines.values(), "", ""])
        return head.encode(errors="surrogateescape")


def parse_headers(lines: Iterable[str]) -> dict[str, str]:
    """Return the headers that `--header` flags give. Raises BadArgument."""
    headers = {}
    for number, line in enumerate(lines, 1):
        # A key that was read from a file with CRLF line ends brings the CR along.
        if not (match := _HEADER.fullmatch(line.strip())):
            raise BadArgument(f'--header number {number}: expected "Name: value" on one line')
        if match[1].lower() in ("content-length", "transfer-encoding"):
            raise BadArgument(f"--header number {number}: the body's length is set for you")
        headers[match[1]] = match[2].strip()
    return headers


class ReplyParser:
    """Parses one reply from pieces of any size, and keeps the first `keep` bytes of its body."""

    def __init__(self, keep: int = 0) -> None:
        self.status = 0
        self.body = bytearray()
        self.reusable = False  # whether the connection can take another request
        self._keep = keep
        self._state = _HEAD
        self._unread = b""
        self._left = 0  # bytes of the body or chunk

    def feed(self, data: bytes) -> bool:
        """Parse more bytes, and return whether the reply is complete. Raises MalformedReply."""
        data, self._unread, at = self._unread + data, b"", 0
        while at < len(data):
            if self._state == _NOTHING:
                self.reusable = False  # The extra bytes would be taken for the next reply.
                break
            if self._state in (_BODY, _CHUNK, _ALL_UNTIL_CLOSE):
                at = self._read_content(data, at)
                continue
            ending = b"\r\n\r\n" if self._state == _HEAD else b"\r\n"
            end = data.find(ending, at, at + MAX_HEAD_BYTES)
            if end < 0:
                self._wait_for_more(data[at:])
                break
            if self._state == _HEAD:
                self._read_head(data[at : end + 2].lower())
            else:
                self._read_line(data[at:end])
            at = end + len(ending)
        return self._state == _NOTHING

    def ends_at_close(self) -> bool:
        """Return whether the body has no stated length, and so ends with the connection."""
        return self._state == _ALL_UNTIL_CLOSE

    def _wait_for_more(self, unread: bytes) -> None:
        is_not_http = self._state == _HEAD and not b"http/".startswith(unread[:5].lower())
        if is_not_http or len(unread) >= MAX_HEAD_BYTES:
            raise MalformedReply
        self._unread = unread

    def _read_head(self, head: bytes) -> None:
        if not (match := _STATUS.match(head)):
            raise MalformedReply
        self.status = int(match[2])
        if self.status < 200:  # An interim reply: the real head follows.
            return
        fields = dict(_FRAMING.findall(head))
        connection = fields.get(b"connection", b"")
        persistent = match[1] == b"1" or b"keep-alive" in connection
        self.reusable = persistent and b"close" not in connection
        if self.status in (204, 304):
            self._state = _NOTHING
        elif b"chunked" in fields.get(b"transfer-encoding", b""):
            self._state = _CHUNK_SIZE
        elif b"content-length" in fields:
            length = fields[b"content-length"].strip()
            if not length.isdigit() or len(length) > 20:
                raise MalformedReply
            self._left = int(length)
            self._state = _BODY if self._left else _NOTHING
        else:
            self._state, self.reusable = _ALL_UNTIL_CLOSE, False

    def _read_line(self, line: bytes) -> None:
        if self._state == _TRAILER:
            self._state = _TRAILER if line else _NOTHING
        elif self._state == _CHUNK_END and not line:
            self._state = _CHUNK_SIZE
        elif self._state == _CHUNK_SIZE and (match := _SIZE_LINE.fullmatch(line)):
            self._left = int(match[1], 16)
            self._state = _CHUNK if self._left else _TRAILER
        else:
            raise MalformedReply

    def _read_content(self, data: bytes, at: int) -> int:
        end = len(data)
        if self._state != _ALL_UNTIL_CLOSE:
            end = min(end, at + self._left)
            self._left -= end - at
            if not self._left:
                self._state = _CHUNK_END if self._state == _CHUNK else _NOTHING
        if room := self._keep - len(self.body):
            self.body += data[at : min(end, at + room)]
        return end
