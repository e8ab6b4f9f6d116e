"""A server of some models, with a folder of its own for its project and its downloads."""

import json
import os
import re
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

from benchmarks import cores
from benchmarks.models.minio import endpoint
from benchmarks.servers import ENGINES, serving


class Server:
    def __init__(self, process, folder):
        self.pid, self.port, self.folder = process.pid, process.port, folder

    def downloads(self):
        """The folder that has one folder for each copy, whole or partial."""
        (home,) = (self.folder / "cache/models").iterdir()
        return home

    def copies(self):
        return {entry.name for entry in os.scandir(self.downloads()) if entry.is_dir()}

    def metrics(self, *names):
        """From one scrape, each summed over its labels."""
        with urlopen(f"http://127.0.0.1:{self.port}/metrics", timeout=30) as reply:
            text = reply.read().decode()
        found = [re.findall(rf"^{name}(?:{{.*}})? (\S+)$", text, re.MULTILINE) for name in names]
        if not all(found):
            raise LookupError(f"/metrics lacks one of {names}")
        return [sum(map(float, values)) for values in found]

    def loads(self):
        return int(*self.metrics("cortex_model_loads_total"))


@contextmanager
def serving_models(parent, predictor, s3_port, engine="waitress"):
    """`predictor` is that part of cortex.yaml."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    (project := folder / "project").mkdir()
    if code := predictor.get("path"):
        (project / code.name).write_text(code.read_text())
        predictor = predictor | {"path": code.name}
    (project / "cortex.yaml").write_text(json.dumps({"predictor": predictor}))
    os.environ["AWS_ENDPOINT_URL"] = endpoint(s3_port)
    flags = ["--cache-dir", folder / "cache", "--state-dir", folder / "state", *ENGINES[engine]]
    with serving(project, *flags, core=cores.SERVER) as process:
        yield Server(process, folder)
