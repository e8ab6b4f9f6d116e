"""Says where the server listens, and how to try it."""

import logging
import shlex

from cortex.config.spec import ApiSpec
from cortex.lib.log import logger
from cortex.serve.routes import Routes


def greet(spec: ApiSpec, base_url: str, example: str | None, needs_key: bool) -> None:
    always = logger.getChild("greeting")  # with `--port 0`, nothing else gives the URL
    always.setLevel(logging.INFO)
    url = base_url + "/predict"
    local_url = base_url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//127.0.0.1:")
    has_summary = spec.protocols.predict == "cortex"
    command = ["curl", local_url + ("/predict" if has_summary or example else "/metadata")]
    if needs_key:
        command += ["-H", "Authorization: Bearer KEY"]
    if example is not None:
        command += ["-H", "Content-Type: application/json", "-d", example]
    always.info("serving %s at %s; try:\n%s", spec.name, url, shlex.join(command))
    if Routes(spec).has_console:
        always.info("or open %s/console", local_url)
