"""Times probes while every thread is busy and 1,000 connections are open. Exits 1 above 100 ms."""

import argparse
import resource
import socket
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks.servers import ENGINES, serving

PREDICTOR = """
import time

class PythonPredictor:
    def predict(self, payload):
        while True:
            if payload == "sleeping":
                time.sleep(1)
"""
CONNECTIONS = 1000
MOST_SECONDS = 0.1
POST = b"POST /predict HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s"
# In turn: an idle caller, one that dribbles its headers, and one that dribbles its body.
OPENINGS = [b"", b"POST /predict HTTP/1.1\r\nX-Slow: ", POST % (100_000, b"")]


def probe(port):
    """On a new connection, as a kubelet's is."""
    started = time.perf_counter()
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        connection.sendall(b"GET /readyz HTTP/1.1\r\nConnection: close\r\n\r\n")
        if not connection.recv(1000).startswith(b"HTTP/1.1 200"):
            sys.exit("the server was not ready")
    return time.perf_counter() - started


def dribble(connections, stop):
    while not stop.wait(1):
        for connection in connections:
            connection.send(b"x")


def measure(folder, engine, work, threads, seconds):
    with ExitStack() as stack:
        port = stack.enter_context(serving(folder, "--threads", threads, *ENGINES[engine])).port

        def call(opening):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(opening)
            return connection

        connections = [(call(OPENINGS[at % 3]), at % 3) for at in range(CONNECTIONS)]
        probe(port)  # all have been accepted
        idle = median(probe(port) for _ in range(50))
        for _ in range(threads + 8):
            call(POST % (len(work) + 2, b'"%s"' % work.encode()))
        stop, times = threading.Event(), []
        slow = [connection for connection, kind in connections if kind]
        sender = threading.Thread(target=dribble, args=(slow, stop))
        sender.start()
        time.sleep(1)
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            times.append(probe(port))
            time.sleep(0.02)
        stop.set()
        sender.join()
    figures = " | ".join(f"{x * 1000:.1f}" for x in (idle, median(times), max(times)))
    verdict = "" if max(times) <= MOST_SECONDS else ": MISSED"
    print(f"| {work} | {threads} | {figures}{verdict} |")
    return not verdict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=10)
    parser.add_argument("--engine", choices=ENGINES, default="waitress")
    arguments = parser.parse_args()
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    print("| Each thread is | Threads | Idle, median ms | Busy, median ms | Busy, slowest ms |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "cortex.yaml").write_text("predictor: {path: predictor.py}")
        (folder / "predictor.py").write_text(PREDICTOR)
        cases = [
            ("sleeping", 1),
            ("sleeping", 16),
            ("computing", 1),
            ("computing", 4),
            ("computing", 16),
        ]
        met = [measure(folder, arguments.engine, *case, arguments.seconds) for case in cases]
    sys.exit(0 if all(met) else 1)


main()
