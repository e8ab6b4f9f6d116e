"""A server with an HTTP and a gRPC port, on the servers' core."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import grpc

from benchmarks import cores, servers
from benchmarks.processes import end, free_port

INFER = "/inference.GRPCInferenceService/ModelInfer"
TIMEOUT_SECONDS = 60


@contextmanager
def launched(command, variables=None):
    with tempfile.TemporaryDirectory() as folder:
        words = list(map(str, ["taskset", "-c", cores.SERVER, *command]))
        env = os.environ | {name: str(value) for name, value in (variables or {}).items()}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen(words, cwd=folder, env=env, start_new_session=True, **quiet)
        try:
            yield
        finally:
            end(process)


@contextmanager
def ours(model, engine):
    """Gives the two ports. Its statsd lines are sent, as ever."""
    ports = free_port(), free_port()
    with socket.socket(type=socket.SOCK_DGRAM) as statsd:
        statsd.bind(("127.0.0.1", 0))
        arguments = [model, *servers.ENGINES[engine], "--grpc-port", ports[1]]
        with launched(servers.command(arguments, ports[0], statsd.getsockname()[1])):
            yield ports


@contextmanager
def grpc_method(port):
    """ModelInfer, on bytes."""
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        yield channel.unary_unary(INFER)


def once_up(attempt):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        try:
            return attempt()
        except Exception as error:
            if time.monotonic() > deadline:
                sys.exit(f"a server did not answer: {error}")
            time.sleep(0.1)
