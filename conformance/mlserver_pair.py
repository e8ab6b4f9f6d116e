"""Starts one folder under our server and under MLServer's, and makes their replies comparable."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from functools import cache, cached_property

import grpc
import requests
from google.protobuf.json_format import MessageToDict

from conformance.environments import program
from tests.support.grpc_caller import V2, GrpcCaller
from tests.support.process import TIMEOUT, eventually, free_port
from tests.support.server import ROOT, Server

MODELS = ROOT / "conformance/mlserver_models"
ADMIN = {"Authorization": "Bearer admin-key"}
_COMPARED_HEADERS = ("ce-", "x-shop", "access-control-allow-origin")


@cache
def command(environment, name):
    """Return a program's path, after compiling MLServer's bytecode, which no server writes."""
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    subprocess.run([program(environment), "-c", "import mlserver"], env=variables, check=True)
    return program(environment, name)


def cortex_command(verb="serve"):
    return command("mlserver-host", "cortex"), verb


class Caller:
    """Calls either server. Each method returns the parts of a reply that are compared."""

    def rest(self, method, path, body=None, headers=None):
        reply = self.request(method, path, json=body, headers=headers)
        content = reply.text
        if reply.headers.get("content-type", "").startswith("text/event-stream"):
            content = [json.loads(x.removeprefix("data: ")) for x in content.split("\n\n") if x]
        elif content:
            with suppress(ValueError):
                content = reply.json()
        return reply.status_code, content, _compared_headers(reply.headers.items())

    def infer(self, model, *inputs, action="infer", headers=None, **more):
        body = {"id": "r1", "inputs": inputs} | more
        return self.rest("POST", f"/v2/models/{model}/{action}", body, headers)

    def unary(self, name, request=None, metadata=()):
        try:
            method = self.grpc.method(V2, name)
            reply, call = method.with_call(request or {}, TIMEOUT, metadata)
        except grpc.RpcError as error:
            return error.code().name, error.details(), {}
        return "OK", _as_dict(reply), _compared_headers(call.trailing_metadata())

    def stream(self, requests):
        method = self.grpc.method(V2, "ModelStreamInfer", "inference.ModelInferResponse")
        replies = []
        call = method(iter(requests), TIMEOUT)
        try:
            for each in call:
                replies.append(_as_dict(each))
        except grpc.RpcError as error:
            return error.code().name, [*replies, error.details()], {}
        return "OK", replies, _compared_headers(call.trailing_metadata())


class CortexServer(Caller, Server):
    """Runs `cortex serve` on a folder, in an environment that has MLServer."""

    def __init__(self, folder, scratch, *flags, env=None):
        self.folder = folder
        variables = {
            "CORTEX_SERVING_PORT": 0,
            "CORTEX_ADMIN_KEY": "admin-key",
            "CORTEX_STATSD": f"127.0.0.1:{free_port()}",
            "CORTEX_CACHE_DIR": scratch / "cache",
            "CORTEX_STATE_DIR": scratch / "state",
            "CORTEX_READINESS_FILE": scratch / "ready",
            "PYTHONDONTWRITEBYTECODE": 1,
        }
        super().__init__([folder, *flags], variables | (env or {}), cortex_command(), cwd=scratch)

    @property
    def grpc_port(self):
        return self.side_port("gRPC")


class ReferenceServer(Caller, Server):
    """Runs `mlserver start` on a folder."""

    def __init__(self, folder, scratch):
        self.folder = folder
        self.port, self.grpc_port, self.metrics_port = (free_port() for _ in range(3))
        variables = {
            "MLSERVER_HOST": "127.0.0.1",
            "MLSERVER_HTTP_PORT": self.port,
            "MLSERVER_GRPC_PORT": self.grpc_port,
            "MLSERVER_METRICS_PORT": self.metrics_port,
            "PYTHONDONTWRITEBYTECODE": 1,
        }
        super().__init__(
            [folder], variables, (command("mlserver", "mlserver"), "start"), cwd=scratch
        )

    def ready(self):
        def has_loaded():
            assert self.popen.poll() is None, self.log
            with suppress(requests.ConnectionError):
                listed = self.rest("POST", "/v2/repository/index", {})[1]
                return all(each["state"] == "READY" for each in listed)

        self.expect("gRPC server running")
        eventually(has_loaded)
        return self

    @cached_property
    def grpc(self):
        return GrpcCaller(self.grpc_port)


def copy_of_models(scratch):
    return shutil.copytree(MODELS, scratch / "models", ignore=shutil.ignore_patterns("__pycache__"))


def _as_dict(message):
    """Return a reply as a dict, without the empty `contents` that MLServer adds to raw outputs."""
    for output in message.outputs if getattr(message, "raw_output_contents", None) else ():
        if not output.contents.ByteSize():
            output.ClearField("contents")
    return MessageToDict(message, preserving_proto_field_name=True)


def _compared_headers(headers):
    return {
        name.lower(): value for name, value in headers if name.lower().startswith(_COMPARED_HEADERS)
    }
