"""Says where the server listens, and how to try it."""

import logging
import shlex

from cortex.lib.log import logger


def greet(name: str, base_url: str, example: str | None, needs_key: bool) -> None:
    always = logger.getChild("greeting")  # with `--port 0`, nothing else gives the URL
    always.setLevel(logging.INFO)
    url = base_url + "/predict"
    local_url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
    command = ["curl", local_url]
    if needs_key:
        command += ["-H", "Authorization: Bearer KEY"]
    if example is not None:
        command += ["-H", "Content-Type: application/json", "-d", example]
    always.info("serving %s at %s; try:\n%s", name, url, shlex.join(command))
