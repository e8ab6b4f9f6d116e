"""Runs `cortex serve` as a real process, and talks to it."""

import http.client
import json
import os
import re
import socket
import sys
from functools import cached_property
from pathlib import Path

import requests

from tests.support.grpc_caller import GrpcCaller
from tests.support.process import TIMEOUT, Process, eventually

ROOT = Path(__file__).parents[2]
CORTEX = Path(sys.executable).with_name("cortex")


def reply_on(connection):
    """Read one HTTP reply from a socket, with its body in `text`."""
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    reply.text = reply.read().decode()
    return reply


class Server(Process):
    """A `cortex serve` process on loopback."""

    COMMAND = (CORTEX, "serve")

    def __init__(self, arguments, env, command=COMMAND, **options):
        super().__init__([*command, *arguments], env, **options)

    def ready(self):
        """Wait until it serves, and return it."""
        self.port = int(self.expect(r"serving \S+ at http://127\.0\.0\.1:(\d+)\S*/predict")[1])
        return self

    def listening(self):
        """Wait until its port is open, and return it."""
        self.port = int(self.expect(r"listening on http://127\.0\.0\.1:(\d+)")[1])
        return self

    def side_port(self, name):
        """Return the port for "gRPC", "FlatBuffers" or "metrics"."""
        return int(self.expect(rf"the port for {name} is 127\.0\.0\.1:(\d+)")[1])

    @cached_property
    def grpc(self):
        return GrpcCaller(self.side_port("gRPC"))

    def request(self, method, path, **options):
        url = f"http://127.0.0.1:{self.port}{path}"
        return requests.request(method, url, timeout=TIMEOUT, **options)

    def post(self, path="/predict", **options):
        return self.request("POST", path, **options)

    def predict(self, payload, path="/predict"):
        """Post a payload that must succeed, and return the reply's JSON."""
        response = self.post(path, json=payload)
        assert response.status_code == 200, f"{response.text}\n{self.log}"
        return response.json()

    def send(self, payload, headers="", path="/predict"):
        """Post a payload, and return the socket from which `reply_on` can read the reply."""
        body, connection = json.dumps(payload), self.connect()
        headers += "Content-Type: application/json\r\n"
        head = f"POST {path} HTTP/1.1\r\n{headers}Content-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        return connection

    def status(self, path):
        return self.request("GET", path).status_code

    def metrics(self):
        """Return each series' value, without the label that names the API."""
        text = re.sub(r'api="[^"]*",?', "", self.request("GET", "/metrics").text).replace("{}", "")
        lines = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
        return {series: float(value) for series, _, value in lines}

    def until(self, series, value):
        """Wait until a series has this value."""
        eventually(lambda: self.metrics().get(series) == value)

    def until_worker_ends(self, pid):
        """Wait until a replaced worker has exited, and so has passed on its idle connections."""

        def has_ended():
            self.status("/healthz")  # a round trip, so that this loop does not spin
            try:
                os.kill(pid, 0)
            except ProcessLookupError:
                return True

        eventually(has_ended)

    def model(self, name=None):
        """Return what `GET /models` says of a model, or of the first one."""
        listed = self.request("GET", "/models").json()["models"]
        return next((each for each in listed if name in (None, each["name"])), {"versions": []})

    def states(self, name=None):
        """Return the state of each version of a model."""
        return {each["version"]: each["state"] for each in self.model(name)["versions"]}

    def until_states(self, states, name=None):
        eventually(lambda: self.states(name) == states)

    def error_of(self, version, name=None):
        """Wait until a version has an error, and return it."""
        errors = {}

        def has_one():
            errors.update({x["version"]: x["error"] for x in self.model(name)["versions"]})
            return errors.get(version)

        eventually(has_one)
        return errors[version]

    def polls(self, count=2, result="good"):
        """Wait until the server has polled storage so many more times."""
        series = f'cortex_model_polls_total{{result="{result}"}}'
        target = self.metrics()[series] + count
        eventually(lambda: self.metrics()[series] >= target)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), TIMEOUT)
