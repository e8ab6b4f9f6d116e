"""Programs that `make conformance` installs where it can."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import requests

from tests.support.process import TIMEOUT, Process, free_port
from tests.support.server import ROOT

_FOLDERS = [ROOT / ".tools/prometheus/usr/bin", ROOT / ".tools/kubernetes/bin", f"{sys.prefix}/bin"]


def tool(name):
    path = os.pathsep.join([*map(str, _FOLDERS), os.environ["PATH"]])
    return shutil.which(name, path=path) or pytest.skip(f"{name} is not installed")


def output(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


class Prometheus(Process):
    def __init__(self, folder, ports):
        targets = [f"127.0.0.1:{port}" for port in ports]
        job = {"job_name": "cortex", "static_configs": [{"targets": targets}]}
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
        (folder / "prometheus.yml").write_text(json.dumps(config))
        self.address = f"127.0.0.1:{free_port()}"
        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command = [tool("prometheus"), *flags, f"--web.listen-address={self.address}"]
        super().__init__(command, cwd=folder)

    def __enter__(self):
        self.expect("ready to receive web requests")
        return self

    def query(self, text):
        url = f"http://{self.address}/api/v1/query"
        answer = requests.get(url, {"query": text}, timeout=TIMEOUT).json()
        assert answer["status"] == "success", answer
        return [float(each["value"][1]) for each in answer["data"]["result"]]
