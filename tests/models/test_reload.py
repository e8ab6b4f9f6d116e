"""Versions that come, change and go under a running server."""

import hashlib
import os
import signal
import sys

import numpy as np
import pytest
from onnx import helper

from tests.support import models
from tests.support.process import eventually, free_port
from tests.support.publishing import inside, publish, remove, spec, traffic, version
from tests.support.server import CORTEX, reply_on
from tests.support.tf_serving import export
from tests.support.web import Site

LOADING = """
    import os

    class Model:
        def __init__(self, path):
            self.text = open(path + "/w.txt").read()
            if self.text == "slow":
                print("loading", flush=True)
                open("latch").read()
            if self.text == "fatal":
                os._exit(9)
            assert self.text != "corrupt", "these are no weights"

        def __del__(self):
            print("freed", self.text, flush=True)

    class PythonPredictor:
        def __init__(self, python_client):
            self.client = python_client

        def load_model(self, model_path):
            return Model(model_path)

        def predict(self, payload):
            first = self.client.get_model().text
            if payload == "wait":
                print("waiting", flush=True)
                open("latch").read()
            return [first, self.client.get_model().text]
"""


@pytest.fixture
def loading(project):
    folder = project(spec(predictor="path: predictor.py"), LOADING, {"m/1/w.txt": "one"})
    os.mkfifo(folder / "latch")
    return folder


def put(bucket, folder, files):
    for name, content in inside(folder, files).items():
        bucket.put(name, content.encode() if isinstance(content, str) else content)


def answer(server, path="/predict"):
    reply = server.post(path, json=[1])
    return reply.json()["y"][0], reply.headers["X-Model-Version"]


def test_version_that_is_still_uploading(bucket, proxy, project, serve):
    put(bucket, "m/1", version(2))
    server = serve(project(spec(f"path: {bucket.url}/m")), "--workers", 2)
    files = models.with_external_weights(3)
    with traffic(server, [1]) as seen:
        bucket.put("m/2/model.onnx", files["model.onnx"])
        assert 'keeps weights in "weights.bin"' in server.error_of("2")
        server.polls()
        assert seen == {(200, "1", '{"y":[2.0]}')}
        assert server.metrics()['cortex_model_versions{model="m",state="failed"}'] == 1
        bucket.put("m/2/weights.bin", files["weights.bin"])
        server.until_states({"2": "serving"})
        eventually(lambda: len(seen) > 1)
    assert seen == {(200, "1", '{"y":[2.0]}'), (200, "2", '{"y":[3.0]}')}
    assert 'ERROR version 2 of "m" does not serve' in server.log
    assert [proxy.downloads.count(x) for x in ("m/1/model.onnx", "m/2/weights.bin")] == [1, 1]


@pytest.mark.usefixtures("engine")
def test_no_gap_while_a_slow_version_loads_or_a_corrupt_one_fails(loading, serve):
    server = serve(loading)
    with traffic(server, "now") as seen:
        eventually(lambda: seen)
        publish(loading / "m/2", {"w.txt": "slow"})
        server.expect("(?m)^loading")
        assert server.states() == {"1": "serving", "2": "loading"}
        assert server.predict("now") == ["one", "one"]
        (loading / "latch").write_text("")
        server.until_states({"2": "serving"})
        publish(loading / "m/3", {"w.txt": "corrupt"})
        error = server.error_of("3")
        assert server.predict("now") == ["slow", "slow"]
    assert seen <= {(200, "1", '["one","one"]'), (200, "2", '["slow","slow"]')}
    assert error == "load_model failed on version 3: AssertionError: these are no weights"
    assert server.states() == {"2": "serving", "3": "failed"}


def test_request_keeps_its_version_which_is_unloaded_afterwards(loading, serve):
    server = serve(loading)
    with server.send("wait") as connection:
        server.expect("waiting\n")
        publish(loading / "m/2", {"w.txt": "two"})
        server.until_states({"2": "serving"})
        server.polls()
        assert "freed" not in server.log
        (loading / "latch").write_text("")
        assert reply_on(connection).text == '["one","one"]'
        server.expect("freed one")


@pytest.mark.parametrize("wrapper", ["", "StreamingResponse"])
def test_stream_keeps_its_version_to_its_end(project, serve, wrapper):
    predictor = f"""
        from starlette.responses import StreamingResponse

        class ONNXPredictor:
            def __init__(self, onnx_client):
                self.client = onnx_client

            def predict(self):
                return {wrapper}(self.chunks())

            def chunks(self):
                yield str(self.client.predict([1])[0])
                print("waiting", flush=True)
                open("latch").read()
                yield str(self.client.predict([1])[0])
    """
    folder = project(spec(predictor="path: predictor.py"), predictor, inside("m/1", version(7)))
    os.mkfifo(folder / "latch")
    server = serve(folder)
    with server.send(None) as connection:
        server.expect("waiting\n")
        publish(folder / "m/2", version(8))
        server.until_states({"2": "serving"})
        (folder / "latch").write_text("")
        assert reply_on(connection).text.count("[7.]") == 2
    server.until("cortex_models_in_memory", 1)


def test_version_that_kills_its_worker_is_not_tried_again(loading, serve):
    server = serve(loading)
    publish(loading / "m/2", {"w.txt": "fatal"})
    server.expect("a new worker 0 is serving")
    assert "the worker exited with status 9" in server.error_of("2")
    server.polls()
    assert server.predict("now") == ["one", "one"]
    assert server.metrics()['cortex_worker_replacements_total{reason="crash"}'] == 1


def test_version_that_fails_on_its_first_use_falls_back(loading, serve):
    publish(loading / "m/2", {"w.txt": "corrupt"})
    server = serve(loading)
    assert server.predict("now") == ["one", "one"]
    assert server.states() == {"1": "serving", "2": "failed"}
    publish(loading / "m/2", {"w.txt": "two"})
    (loading / "m/w.txt").write_text("stray")
    server.expect("would hide its versions")
    server.until_states({"2": "serving"})


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere only the peak is known")
def test_memory_levels_off_and_retired_files_leave_the_disk(project, serve, tmp_path):
    nodes = [helper.make_node("Gather", ["k", "x"], ["y"])]
    inputs, outputs = [models.tensor("x", "int64", ["N"])], [models.tensor("y")]

    def replace(number):
        weights = np.full(5_000_000, number, np.float32)
        graph = models.graph(nodes, inputs, outputs, k=weights)
        publish(folder / "store", {"m.tar": models.tarred({"model.onnx": graph}, "")})

    folder = project(spec("path: store/m.tar"))  # an archive is unpacked in the download cache
    replace(0)
    server, sizes = serve(folder), []
    for number in range(1, 21):
        replace(number)
        eventually(lambda n=number: server.predict([7]) == {"y": [n]})
        server.until("cortex_models_in_memory", 1)
        sizes.append(server.metrics()["cortex_resident_memory_bytes"])
    assert min(sizes[-10:]) < max(sizes[:3]) + 100e6  # of the 160 MB or more that a leak would be
    eventually(lambda: len(os.listdir(next(tmp_path.glob("cache/models/*")))) == 1)


def test_outage_and_empty_listing_unload_nothing_and_removal_rolls_back(
    bucket, proxy, project, serve
):
    for number in (1, 2):
        put(bucket, f"m/{number}", version(number))
    folder, once = project(spec(f"path: {bucket.url}/m")), {"AWS_MAX_ATTEMPTS": "1"}
    server = serve(folder, env=once)
    proxy.fault = lambda request: 503
    server.polls(result="failed")
    age = server.metrics()["cortex_model_poll_age_seconds"]
    server.polls(result="failed")
    assert server.metrics()["cortex_model_poll_age_seconds"] > age
    assert "answered 503" in server.model()["error"]
    assert answer(server) == answer(serve(folder, env=once)) == (2, "2")

    for number in (1, 2):
        bucket.client.delete_object(Bucket=bucket.name, Key=f"m/{number}/model.onnx")
    proxy.fault = lambda request: None
    server.expect("there are no files under")
    assert answer(server) == (2, "2")
    put(bucket, "m/1", version(1))
    server.until_states({"1": "serving"})
    assert (answer(server), server.model()["error"]) == ((1, "1"), None)


def test_download_that_fails_is_tried_again_though_nothing_has_changed(
    bucket, project, serve, tmp_path
):
    put(bucket, "m/1", version(1))
    full = tmp_path / "full"
    command = (
        "import os, shutil; from cortex.cli import main; usage = shutil.disk_usage; "
        f"shutil.disk_usage = lambda x: usage(x)._replace(free=0) if os.path.exists({str(full)!r}) "
        "else usage(x); main()"
    )
    folder = project(spec(f"path: {bucket.url}/m"))
    server = serve(folder, command=[sys.executable, "-c", command, "serve"])
    full.touch()
    put(bucket, "m/2", version(2))
    assert "of disk space" in server.error_of("2")
    assert answer(server) == (1, "1")
    full.unlink()
    server.until_states({"2": "serving"})


def test_start_skips_a_broken_version_and_a_new_worker_runs_what_serves(project, serve):
    folder = project(spec(), files=inside("m/1", version(1)) | {"m/2/model.onnx": "junk"})
    server = serve(folder)
    assert (answer(server), server.states()) == ((1, "1"), {"1": "serving", "2": "failed"})
    publish(folder / "m/2", version(2))
    server.until_states({"2": "serving"})
    server.popen.send_signal(signal.SIGHUP)
    os.kill(int(server.expect(r"is serving \(pid (\d+)")[1]), signal.SIGKILL)
    server.expect(r"(?s)was ended by signal.*is serving \(pid")
    assert answer(server) == (2, "2")
    remove(folder / "m/2")
    server.until_states({"1": "serving"})


def test_log_beside_the_model_does_not_make_it_new(project, launch):
    predictor = """
        class PythonPredictor:
            def __init__(self, model_path):
                with open(model_path + "/run.log", "a") as log:
                    log.write(open(model_path + "/sub/.hidden").read())

            def predict(self):
                pass
    """
    files = {"m/w": "", "m/run.log": "", "m/sub/.hidden": "built"}
    folder = project(spec(predictor="path: predictor.py"), predictor, files)
    port, script = free_port(), 'exec "$0" serve "$@" --cache-dir "$1/m/cache" 2>"$1/m/out"'
    server = launch(folder, "--port", port, command=["sh", "-c", script, CORTEX])
    eventually(lambda: (folder / "m/out").exists() and "curl" in (folder / "m/out").read_text())
    server.port = port
    server.polls(10)
    assert (folder / "m/run.log").read_text() == "built"


def test_requests_choose_a_model_and_a_version_or_label(project, serve):
    files = {f"all/a/{n}/model.onnx": models.times(n) for n in (1, 2, 9, 10)}
    keys = "dir: all, versions: latest 2, labels: {Stable: 1, next: 11}"
    folder = project(spec(keys), files=files | inside("all/b", version(7)))
    server = serve(folder)
    asked = ["a", "a&version=9", "a&version=STABLE", "b"]
    assert [answer(server, f"/predict?model={x}")[0] for x in asked] == [10, 9, 1, 7]
    wrong = ["a&version=2", "a&version=next", "c", "../all/a"]
    assert {server.post(f"/predict?model={x}", json=[1]).status_code for x in wrong} == {404}
    assert "choose one with ?model=" in server.post(json=[1]).json()["error"]

    publish(folder / "all/a/11", version(11))
    publish(folder / "all/c", version(3))
    remove(folder / "all/b")
    server.until_states({"1": "serving", "10": "serving", "11": "serving"}, "a")
    server.until_states({"1": "serving"}, "c")
    server.until_states({}, "b")
    assert [answer(server, f"/predict?model={x}")[0] for x in ("a&version=next", "c")] == [11, 3]
    assert server.post("/predict?model=b", json=[1]).status_code == 404


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_predictor_that_takes_model_path_is_built_for_each_version(project, serve, kind):
    predictor = f"""
        import threading

        class ONNXPredictor:
            def __init__(self, onnx_client, model_path, config):
                self.client, self.word = onnx_client, open(model_path + "/word").read()
                self.first, self.thread = onnx_client.predict([1])[0], threading.get_ident()
                config.pop("once")

            {kind} predict(self, payload):
                assert self.thread == threading.get_ident() or {kind != "def"}
                return [self.word, self.first, self.client.predict(payload)[0]]
    """
    files = inside("m/1", version(1) | {"word": "one"})
    folder = project(spec(predictor="path: predictor.py, config: {once: 1}"), predictor, files)
    server = serve(folder)
    with traffic(server, [1]) as seen:
        eventually(lambda: seen)
        publish(folder / "m/2", version(2) | {"word": "two"})
        eventually(lambda: len(seen) > 1)
    assert seen == {(200, "1", '["one",[1.0],[1.0]]'), (200, "2", '["two",[2.0],[2.0]]')}
    server.until("cortex_models_in_memory", 1)


def test_tf_serving_follows_and_keeps_what_works(tf_serving, bucket, project, serve):
    put(bucket, "m/1", export(2))
    folder = project(spec(f"path: {bucket.url}/m"))
    server = serve(folder, "--tf-serve-port", tf_serving.start().port, "--workers", 2)
    with traffic(server, [1]) as seen:
        put(bucket, "m/2", export("damaged"))
        server.expect("not a graph")
        for factor in (3, 4):  # the second are new weights under a number that serves
            put(bucket, "m/2", export(factor))
            eventually(lambda n=factor: (200, "2", f'{{"y":[{n}.0]}}') in seen)
    assert {status for status, _, _ in seen} == {200}
    eventually(lambda: len(tf_serving.finish_loading()["m"]) == 1)
    assert [] not in tf_serving.reloads


def test_archive_on_the_web_is_held_to_its_sha256(project, serve, refused):
    good = models.zipped(inside("pack", version(2)))
    with Site(tls=False) as site:
        site.put("m.zip", good)
        keys = f"path: {site.url}/m.zip, sha256: {hashlib.sha256(good).hexdigest().upper()}"
        server = serve(folder := project(spec(keys)))
        site.put("m.zip", models.zipped(version(3)))
        assert "it is not the file that was meant" in server.error_of("1")
        downloads = server.log.count("downloading")
        server.polls(5)
        assert (answer(server), server.log.count("downloading")) == ((2, "1"), downloads)
        assert "has the SHA-256" in refused(folder).splitlines()[-1]
