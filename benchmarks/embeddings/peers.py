"""Starts Infinity, and calls fastembed and sentence-transformers."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks import cores, environments
from benchmarks.processes import free_port
from benchmarks.servers import running

_EXPORT = "Xenova/all-MiniLM-L6-v2"
_LAUNCHER = Path(__file__).with_name("on_infinity.py")
_SETTINGS = ("config", "tokenizer", "tokenizer_config", "special_tokens_map")
_VARIABLES = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}


def write_export(folder):
    """Write MiniLM in ONNX, with the length limit that sentence-transformers has."""
    folder.mkdir()
    for name in ("onnx/model.onnx", *(f"{each}.json" for each in _SETTINGS)):
        shutil.copy(hf_hub_download(_EXPORT, name), folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        settings = json.loads((folder / name).read_text())
        changed = {"truncation": None, "padding": None} if name == "tokenizer.json" else {}
        changed = changed or {"model_max_length": 256, "max_length": 256}
        (folder / name).write_text(json.dumps(settings | changed))
    return folder


@contextmanager
def infinity(model, engine, batch_size, folder):
    """Gives the process, with its `port`, once it is ready. It skips its warm-up and the Hub."""
    port = free_port()
    command = [environments.program("infinity", "infinity_emb")]
    if engine == "optimum":
        command = [environments.program("infinity"), _LAUNCHER]
    command += ["v2", "--model-id", model]
    command += ["--engine", engine, "--batch-size", batch_size, "--no-model-warmup"]
    command += ["--no-bettertransformer", "--host", "127.0.0.1", "--port", port]
    command += ["--log-level", "warning", "--device", "cpu", "--pooling-method", "mean"]
    variables = os.environ | _VARIABLES | {"HF_HUB_OFFLINE": "1"}
    with running(command, port, "/health", cores.SERVER, env=variables, cwd=folder) as process:
        yield process


def call(peer, function, **arguments):
    """Call a function of in_process.py on the servers' core."""
    command = [environments.program(peer), Path(__file__).with_name("in_process.py"), function]
    with cores.on(cores.SERVER):
        given, variables = json.dumps(arguments).encode(), os.environ | _VARIABLES
        return json.loads(subprocess.check_output(command, input=given, env=variables))
