"""Models that load on first use, and leave when they have been used least recently."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import models
from tests.support.concurrent_requests import ask_together
from tests.support.process import eventually
from tests.support.publishing import doubling, publish, spec, version

COUNTING = """
    import weakref

    alive, most, loads = weakref.WeakSet(), [0], []

    class Model:
        def __init__(self, path):
            self.text, self.cycle = open(path + "/w").read(), self
            alive.add(self)
            most[0] = max(most[0], len(alive))
            loads.append(self.text)
            if self.text == "slow":
                print("loading", flush=True)
                open("latch").read()

    class PythonPredictor:
        def __init__(self, python_client):
            self.client = python_client

        def load_model(self, model_path):
            return Model(model_path)

        def predict(self, payload):
            if payload == "counts":
                return {"most": most[0], "loads": loads}
            if payload == "fail":
                self.client.get_model()
                try:
                    raise ValueError
                except ValueError as error:
                    self.kept = error
                    raise
            return [self.client.get_model(name).text for name in payload]
"""


@pytest.fixture
def counting(project):
    def counting(size):
        keys = f"dir: all, cache_size: {size}, disk_cache_size: 9"
        files = {f"all/{name}/w": name for name in ("a", "b", "c", "d", "slow")}
        folder = project(spec(keys, predictor="path: predictor.py"), COUNTING, files)
        os.mkfifo(folder / "latch")
        return folder

    return counting


def test_least_recently_used_leaves_before_the_next_loads(counting, serve):
    server = serve(counting(2))
    assert [server.predict([name]) for name in "abacab"] == [[name] for name in "abacab"]
    assert server.predict("counts") == {"most": 2, "loads": list("abcb")}
    assert server.predict(list("abcd")) == list("abcd")  # one call, and more than there is room for


def test_failed_call_ends_its_lease_though_its_error_is_kept(counting, serve):
    server = serve(counting(1))
    assert server.post("/predict?model=a", json="fail").status_code == 500
    assert server.predict(["b"]) == ["b"]


@pytest.mark.usefixtures("engine")
def test_callers_of_a_cold_model_share_its_load_and_hold_up_no_other(counting, serve):
    server = serve(folder := counting(3))
    server.predict(["a"])
    with ThreadPoolExecutor(12) as pool:
        cold = [pool.submit(server.predict, [None], "/predict?model=slow") for _ in range(12)]
        server.until("cortex_requests_in_flight", 12)
        server.expect("(?m)^loading")
        assert [server.predict([name]) for name in "ab"] == [["a"], ["b"]]
        (folder / "latch").write_text("")
        assert [each.result() for each in cold] == [["slow"]] * 12
    assert server.predict("counts")["loads"] == ["a", "slow", "b"]


def test_burst_of_loads_keeps_the_last_used_model_loaded(counting, serve):
    server = serve(folder := counting(2))
    server.predict(["b", "a"])
    with ThreadPoolExecutor(3) as pool:
        cold = [pool.submit(server.predict, [None], "/predict?model=slow")]
        server.expect("(?m)^loading")
        cold += [pool.submit(server.predict, [None], f"/predict?model={x}") for x in "cd"]
        server.until("cortex_requests_in_flight", 3)
        server.predict(["a"])
        assert server.predict("counts")["loads"] == ["b", "a", "slow"]
        with open(folder / "latch", "w"):
            (folder / "latch").unlink()  # should it be loaded again, it does not wait
            (folder / "latch").touch()
        assert [each.result() for each in cold] == [["slow"], ["c"], ["d"]]


def test_both_limits_hold_under_concurrent_requests(bucket, proxy, project, serve, tmp_path):
    for number in range(12):
        bucket.put(f"all/m{number}/1/model.onnx", models.times(number))
    server = serve(project(spec(f"dir: {bucket.url}/all, cache_size: 2, disk_cache_size: 3")))
    assert proxy.downloads == []
    (home,), on_disk = tmp_path.glob("cache/models/*"), []

    def count(request):
        if request.is_download:
            on_disk.append(sum("-" in name for name in os.listdir(home)))

    proxy.fault = count
    numbers = [n * n % 12 + n % 2 for n in range(60)]
    with ThreadPoolExecutor(6) as pool:
        answers = pool.map(lambda n: server.predict([1], f"/predict?model=m{n}"), numbers)
        assert [each["y"][0] for each in answers] == numbers
    assert max(on_disk) == 3
    assert server.metrics()["cortex_models_in_memory"] <= 2


def test_file_and_its_weights_are_fetched_on_first_use(bucket, proxy, project, serve):
    for name, content in models.with_external_weights(3).items():
        bucket.put(name, content)
    keys = f"paths: [{{name: a, path: {bucket.url}/model.onnx}}], cache_size: 1, disk_cache_size: 1"
    server = serve(project(spec(keys)))
    assert proxy.downloads == []
    assert server.predict([1], "/predict?model=a") == {"y": [3]}


def test_bad_version_of_a_cold_model_never_serves(project, serve):
    files = {f"all/{name}/1/model.onnx": models.times(2) for name in "abc"}
    folder = project(spec("dir: all, cache_size: 1, disk_cache_size: 1"), files=files)
    publish(folder / "all/c/2", {"model.onnx": "junk"})
    server = serve(folder)
    publish(folder / "all/a/2", version(3, doubling()))
    publish(folder / "all/b/2", {"model.onnx": models.echo(models.tensor("v"))})
    assert "expected 2, got 3" in server.error_of("2", "a")
    assert 'the input "x" is gone' in server.error_of("2", "b")
    assert [server.predict([1], f"/predict?model={x}") for x in "abc"] == [{"y": [2]}] * 3
    assert server.states("c") == {"1": "serving", "2": "failed"}


def test_async_calls_do_not_wait_for_each_others_room(project, serve):
    predictor = """
        import asyncio

        class ONNXPredictor:
            def __init__(self, onnx_client):
                self.client, self.begun, self.all_in = onnx_client, 0, asyncio.Event()

            async def predict(self, payload):
                y, self.begun = self.client.predict([1], payload)[0], self.begun + 1
                if self.begun == 3:
                    self.all_in.set()
                await self.all_in.wait()
                return y
    """
    text = spec("dir: all, cache_size: 1, disk_cache_size: 1", predictor="path: predictor.py")
    files = {f"all/m{n}/model.onnx": models.times(n) for n in range(3)}
    server = serve(project(text, predictor, files), "--threads", 3)
    assert ask_together(server, ["m0", "m1", "m2"]) == [(200, [n]) for n in range(3)]
    eventually(lambda: server.metrics()["cortex_models_in_memory"] <= 1)
