"""Sends a gRPC server's clients to other workers, without losing a call.

gRPC's own shutdown cancels the calls that cross its GOAWAY frame. So we close the port and write
that frame to its sockets ourselves, and stop the server only when the clients have gone.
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

# HTTP/2's frame, with no error and the highest stream id: every call already sent is answered.
_GOAWAY = bytes.fromhex("000008 07 00 00000000 7fffffff 00000000")
_SETTINGS_SECONDS = 0.05  # for gRPC to send a new connection its SETTINGS, which must come first
_DRAIN_FLUSH_SECONDS = 1.0
_AGE_FLUSH_SECONDS = 0.05  # shorter, as replies wait meanwhile and the next check can try again
_CHECKS_PER_AGE = 10


class GrpcDrain:
    """Sends GOAWAY to all of a server's connections in a drain, and to each that grows too old.

    gRPC's sending is paused meanwhile, so that our frame cannot land inside one of its own.
    """

    def __init__(self, core: CoreServer, port: int) -> None:
        self.has_begun = threading.Event()
        self.sent_at: float | None = None  # when the drain's GOAWAY frames had been sent
        self._core = core
        self._port = port
        # A process that user code has forked would keep the port open, and never accept.
        os.register_at_fork(after_in_child=partial(sockets.close_listeners, port))

    def begin(self) -> None:
        """Close the port and send every client away, on a new thread. It may be called again."""
        if not self.has_begun.is_set():
            self.has_begun.set()
            self._core.pause_sending()
            threading.Thread(target=self._drain, name="cortex-goaway", daemon=True).start()

    def has_clients(self) -> bool:
        """Tell whether any connection to the port is open."""
        return bool(sockets.connections(self._port))

    def limit_age(self, seconds: float) -> None:
        """From now on, have clients open a new connection once theirs is that old.

        gRPC's own `max_connection_age` ends with a GOAWAY that names the last call. The one that
        `begin` sends would then name a higher one, which HTTP/2 forbids.
        """
        threading.Thread(None, self._check_ages, "cortex-grpc-age", (seconds,), daemon=True).start()

    def _drain(self) -> None:
        try:
            sockets.close_listeners(self._port)
            if self.has_clients():
                sleep(_SETTINGS_SECONDS)
                # A connection that misses ours gets gRPC's own GOAWAY when the server stops.
                self._send_goaway(sockets.connections(self._port), _DRAIN_FLUSH_SECONDS)
        finally:
            self.sent_at = monotonic()
            self._core.resume_sending()

    def _check_ages(self, seconds: float) -> None:
        due: dict[sockets.Peer, float] = {}
        while not self.has_begun.wait(max(seconds / _CHECKS_PER_AGE, _SETTINGS_SECONDS)):
            connections, now = sockets.connections(self._port), monotonic()
            due = {peer: due.get(peer, now + seconds) for peer in connections}
            if old := {peer: connections[peer] for peer in due if due[peer] <= now}:
                self._core.pause_sending()
                try:
                    due |= dict.fromkeys(self._send_goaway(old, _AGE_FLUSH_SECONDS), math.inf)
                finally:
                    self._core.resume_sending()

    def _send_goaway(self, connections: dict[sockets.Peer, int], wait: float) -> list[sockets.Peer]:
        """Wait for the sends under way to end, send GOAWAY, and return the peers that got it."""
        deadline, sent = monotonic() + wait, []
        while self._core.sending and monotonic() < deadline:
            sleep(0.001)
        for peer, descriptor in () if self._core.sending else connections.items():
            if connection := sockets.duplicate(peer, descriptor):
                with connection, suppress(OSError):
                    if sockets.is_writable(connection.fileno()):
                        connection.send(_GOAWAY, socket.MSG_DONTWAIT)
                        sent.append(peer)
        return sent
