"""`cortex.load`: an API in the caller's own process."""

import gc
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import cortex
from tests.support import models, publishing
from tests.support.process import eventually
from tests.support.server import ROOT

SPEC = "predictor: {path: predictor.py}"
AT_HOME = """
import os, helper

class PythonPredictor:
    def predict(self, payload):
        import late
        return [helper.NAME, late.NAME, os.environ["WHO"], open("who.txt").read()]
"""


def at_home(folder, name):
    module = f"NAME = {name!r}"
    files = {"helper.py": module, "late.py": module, ".env": f"WHO={name}", "who.txt": name}
    return models.write_files(folder, files | {"cortex.yaml": SPEC, "predictor.py": AT_HOME})


def state():
    ours = {"helper", "late", "predictor"} & sys.modules.keys()
    return os.getcwd(), list(sys.path), dict(os.environ), ours


def test_projects_with_the_same_module_names_keep_apart_and_leave_no_trace(tmp_path):
    before = state()
    with (
        cortex.load(at_home(tmp_path / "a", "a")) as a,
        cortex.load(at_home(tmp_path / "b", "b")) as b,
    ):
        assert state() == before
        assert [each.predict({}) for each in (a, b, a)] == [["a"] * 4, ["b"] * 4, ["a"] * 4]
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(a.predict, range(20))) == [["a"] * 4] * 20
        with cortex.load(at_home(tmp_path / "a", "c")) as edited:
            assert edited.predict({}) == ["c"] * 4
    assert state() == before


def test_failed_load_leaves_no_trace(project):
    before = state()
    with pytest.raises(cortex.StartError, match="ZeroDivisionError"):
        cortex.load(project(SPEC, "import helper\n1 / 0", {"helper.py": "", ".env": "WHO=x"}))
    assert state() == before


def test_failed_load_removes_its_copies_of_local_models(project, tmp_path, monkeypatch):
    monkeypatch.setenv("CORTEX_CACHE_DIR", str(tmp_path / "cache"))
    spec = publishing.spec(predictor="path: predictor.py")
    with pytest.raises(cortex.StartError, match="ZeroDivisionError"):
        cortex.load(project(spec, "1 / 0", {"m/model.onnx": models.times(2)}))
    assert (tmp_path / "cache/models").is_dir()
    assert list(tmp_path.glob("cache/**/model.onnx")) == []


def test_model_of_a_closed_api_leaves_memory(project):
    with cortex.load(project(publishing.spec(), files={"m/model.onnx": models.times(2)})) as api:
        model = weakref.ref(api._api.models.loaded().popitem()[1])
    del api

    def is_freed():
        gc.collect()
        return model() is None

    eventually(is_freed)


def test_predictor_may_call_another_project(project, tmp_path):
    outer = f"""
        import cortex

        class PythonPredictor:
            def __init__(self):
                self.inner = cortex.load({str(at_home(tmp_path / "a", "a"))!r})

            def predict(self, payload):
                return [*self.inner.predict(payload), open("who.txt").read()]
    """
    with cortex.load(project(SPEC, outer, {"who.txt": "outer"})) as api:
        assert api.predict({}) == [*"aaaa", "outer"]


def test_model_with_no_code_takes_what_a_notebook_has(project):
    files = publishing.inside("m/1", publishing.version(2)) | publishing.inside(
        "m/2", publishing.version(3)
    )
    with cortex.load(project(publishing.spec("path: m, versions: all"), files=files)) as api:
        assert api.predict(np.float32([1, np.nan])) == {"y": [3, None]}
        assert api.predict({"x": pd.Series([1, 2])}, version=1) == {"y": [2, 4]}
        assert api.predict(pd.DataFrame({"x": [1, 2]})) == [{"y": 3}, {"y": 6}]
        assert api.predict(api.example) == {"y": [0]}
        for payload, options, status in (
            ([1], {"version": 9}, 404),
            (["a"], {}, 400),
            (object(), {}, 400),
        ):
            with pytest.raises(cortex.HTTPError) as caught:
                api.predict(payload, **options)
            assert caught.value.status == status
    with pytest.raises(ValueError, match="closed"):
        api.predict([1])


def test_call_goes_the_whole_way_and_a_failure_keeps_its_cause(project):
    predictor = """
        class PythonPredictor:
            after = 0

            def predict(self, payload, query_params, headers):
                if payload == "stream":
                    return ({"n": n} for n in range(2))
                return payload["x"], query_params.get("q"), headers.get("X-Mine"), self.after

            def post_predict(self):
                self.after += 1
    """
    threads = set(threading.enumerate())
    with cortex.load(project(SPEC, predictor)) as api:
        assert api.predict("stream") == [{"n": 0}, {"n": 1}]
        answer = api.predict({"x": (1, 2)}, query_params={"q": "a b"}, headers={"x-MINE": "c"})
        assert answer == [[1, 2], "a b", "c", 1]
        with pytest.raises(cortex.HTTPError, match=r"predict raised KeyError\('x'\)") as caught:
            api.predict({})
    assert caught.value.status == 500 and type(caught.value.__cause__) is KeyError
    eventually(lambda: set(threading.enumerate()) <= threads)


def test_load_runs_the_examples_as_a_server_does(project):
    files = {"m.onnx": models.times(3), "examples.jsonl": publishing.lines(publishing.doubling())}
    with pytest.raises(cortex.StartError, match="1 of 1 examples failed"):
        cortex.load(project("predictor: {models: {path: m.onnx}}", files=files))


def test_example_projects_pass_their_own_tests(tmp_path):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", ROOT / "examples/iris"]
    assert "2 passed" in subprocess.check_output(command, cwd=tmp_path, text=True)
