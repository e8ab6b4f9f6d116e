"""A worker's end of a runner."""

import os
import pickle
import select
import signal
import socket
import subprocess
import time
from contextlib import suppress
from typing import Any

from cortex.jobs.runner.orders import Assignment, Call, Reply, Trouble, Work
from cortex.lib.errors import JobError, StorageUnavailable
from cortex.lib.metrics.ledger import MetricsAggregator
from cortex.lib.processes import describe_exit, exit_code, python_command, start_child

_LOOK_SECONDS = 0.2  # a process that user code has forked may keep the socket open
_EXIT_SECONDS = 5.0


class Died(Exception):
    def __init__(self, how: str, is_overdue: bool) -> None:
        super().__init__(how)
        self.is_overdue = is_overdue


class Runner:
    """For the thread that made it, which it does not outlive. Any thread may `kill` it."""

    def __init__(
        self,
        assignment: Assignment,
        ledger: MetricsAggregator,
        seat: int,
        call_timeout: float | None,
    ) -> None:
        self._ledger, self._seat, self._call_timeout = ledger, seat, call_timeout
        self._socket, theirs = socket.socketpair()
        with theirs:
            argument = f"{theirs.fileno()},{os.getpid()}"
            self._child = start_child(
                python_command("cortex.jobs.runner.main", "main", argument),
                env=assignment.options.variables,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2 if assignment.options.keeps_stdout else None,
                start_new_session=True,
            )
        self._replies = self._socket.makefile("rb")

    def ask(self, order: Assignment | Work | Call) -> Any:
        """Raises Died, JobError, or for trouble that passes, StorageUnavailable."""
        began = time.monotonic()
        try:
            self._socket.sendall(pickle.dumps(order))
            watched = select.poll()
            watched.register(self._socket, select.POLLIN)
            while not watched.poll(1000 * _LOOK_SECONDS):
                if not self.is_alive():
                    raise EOFError
            reply: Reply = pickle.load(self._replies)
        except (OSError, EOFError, pickle.UnpicklingError):
            code, limit = self.close(), self._call_timeout
            if limit and code == 1 and time.monotonic() > began + limit:
                raise Died(f"ran for over {limit:g} s (jobs.call_timeout)", True) from None
            raise Died(describe_exit(code), False) from None
        self._ledger.update(self._child.pid, self._seat, reply.metrics)
        if isinstance(trouble := reply.content, Trouble):
            raise (StorageUnavailable if trouble.is_passing else JobError)(trouble.problem)
        return reply.content

    def is_alive(self) -> bool:
        return exit_code(self._child) is None

    def kill(self) -> None:
        """With whatever user code has started."""
        if self.is_alive():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)

    def close(self) -> int:
        """Gives its exit code. It may be repeated."""
        self._replies.close()
        self._socket.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        while (code := exit_code(self._child)) is None:
            if time.monotonic() > deadline:
                self.kill()
            time.sleep(0.005)
        self._ledger.end(self._child.pid)
        return code
