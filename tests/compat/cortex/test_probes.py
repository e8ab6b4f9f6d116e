"""The readiness, liveness and request files."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cortex.compat.cortex.probes import Probes
from cortex.config.behaviour import ProbeFiles
from cortex.config.options import ProbeOptions

PREDICTOR = """
    class PythonPredictor:
        def __init__(self):
            open("latch").read()

        def predict(self):
            print("predicting", flush=True)
            return open("latch").read()
"""


def test_files_follow_the_servers_state(project, launch, tmp_path):
    folder = project("predictor: {path: predictor.py}", PREDICTOR)
    os.mkfifo(folder / "latch")
    ready, live, requests = (tmp_path / name for name in ("ready", "live", "requests"))
    ready.write_text("left by a server that was killed")
    server = launch(
        folder, "--readiness-file", ready, "--liveness-file", live, "--requests-dir", requests
    )
    with (folder / "latch").open("w"):
        assert not ready.exists()
    server.ready()
    assert ready.exists()
    assert int(live.read_text()) == pytest.approx(time.time(), abs=120)

    with ThreadPoolExecutor() as pool:
        response = pool.submit(server.post, headers={"X-Request-Id": "../../escape"})
        server.expect("predicting")
        (name,) = os.listdir(requests)
        server.popen.terminate()
        server.expect("stopping")
        assert (ready.exists(), live.exists()) == (False, True)
        (folder / "latch").write_text("done")
    assert name.startswith(response.result().headers["X-Request-Id"])
    assert (server.wait(), live.exists(), os.listdir(requests)) == (0, False, [])


def test_usual_files_are_written_only_where_their_folder_is_set_up(tmp_path):
    usual = ((f"{tmp_path}/a", str(tmp_path)), (f"{tmp_path}/b", f"{tmp_path}/absent"))
    probes = Probes(ProbeOptions(None, None, None), ProbeFiles(readiness=usual))
    probes.start()
    assert (os.listdir(tmp_path), probes.in_flight) == (["a"], None)
