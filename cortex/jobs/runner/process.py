"""Starts and talks to a runner process, from the worker's side, and defines their messages.

The worker sends a RunnerSetup, and gets PinnedModels and InputTypes back once the predictor has
loaded. Then each RunRows gets ResultLines, and each RunCall a CallResult. Any reply may be an error
instead, and each comes with a snapshot of the runner's metrics.
"""

import os
import pickle
import select
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from cortex.jobs.state.drift import BatchDrift
from cortex.jobs.state.folder import StateFolder
from cortex.jobs.state.records import (
    CallResult,
    JobBatch,
    JobOptions,
    PinnedModels,
    RequestMetadata,
)
from cortex.jobs.worker import BackgroundWorker, Stopped, WorkerContext
from cortex.lib.errors import JobError, StorageUnavailable
from cortex.lib.log import logger
from cortex.lib.processes import describe_exit, exit_code, python_command, start_child

MAX_CRASHES = 3  # a row, request or task fails once it has crashed so many processes
_MAX_LOAD_CRASHES = 5
_LIVENESS_SECONDS = 0.2
_EXIT_SECONDS = 5.0


class RunnerSetup(Struct, frozen=True):
    """Tells a new runner what it is to load the predictor for."""

    processes: int  # how many runners share this machine's cores
    max_tries: int
    job_spec: Mapping[str, Any] | None = None  # None: it answers async requests
    job_options: JobOptions = JobOptions()
    pins: PinnedModels | None = None


class InputTypes(Struct, frozen=True):
    """Says which columns of CSV need no inferred type, as a model's signature gives theirs."""

    known: frozenset[str] = frozenset()  # the names of the inputs that have a type
    are_all_known: bool = False


class RunRows(Struct, frozen=True):
    """Asks a runner to score some rows of a batch."""

    batch: JobBatch | None  # None: the same batch as last time
    positions: Sequence[int]


class RunCall(Struct, frozen=True):
    """Asks a runner for one call: a request, a task or `on_job_complete`."""

    id: str
    body: bytes = b"null"
    metadata: RequestMetadata | None = None  # None: the body is JSON, and the result is not wanted
    is_job_complete: bool = False


class ResultLines(NamedTuple):
    """Holds a line of JSON for each row that was scored, and the number of errors among them."""

    lines: bytes
    failed: int
    drift: BatchDrift | None = None  # if they are a whole batch, and there is a reference


class CannotLoad(JobError):
    """The predictor or its model does not load in this worker."""


class RunnerDied(Exception):
    """A runner's process has crashed, or has been ended by `jobs.call_timeout`."""

    def __init__(self, how: str, *, is_timeout: bool) -> None:
        super().__init__(f"the predictor's process {how}")
        self.is_timeout = is_timeout


class RunnerPipe:
    """Carries pickled messages between a worker and its runner, which take turns to send.

    Unlike a pipe of `multiprocessing`, it makes no copies of a batch's megabytes of results.
    """

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)
        with end:  # the file keeps it open
            self._file = end.makefile("rwb")
            self._readable = select.poll()
            self._readable.register(end, select.POLLIN)

    def send(self, message: object) -> None:
        """Send a message. Raises OSError."""
        pickle.dump(message, self._file, pickle.HIGHEST_PROTOCOL)
        self._file.flush()

    def poll(self, seconds: float) -> bool:
        """Wait so long for a message, or for the other end to close, and tell if either came."""
        return bool(self._readable.poll(1000 * seconds))

    def recv(self) -> Any:
        """Wait for a message, and return it. Raises OSError or EOFError."""
        try:
            return pickle.load(self._file)
        except pickle.UnpicklingError:  # the sender has died in the middle of it
            raise EOFError from None

    def close(self) -> None:
        """Close this end, and drop whatever could not be sent."""
        with suppress(OSError):
            self._file.close()


class RunnerProcess:
    """Keeps a predictor loaded in a child process, and starts another when that one has died.

    One thread uses it, in a `with` block. Its methods wait out an outage, and raise Stopped or
    JobError. With `pins_folder`, it keeps to the model versions in that folder's `models.json`,
    which the first runner of a job writes.
    """

    def __init__(
        self,
        worker: BackgroundWorker,
        number: int,
        setup: Callable[[], RunnerSetup],
        pins_folder: StateFolder | None = None,
    ) -> None:
        self.worker = worker
        self.is_busy = False  # its consumer sets it, for the worker's status
        self.is_stale = False  # any thread may set it, to ask for `reload_if_stale`
        self.input_types: InputTypes | None = None  # set by a load; any thread may read it
        self._number, self._setup, self._pins_folder = number, setup, pins_folder
        self._child: _Child | None = None
        self._loading: _Child | None = None
        self._batch: JobBatch | None = None  # the last one sent to the child, which keeps it
        worker.on_abort.append(self._kill)

    def __enter__(self) -> "RunnerProcess":
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    @property
    def is_loaded(self) -> bool:
        return self._child is not None

    def load(self) -> "_Child":
        """Start a child and load the predictor, unless one is running. Raises CannotLoad."""
        return self._child if self._child and self._child.is_alive() else self._replace_child()

    def reload_if_stale(self) -> None:
        """Replace a stale child with a new one. If that raises CannotLoad, the old one stays."""
        if self.is_stale:
            self.is_stale = False
            if self._child:
                self._replace_child()

    def run_rows(self, batch: JobBatch, positions: Sequence[int]) -> ResultLines:
        """Score some rows of a batch. Raises RunnerDied."""
        child = self.load()
        known, self._batch = self._batch, batch
        lines: ResultLines = self._ask(child, RunRows(None if batch is known else batch, positions))
        return lines

    def call(self, call: RunCall) -> CallResult:
        """Make one call. If it keeps killing the child, the result is an error that says so."""
        for _ in range(MAX_CRASHES):
            try:
                result: CallResult = self._ask(self.load(), call)
            except RunnerDied as death:
                problem = str(death)
            else:
                return result
        return CallResult(error=problem, cause=problem)

    def _ask(self, child: "_Child", message: RunRows | RunCall) -> Any:
        try:
            return self.worker.retry(child.ask, message)
        except RunnerDied as death:
            self._close()
            if self.worker.aborted.is_set():
                raise Stopped from None
            logger.error("%s", death)
            self.worker.context.metrics.count_crash()
            raise

    def _replace_child(self) -> "_Child":
        for _ in range(_MAX_LOAD_CRASHES):
            try:
                child = self.worker.retry(self._start_child)
            except RunnerDied as death:
                problem = f"while it was loading, {death}"
            except JobError as error:
                raise CannotLoad(str(error)) from None
            else:
                self._close()
                self._child = child
                return child
        raise CannotLoad(problem)

    def _start_child(self) -> "_Child":
        context, folder = self.worker.context, self._pins_folder
        while True:
            setup = replace(self._setup(), pins=folder and folder.get("models.json", PinnedModels))
            self._loading = child = _Child(context, self._number)
            try:
                if self.worker.aborted.is_set():  # the abort may have missed this child
                    raise Stopped
                loaded, self.input_types = child.ask((context.options, setup))
                if folder is None or self.worker.retry(_pin, folder, loaded):
                    return child
            except BaseException:
                child.kill()
                child.close()
                raise
            child.close()  # another runner was first, with other versions

    def _kill(self) -> None:
        for child in filter(None, (self._child, self._loading)):
            child.kill()

    def _close(self) -> None:
        child, self._child, self._batch = self._child, None, None
        if child:
            child.close()


def _pin(folder: StateFolder, loaded: PinnedModels) -> bool:
    """Pin the loaded versions unless the job has pins, and tell whether its pins are these."""
    if not folder.has("models.json"):
        folder.create("models.json", loaded)
    return folder.get("models.json", PinnedModels) == loaded


class _Child:
    """Holds one runner process and its pipe. It dies with the thread that has started it."""

    def __init__(self, context: WorkerContext, number: int) -> None:
        self._context, self._number = context, number
        try:
            our_end, child_end = socket.socketpair()
            self._pipe = RunnerPipe(our_end)
            with child_end:
                argument = f"{child_end.fileno()},{os.getpid()}"
                self._process = start_child(
                    python_command("cortex.jobs.runner.main", "main", argument),
                    env=context.options.variables,
                    pass_fds=[child_end.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=2 if context.options.keeps_stdout else None,
                    start_new_session=True,
                )
        except OSError as error:
            raise StorageUnavailable(f"no process could be started: {error}") from None

    def ask(self, message: object) -> Any:
        """Send a message and return the reply. Raises RunnerDied, JobError or StorageError."""
        began = time.monotonic()
        try:
            self._pipe.send(message)
            # A process that user code has forked may keep the pipe open after the runner's death.
            while not self._pipe.poll(_LIVENESS_SECONDS):
                if not self.is_alive():
                    raise EOFError
            reply, metrics = self._pipe.recv()
        except (OSError, EOFError):
            code, limit = self.close(), self._context.spec.jobs.call_timeout
            if limit and code == 1 and time.monotonic() > began + limit:
                how = f"ran for over {limit:g} s (jobs.call_timeout)"
                raise RunnerDied(how, is_timeout=True) from None
            raise RunnerDied(describe_exit(code), is_timeout=False) from None
        self._context.runner_metrics.update(self._process.pid, self._number, metrics)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def is_alive(self) -> bool:
        """Tell whether the process is still running."""
        return exit_code(self._process) is None

    def kill(self) -> None:
        """Kill the process and whatever user code has started. Any thread may call this."""
        if self.is_alive():
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> int:
        """Close the pipe, wait for the process to end, and return its exit code."""
        self._pipe.close()
        deadline = time.monotonic() + _EXIT_SECONDS
        while (code := exit_code(self._process)) is None:
            if time.monotonic() > deadline:
                self.kill()
            time.sleep(0.005)
        self._context.runner_metrics.end(self._process.pid)
        return code
