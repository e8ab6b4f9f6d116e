"""One connection of the load, with at most one request on it."""

import asyncio
from collections.abc import Callable
from typing import cast

from cortex.tools.bench.replies import MalformedReply, ReplyParser


class Connection(asyncio.BufferedProtocol):
    """Tells `ended` once of each request: its status, or in words why it has none.

    All connections read into one `buffer`, as a plain Protocol allocates 256 KiB for every read.
    """

    def __init__(
        self, buffer: memoryview, ended: Callable[["Connection", int | str], None]
    ) -> None:
        self.is_closed = False
        self._buffer = buffer
        self._ended = ended
        self._transport: asyncio.Transport | None = None
        self._request = b""
        self._parser: ReplyParser | None = None  # while a reply is awaited

    def send(self, request: bytes) -> None:
        """At once, or as soon as it is connected."""
        self._request, self._parser = request, ReplyParser()
        if self._transport:
            self._transport.write(request)

    def fail(self, reason: str) -> None:
        self._close()
        self._end(reason)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self.is_closed:
            self._transport.abort()
        else:
            self._transport.write(self._request)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        parser = self._parser
        if parser is None or self._transport is None:
            self._close()  # such as a 408 on an idle connection
            return
        try:
            if not parser.feed(self._buffer[:nbytes].tobytes()):
                return
        except MalformedReply:
            self.fail("malformed reply")
            return
        # After an early refusal, the rest of the body is still to be written.
        if not parser.reusable or self._transport.get_write_buffer_size():
            self._close()
        self._end(parser.status)

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._close()
        if self._parser and self._parser.ends_at_close() and exc is None:
            self._end(self._parser.status)
        else:
            self._end("connection lost")

    def _close(self) -> None:
        if self._transport and not self.is_closed:
            self._transport.abort()
        self.is_closed = True

    def _end(self, outcome: int | str) -> None:
        if self._parser:
            self._parser = None
            self._ended(self, outcome)
