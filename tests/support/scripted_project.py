"""Provides a predictor that waits, crashes or uses up memory when its payload says so."""

import fcntl

SCRIPTED_PREDICTOR = """
import ctypes, fcntl, logging, os, threading
from functools import partial

MARK = "first"

def pass_gate(name):
    os.write(1, f"at the gate: {name}\\n".encode())
    with open("gate") as gate:
        fcntl.flock(gate, fcntl.LOCK_SH)

class PythonPredictor:
    def __init__(self, metrics_client):
        self.metrics, self.hoard, self.calls = metrics_client, [], []
        if os.path.exists("slow"):
            pass_gate("loading")
        if os.path.exists("broken"):
            raise ValueError("it is broken")

    def predict(self, payload):
        self.calls.append(payload.get("name"))
        if "wait" in payload:
            pass_gate(payload["wait"])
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
    """A project with that predictor. A call that is told to wait blocks until `open_gate`."""

    def __init__(self, folder):
        self.folder = folder
        self._gate = (folder / "gate").open("w")
        fcntl.flock(self._gate, fcntl.LOCK_EX)

    def open_gate(self):
        """Let every waiting call, and every later one, go on."""
        fcntl.flock(self._gate, fcntl.LOCK_UN)

    def edit(self, old, new):
        """Replace a text in the predictor's file."""
        path = self.folder / "predictor.py"
        path.write_text(path.read_text().replace(old, new))

    def __str__(self):
        return str(self.folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._gate.close()
