"""Collects the exact lines that a server sends to statsd."""

import re
import socket
from contextlib import suppress

from tests.support.process import TIMEOUT


class StatsdSink:
    """A UDP socket on loopback, in the statsd daemon's place."""

    def __init__(self):
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("127.0.0.1", 0))
        self._socket.settimeout(TIMEOUT)
        self.port = self._socket.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.lines = []
        self.datagrams = 0

    def expect(self, metric, count=1):
        """Wait for the first `count` lines of a metric, and return them."""
        while len(found := [x for x in self.lines if x.startswith(metric + ":")]) < count:
            self.lines += self._socket.recv(65536).decode().removesuffix("\n").split("\n")
            self.datagrams += 1
        return found[:count]

    def rest(self):
        """Return every line, once the sender has exited. A latency reads `MS`, as it varies."""
        self._socket.setblocking(False)
        with suppress(BlockingIOError):
            self.expect("no metric")
        return [re.sub(r"(?i)(?<=latency:)[0-9.]+(?=\|h)", "MS", line) for line in self.lines]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._socket.close()
