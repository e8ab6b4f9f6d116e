"""Runs child processes whose output a test can wait for."""

import os
import re
import socket
import subprocess
import threading
import time
from pathlib import Path

TIMEOUT = 120  # seconds; long, so that a loaded machine fails no test


def free_port(kind=socket.SOCK_STREAM):
    """Return a port on loopback that is free now."""
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition):
    """Poll until the condition holds. It does not sleep, so each check must take a round trip."""
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true in time"


class Process:
    """A child process, whose output collects in `log`. It is killed when its block ends."""

    def __init__(self, command, env=None, **options):
        """Start the command. A variable in `env` that is None is removed."""
        merged = {k: str(v) for k, v in (os.environ | (env or {})).items() if v is not None}
        self.popen = subprocess.Popen(
            list(map(str, command)),
            env=merged,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            **options,
        )
        self.log = ""
        self._ended = False
        self._changed = threading.Condition()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.popen.stdout:
            with self._changed:
                self.log += line.decode(errors="replace")
                self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def expect(self, pattern):
        """Wait until the output matches a pattern, and return the match."""
        with self._changed:
            self._changed.wait_for(lambda: self._ended or re.search(pattern, self.log), TIMEOUT)
            match = re.search(pattern, self.log)
        assert match, f"no {pattern!r} in:\n{self.log}"
        return match

    def wait(self):
        """Wait for the process and its output to end, and return its exit status."""
        status = self.popen.wait(TIMEOUT)
        self._reader.join(TIMEOUT)
        return status

    def children(self):
        """Return the ids of its child processes."""
        pid = self.popen.pid
        return set(Path(f"/proc/{pid}/task/{pid}/children").read_text().split())

    def not_reading(self):
        """Return a context in which nobody reads the output."""
        return self._changed

    def has_no_writers(self):
        """Tell, after `wait`, whether the process's children have ended too."""
        return self._ended

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.popen.terminate()
        return self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.kill()
        self.wait()
        self.popen.stdout.close()
