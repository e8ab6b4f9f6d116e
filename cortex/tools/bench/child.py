"""A `cortex serve` of the load test's own, kept apart from the user's real ones."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

from cortex.tools.bench.errors import BenchError
from cortex.tools.bench.interruption import postponed_interruption

STOP_SECONDS = 5.0
_KEPT_LINES = 60
_SERVING = re.compile(r"serving \S+ at (http://127\.0\.0\.1:\d+)/")
# These name a real server's files, or would send elsewhere the log line that has the port.
_WITHHELD = (
    "CORTEX_READINESS_FILE",
    "CORTEX_LIVENESS_FILE",
    "CORTEX_REQUESTS_DIR",
    "CORTEX_LOG_CONFIG_FILE",
    "CORTEX_GRPC_PORT",
    "CORTEX_FLATBUFFERS_PORT",
)


@contextmanager
def serving(target: str | None, flags: Mapping[str, object]) -> Iterator[str]:
    """Gives the URL once it serves. `flags` are those of `cortex serve`, without their dashes."""
    with ExitStack() as stack:
        with postponed_interruption():
            state = stack.enter_context(tempfile.TemporaryDirectory(prefix="cortex-bench-"))
            statsd = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            statsd.bind(("127.0.0.1", 0))  # never read: the kernel drops what does not fit
            ours = {
                "host": "127.0.0.1",
                "port": 0,
                "statsd": f"127.0.0.1:{statsd.getsockname()[1]}",
                "state-dir": state,
                "log-format": "text",
            }
            child = subprocess.Popen(
                _command(target, {**flags, **ours}),
                env={name: value for name, value in os.environ.items() if name not in _WITHHELD},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            stack.callback(_stop, child)
        assert child.stdout
        log = _Log(child.stdout)
        while not log.settled.wait(0.1) and child.poll() is None:
            pass  # its own children may hold the pipe open after it has gone
        if log.url is None:
            log.settled.wait(1)
            raise BenchError(f"the server did not start:\n{log.tail()}")
        yield log.url


def _command(target: str | None, flags: Mapping[str, object]) -> list[str]:
    # -m puts the working folder first on the path, where a project's queue.py would hide Python's.
    safe_path = ["-P"] if sys.version_info >= (3, 11) and os.getcwd() not in sys.path else []
    command = [sys.executable, *safe_path, "-m", "cortex", "serve", "--no-own-tf-serving"]
    command += (f"--{name}={value}" for name, value in flags.items())
    return [*command, "--", target] if target else command


def _stop(child: subprocess.Popen[bytes]) -> None:
    try:
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(STOP_SECONDS)
    finally:
        child.kill()  # its workers end with it
        child.wait()


class _Log:
    """Read to its end, as a predictor that prints would block on a full pipe."""

    def __init__(self, pipe: IO[bytes]) -> None:
        self.url: str | None = None
        self.settled = threading.Event()  # there is a URL, or there never will be
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        threading.Thread(target=self._read, args=(pipe,), daemon=True).start()

    def tail(self) -> str:
        return "".join(self._lines.copy())

    def _read(self, pipe: IO[bytes]) -> None:
        with pipe:
            while self.url is None and (line := pipe.readline(8192).decode(errors="replace")):
                self._lines.append(line)
                if match := _SERVING.search(line):
                    self.url = match[1]
            self.settled.set()
            while os.read(pipe.fileno(), 65536):
                pass
