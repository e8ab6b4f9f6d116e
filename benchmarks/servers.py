"""`cortex serve` as a process, with a socket to take its statsd lines."""

import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from benchmarks.processes import end, free_port

# Waitress is the default, so it is measured with no flag.
ENGINES = {"waitress": [], "fast": ["--engine", "fast"]}
CORTEX = Path(sys.executable).with_name("cortex")


def command(arguments, port, statsd_port, cortex=CORTEX):
    return [cortex, "serve", *arguments, "--port", port, "--statsd", f"127.0.0.1:{statsd_port}"]


@contextmanager
def serving(*arguments, core=None, cortex=CORTEX):
    """Gives the process, with its `port`, once it is ready."""
    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        port = free_port()
        words = command(arguments, port, statsd.getsockname()[1], cortex)
        with running(words, port, "/readyz", core) as process:
            yield process


@contextmanager
def running(words, port, probe, core, **options):
    """Gives any server's process, with its `port`, once the path `probe` answers."""
    words = list(map(str, words if core is None else ["taskset", "-c", core, *words]))
    process = subprocess.Popen(words, stderr=subprocess.DEVNULL, start_new_session=True, **options)
    process.port = port
    try:
        while not is_ready(port, probe):
            if process.poll() is not None:
                sys.exit(f"the server did not start: {' '.join(words)}")
            time.sleep(0.05)
        yield process
    finally:
        end(process)


def is_ready(port, probe="/readyz"):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}{probe}", timeout=10):
            return True
    except OSError:
        return False
