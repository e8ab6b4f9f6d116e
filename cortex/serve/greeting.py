"""Says where the server listens, and how to try it."""

import logging
import shlex
import socket

from cortex.lib.api import Api
from cortex.lib.log import logger
from cortex.lib.tensor.json_writer import write_json
from cortex.serve.listener import base_url


def greet(api: Api, listener: socket.socket) -> None:
    always = logger.getChild("greeting")  # with `--port 0`, nothing else gives the URL
    always.setLevel(logging.INFO)
    url = base_url(listener) + "/predict"
    local_url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    command = ["curl", local_url]
    if (example := api.predictor().example()) is not None:
        command += ["-H", "Content-Type: application/json", "-d", write_json(example).decode()]
    always.info("serving %s at %s; try:\n%s", api.spec.name, url, shlex.join(command))
