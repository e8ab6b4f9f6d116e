"""A child process whose output can be waited for."""

import os
import re
import socket
import subprocess
import threading
import time

TIMEOUT = 120


def free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(is_so):
    """For a state of another process that it does not announce. Each look is a round trip."""
    deadline = time.monotonic() + TIMEOUT
    while not is_so():
        assert time.monotonic() < deadline, "it did not come about"


class Process:
    def __init__(self, command, env=None, **options):
        """A variable set to None is removed."""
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
        with self._changed:
            self._changed.wait_for(lambda: self._ended or re.search(pattern, self.log), TIMEOUT)
            match = re.search(pattern, self.log)
        assert match, f"no {pattern!r} in:\n{self.log}"
        return match

    def wait(self):
        status = self.popen.wait(TIMEOUT)
        self._reader.join(TIMEOUT)
        return status

    def not_reading(self):
        """A context in which its output piles up."""
        return self._changed

    def has_no_writers(self):
        """After `wait`: whether its children have ended too."""
        return self._ended

    def stop(self):
        self.popen.terminate()
        return self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.kill()
        self.wait()
        self.popen.stdout.close()
