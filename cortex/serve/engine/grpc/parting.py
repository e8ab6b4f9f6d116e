"""Sends a gRPC server's callers elsewhere, without losing a call.

gRPC's own shutdown cancels the calls that cross its GOAWAY. So the port is closed and that frame is
written behind its back, and it is stopped only when the callers have gone.
"""

import os
import socket
import threading
from contextlib import suppress
from functools import partial
from time import monotonic, sleep

from cortex.serve.engine import sockets
from cortex.serve.engine.grpc.core import Core

# HTTP/2's frame, with no error, and with the highest stream id: all that has been sent is answered.
_GOAWAY = bytes.fromhex("000008 07 00 00000000 7fffffff 00000000")
_GREETING_SECONDS = 0.05  # for gRPC to send a new connection its SETTINGS, which must come first
_PATIENCE_SECONDS = 1.0


class Parting:
    def __init__(self, core: Core, port: int) -> None:
        self.has_begun = threading.Event()
        self.told_at: float | None = None
        self._core = core
        self._port = port
        # A process that user code has forked would keep the port open, and never accept.
        os.register_at_fork(after_in_child=partial(sockets.close_listeners, port))

    def begin(self) -> None:
        """No reply leaves from now until the frame has: it must not land inside one of gRPC's."""
        if not self.has_begun.is_set():
            self.has_begun.set()
            self._core.hold()
            threading.Thread(target=self._part, name="cortex-goaway", daemon=True).start()

    def has_callers(self) -> bool:
        return bool(sockets.connections(self._port))

    def _part(self) -> None:
        try:
            sockets.close_listeners(self._port)
            if self.has_callers():
                sleep(_GREETING_SECONDS)
                deadline = monotonic() + _PATIENCE_SECONDS
                while self._core.sending and monotonic() < deadline:
                    sleep(0.001)
                if not self._core.sending:  # or they are left to hear it from gRPC
                    self._tell()
        finally:
            self.told_at = monotonic()
            self._core.release()

    def _tell(self) -> None:
        for peer, descriptor in sockets.connections(self._port).items():
            if connection := sockets.borrow(peer, descriptor):
                with connection, suppress(OSError):
                    if sockets.has_room(connection.fileno()):
                        connection.send(_GOAWAY, socket.MSG_DONTWAIT)
