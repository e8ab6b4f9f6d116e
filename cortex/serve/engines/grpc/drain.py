"""Sends a gRPC server's callers elsewhere, without losing a call.

gRPC's own shutdown cancels the calls that cross its GOAWAY. So the port is closed and that frame is
written behind its back, and it is stopped only when the callers have gone.
"""

import math
import os
import socket
import threading
from contextlib import suppress
from functools import partial
from time import monotonic, sleep

from cortex.serve.engines import sockets
from cortex.serve.engines.grpc.core import CoreServer

# HTTP/2's frame, with no error, and with the highest stream id: all that has been sent is answered.
_GOAWAY = bytes.fromhex("000008 07 00 00000000 7fffffff 00000000")
_GREETING_SECONDS = 0.05  # for gRPC to send a new connection its SETTINGS, which must come first
_PATIENCE_SECONDS = 1.0
_AGE_PATIENCE_SECONDS = 0.05  # replies wait meanwhile, and the next look can try again
_LOOKS_PER_AGE = 10


class GrpcDrain:
    def __init__(self, core: CoreServer, port: int) -> None:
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

    def limit_age(self, seconds: float) -> None:
        """From now on, have callers open a new connection once theirs is that old.

        gRPC's own `max_connection_age` ends with a GOAWAY that names the last call. The one that
        `begin` sends would then name a higher one, which HTTP/2 forbids.
        """
        threading.Thread(None, self._watch_ages, "cortex-grpc-age", (seconds,), daemon=True).start()

    def _watch_ages(self, seconds: float) -> None:
        due: dict[sockets.Peer, float] = {}
        while not self.has_begun.wait(max(seconds / _LOOKS_PER_AGE, _GREETING_SECONDS)):
            connections, now = sockets.connections(self._port), monotonic()
            due = {peer: due.get(peer, now + seconds) for peer in connections}
            if old := {peer: connections[peer] for peer in due if due[peer] <= now}:
                self._core.hold()
                try:
                    due |= dict.fromkeys(self._tell(old, _AGE_PATIENCE_SECONDS), math.inf)
                finally:
                    self._core.release()

    def _part(self) -> None:
        try:
            sockets.close_listeners(self._port)
            if self.has_callers():
                sleep(_GREETING_SECONDS)
                # Any that is not told is left to hear it from gRPC.
                self._tell(sockets.connections(self._port), _PATIENCE_SECONDS)
        finally:
            self.told_at = monotonic()
            self._core.release()

    def _tell(self, connections: dict[sockets.Peer, int], patience: float) -> list[sockets.Peer]:
        """Send GOAWAY once the replies under way have left, and return who has been sent it."""
        deadline, told = monotonic() + patience, []
        while self._core.sending and monotonic() < deadline:
            sleep(0.001)
        for peer, descriptor in () if self._core.sending else connections.items():
            if connection := sockets.borrow(peer, descriptor):
                with connection, suppress(OSError):
                    if sockets.has_room(connection.fileno()):
                        connection.send(_GOAWAY, socket.MSG_DONTWAIT)
                        told.append(peer)
        return told
