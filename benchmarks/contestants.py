"""The servers that are compared, and how each is launched."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import request_formats, servers
from benchmarks.environments import program
from benchmarks.processes import free_port
from benchmarks.workloads import WORKLOADS

HERE = Path(__file__).parent
PEER_CODE = HERE / "peers"
MODEL_ONLY_WORKLOADS = ("tiny", "tensor", "batchable")
BEFORE = {"waitress": "before, Waitress", "fast": "before, fast"}


@dataclass(frozen=True)
class Launch:
    model: Path
    port: int
    statsd_port: int
    batch_size: int
    batch_wait_ms: int


@dataclass(frozen=True)
class Contestant:
    title: str
    launcher: Callable[[Launch], tuple[list, dict]]  # gives a command and its variables
    request_format: request_formats.RequestFormat = request_formats.NAMED
    sends_statsd: bool = False
    # By workload, the batch size and the wait in milliseconds that served it best, if any did.
    batching: dict[str, tuple[int, int]] = field(default_factory=dict)
    workloads: tuple[str, ...] = MODEL_ONLY_WORKLOADS

    def format_for(self, workload):
        return workload.request_format or self.request_format

    def command(self, workload, port, statsd_port):
        size, wait = self.batching.get(workload.name, (1, 0))
        command, variables = self.launcher(Launch(workload.model, port, statsd_port, size, wait))
        return command, os.environ | {name: str(value) for name, value in variables.items()}


def _peer_variables(launch):
    return {
        "PYTHONPATH": PEER_CODE,
        "MODEL": launch.model,
        "PORT": launch.port,
        "BATCH_SIZE": launch.batch_size,
        "BATCH_WAIT_MS": launch.batch_wait_ms,
    }


def _recipe(launch):
    arguments = [launch.model, launch.port, launch.statsd_port]
    return [program("recipe"), HERE / "recipe.py", *arguments], {}


def _fastapi(launch):
    return [program("fastapi"), PEER_CODE / "on_fastapi.py"], _peer_variables(launch)


def mlserver(launch, environment="mlserver", runtime="on_mlserver.Inference"):
    return [program(environment, "mlserver"), "start", "."], _peer_variables(launch) | {
        "MLSERVER_HOST": "127.0.0.1",
        "MLSERVER_HTTP_PORT": launch.port,
        "MLSERVER_GRPC_PORT": free_port(),
        "MLSERVER_PARALLEL_WORKERS": 0,
        "MLSERVER_DEBUG": False,
        "MLSERVER_METRICS_ENDPOINT": "",
        "MLSERVER_GZIP_ENABLED": False,
        "MLSERVER_MODEL_NAME": "model",
        "MLSERVER_MODEL_IMPLEMENTATION": runtime,
        "MLSERVER_MODEL_MAX_BATCH_SIZE": launch.batch_size,
        "MLSERVER_MODEL_MAX_BATCH_TIME": launch.batch_wait_ms / 1000,
    }


def bentoml(launch, service="on_bentoml:Inference"):
    command = [program("bentoml", "bentoml"), "serve", service]
    command += ["--working-dir", PEER_CODE, "--host", "127.0.0.1", "--port", launch.port]
    home = launch.model.with_name("bentoml")
    return command, _peer_variables(launch) | {"BENTOML_DO_NOT_TRACK": True, "BENTOML_HOME": home}


def _litserve(launch):
    return [program("litserve"), PEER_CODE / "on_litserve.py"], _peer_variables(launch)


def _mosec(launch):
    script = "iris_on_mosec.py" if launch.model.is_dir() else "on_mosec.py"
    command = [program("mosec"), PEER_CODE / script, "--address", "127.0.0.1"]
    command += ["--port", launch.port, "--log-level", "warning", "--timeout", 30_000]
    return command, _peer_variables(launch)


def cortex_serve(title, flags, cortex=servers.CORTEX):
    def launcher(launch):
        return servers.command([launch.model, *flags], launch.port, launch.statsd_port, cortex), {}

    return Contestant(title, launcher, sends_statsd=True, workloads=tuple(WORKLOADS))


# In the order of a round. Those whose ratio has the least room are near each other.
CONTESTANTS = {
    "bentoml": Contestant(
        "BentoML", bentoml, request_formats.ARRAY_ANSWER, batching={"batchable": (32, 0)}
    ),
    "litserve": Contestant(
        "LitServe", _litserve, batching={"tiny": (16, 5), "batchable": (32, 10)}
    ),
    "mlserver": Contestant(
        "MLServer", mlserver, request_formats.OPEN_INFERENCE, batching={"batchable": (32, 10)}
    ),
    "recipe": Contestant("plain Flask", _recipe, sends_statsd=True),
    "waitress": cortex_serve("Cortex Serve, Waitress", servers.ENGINES["waitress"]),
    "fastapi": Contestant("FastAPI", _fastapi),
    "mosec": Contestant(
        "mosec",
        _mosec,
        batching={"tiny": (16, 1), "iris-batch": (16, 1), "batchable": (32, 10)},
        workloads=(*MODEL_ONLY_WORKLOADS, "iris-batch"),
    ),
    "fast": cortex_serve("Cortex Serve, fast", servers.ENGINES["fast"]),
}


def choose(names, earlier):
    """Return those contestants. With an earlier commit, its engine follows each of ours."""
    chosen = {}
    for name in names:
        chosen[name] = CONTESTANTS[name]
        if earlier and name in BEFORE:
            chosen[f"before-{name}"] = cortex_serve(BEFORE[name], servers.ENGINES[name], earlier)
    return chosen
