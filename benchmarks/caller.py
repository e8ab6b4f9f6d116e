"""One connection that makes one request at a time, and adds next to nothing to its time."""

import re
import socket
import time

_HEAD = (
    "POST {} HTTP/1.1\r\nHost: 127.0.0.1:{}\r\n"
    "Content-Type: application/json\r\nContent-Length: {}\r\n\r\n"
)
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


class Refusal(Exception):
    """An answer other than 200."""


class Caller:
    def __init__(self, port, path="/predict"):
        self._port, self._path = port, path
        self._socket = socket.create_connection(("127.0.0.1", port), 60)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._socket.close()

    def post(self, body):
        """Gives the reply and the seconds that it took."""
        request = _HEAD.format(self._path, self._port, len(body)).encode() + body
        started, data = time.perf_counter(), b""
        self._socket.sendall(request)
        while b"\r\n\r\n" not in data:
            data += self._receive()
        head, _, reply = data.partition(b"\r\n\r\n")
        length = int(_LENGTH.search(head)[1])
        while len(reply) < length:
            reply += self._receive()
        seconds = time.perf_counter() - started
        if head[9:12] != b"200":
            raise Refusal(f"status {head[9:12].decode()}: {reply[:500].decode(errors='replace')}")
        return reply, seconds

    def _receive(self):
        if not (data := self._socket.recv(65536)):
            raise ConnectionError("the server closed the connection")
        return data
