"""Provides a predictor that waits, crashes or uses up memory when its payload says so."""

import fcntl

SCRIPTED_PREDICTOR = """
import ctypes, fcntl, logging, os, threading
from functools import partial

MARK = "first"

def wait_for_latch(name):
    os.write(1, f"waiting for the latch: {name}\\n".encode())
    with open("latch") as latch:
        fcntl.flock(latch, fcntl.LOCK_SH)

class PythonPredictor:
    def __init__(self, metrics_client):
        self.metrics, self.hoard, self.calls = metrics_client, [], []
        if os.path.exists("slow"):
            wait_for_latch("loading")
        if os.path.exists("broken"):
            raise ValueError("it is broken")

    def predict(self, payload):
        self.calls.append(payload.get("name"))
        if "wait" in payload:
            wait_for_latch(payload["wait"])
        if "exit" in payload:
            os._exit(payload["exit"])
        if "freeze" in payload:
            libc = ctypes.PyDLL(None)  # keeps the GIL, and so does map between the two calls
            steps = [partial(libc.write, 1, b"freezing\\n", 9), partial(libc.sleep, 1000)]
            list(map(partial.__call__, steps))
        if "hoard" in payload:
            self.hoard.append(b"x" * payload["hoard"])
        if "warn" in payload:
            logging.getLogger("mine").warning(payload["warn"])
        for kind, *arguments in payload.get("metrics", ()):
            getattr(self.metrics, kind)(*arguments)
        calls = list(filter(None, self.calls))
        return dict(pid=os.getpid(), mark=MARK, calls=calls, label=payload.get("label", "a"))
"""


class ScriptedProject:
    """A project with `SCRIPTED_PREDICTOR`. A call that is told to wait does so until `open_latch`.

    The latch is a lock on a file, so it works across processes.
    """

    def __init__(self, folder):
        self.folder = folder
        self._latch = (folder / "latch").open("w")
        fcntl.flock(self._latch, fcntl.LOCK_EX)

    def open_latch(self):
        """Let every waiting call, and every later one, go on."""
        fcntl.flock(self._latch, fcntl.LOCK_UN)

    def edit(self, old, new):
        """Replace a text in the predictor's file."""
        path = self.folder / "predictor.py"
        path.write_text(path.read_text().replace(old, new))

    def __str__(self):
        return str(self.folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._latch.close()
