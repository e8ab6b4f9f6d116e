"""Starts worker processes. None has loaded a model, or opened a channel, before it starts."""

import gc
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import astuple, replace

from cortex.config.spec import ApiSpec
from cortex.lib.children import python_command
from cortex.serve.options import ServeOptions
from cortex.serve.port import Port
from cortex.serve.workers.board import Board, memory_file
from cortex.serve.workers.worker import SIGNALS, Assignment, work


class Launched(Struct, frozen=True):
    pid: int
    end: socket.socket
    seat: int
    row: int


class Launcher:
    def __init__(self, options: ServeOptions, port: Port, board: Board, seats: int) -> None:
        self._options = options
        self._port = port
        self._board = board
        self._seats = seats
        self._variables = dict(os.environ)  # the keeper adds the project's to this process

    def first(self, spec: ApiSpec, pins: Mapping[str, str]) -> list[Launched]:
        """Leaves signals blocked. A fork saves the imports, but is safe only so early, and here."""
        signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        if sys.platform != "linux" or threading.active_count() > 1:
            return [self.spawn(seat, seat, pins) for seat in range(self._seats)]
        gc.freeze()  # or a collection would copy every page that the two share
        launched: list[Launched] = []
        for seat in range(self._seats):
            assignment = self._assignment(seat, seat, pins)
            ours, theirs = socket.socketpair()
            if (pid := os.fork()) == 0:
                for end in (ours, *(each.end for each in launched)):
                    end.close()
                work(assignment, theirs, self._port, self._board, spec)
            theirs.close()
            launched.append(Launched(pid, ours, seat, seat))
        return launched

    def spawn(
        self, seat: int, row: int, pins: Mapping[str, str], models: bytes | None = None
    ) -> Launched:
        """In a new interpreter. Only from the main thread, with whose end Linux ends the worker."""
        assignment = replace(self._assignment(seat, row, pins), model_list=models)
        ours, theirs = socket.socketpair()
        with theirs, open(memory_file(), "w+b") as note:  # its keys must not show in `ps`
            pickle.dump(assignment, note)
            note.seek(0)
            files = (theirs, *astuple(self._port), note)
            shared = [*(each.fileno() for each in files), self._board.descriptor]
            for descriptor in shared:
                os.set_inheritable(descriptor, True)
            command = python_command(__name__, "spawned", ",".join(map(str, shared)))
            pid = os.posix_spawn(sys.executable, command, self._variables, setsigmask=SIGNALS)
        return Launched(pid, ours, seat, row)

    def _assignment(self, seat: int, row: int, pins: Mapping[str, str]) -> Assignment:
        return Assignment(self._options, seat, self._seats, row, dict(pins), os.getpid())


def spawned() -> None:
    """A new interpreter's way in."""
    *sockets, note, board = map(int, sys.argv[1].split(","))
    del sys.argv[1:]
    for descriptor in (*sockets, board):
        os.set_inheritable(descriptor, False)
    end, *shared = (socket.socket(fileno=descriptor) for descriptor in sockets)
    for each in shared:
        each.setblocking(False)
    with open(note, "rb") as file:
        assignment = pickle.load(file)
    work(assignment, end, Port(*shared), Board(board), None)
