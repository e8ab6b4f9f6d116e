"""`cortex serve` as a process, with a socket to take its statsd lines."""

import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import free_port


@contextmanager
def serving(*arguments, core=None):
    """Gives the process, with its `port`, once it is ready."""
    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        port = free_port()
        command = [] if core is None else ["taskset", "-c", core]
        command += [Path(sys.executable).with_name("cortex"), "serve", *arguments, "--port", port]
        command += ["--statsd", f"127.0.0.1:{statsd.getsockname()[1]}"]
        process = subprocess.Popen(
            list(map(str, command)), stderr=subprocess.DEVNULL, start_new_session=True
        )
        process.port = port
        try:
            while not is_ready(port):
                if process.poll() is not None:
                    sys.exit("the server did not start")
                time.sleep(0.05)
            yield process
        finally:
            process.kill()
            process.wait()


def is_ready(port):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/readyz", timeout=10):
            return True
    except OSError:
        return False
