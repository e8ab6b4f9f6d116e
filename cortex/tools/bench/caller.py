"""Single requests, before and after the load."""

import socket
import ssl
import time
from contextlib import ExitStack, suppress

from msgspec import Struct

from cortex.tools.bench.endpoint import Endpoint
from cortex.tools.bench.errors import BenchError
from cortex.tools.bench.replies import MalformedReply, ReplyParser

MAX_REPLY_BYTES = 16 * 1024**2


class Reply(Struct, frozen=True):
    status: int
    body: bytes


class Caller:
    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.tls = ssl.create_default_context() if endpoint.secure else None
        # The first address that answers is kept, so that no look-up is timed with the load.
        self.address = endpoint.host

    def call(self, request: bytes, timeout: float) -> Reply:
        try:
            return self._call(request, timeout)
        except TimeoutError:
            reason = f"it timed out after {timeout:g} s; see --timeout"
        except MalformedReply:
            reason = "what came is not HTTP/1; check the port and the scheme"
        except OSError as error:
            reason = error.strerror or str(error)
        raise BenchError(f"no reply from {self.endpoint}: {reason}")

    def _call(self, request: bytes, timeout: float) -> Reply:
        deadline, parser = time.monotonic() + timeout, ReplyParser(MAX_REPLY_BYTES)
        with ExitStack() as stack:
            address = (self.address, self.endpoint.port)
            peer = stack.enter_context(socket.create_connection(address, timeout))
            self.address = peer.getpeername()[0]
            if self.tls:
                peer = self.tls.wrap_socket(peer, server_hostname=self.endpoint.host)
                stack.enter_context(peer)
            with suppress(ConnectionError):  # a refusal may have come before the body's end
                peer.sendall(request)
            while (left := deadline - time.monotonic()) > 0:
                peer.settimeout(left)
                data = peer.recv(65536)
                if parser.feed(data) or (not data and parser.ends_at_close()):
                    return Reply(parser.status, bytes(parser.body))
                if not data:
                    raise ConnectionError("the server closed the connection")
        raise TimeoutError
