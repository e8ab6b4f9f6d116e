"""`cortex serve` as a real process."""

import socket
import sys
from pathlib import Path

import requests

from tests.support.process import PATIENCE, Process

ROOT = Path(__file__).parents[2]
CORTEX = Path(sys.executable).with_name("cortex")


class Server(Process):
    def __init__(self, arguments, env, command=(CORTEX, "serve"), **options):
        super().__init__([*command, *arguments], env, **options)

    def ready(self):
        self.port = int(self.expect(r"serving \S+ at http://127\.0\.0\.1:(\d+)/predict")[1])
        return self

    def request(self, method, path, **options):
        url = f"http://127.0.0.1:{self.port}{path}"
        return requests.request(method, url, timeout=PATIENCE, **options)

    def post(self, path="/predict", **options):
        return self.request("POST", path, **options)

    def predict(self, payload, path="/predict"):
        response = self.post(path, json=payload)
        assert response.status_code == 200, f"{response.text}\n{self.log}"
        return response.json()

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE)
