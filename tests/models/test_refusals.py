"""A version that has been refused stays out, and a live model changes only through the gate."""

import glob
import json
import os
import pickle
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import cortex
from tests.support import models
from tests.support.process import eventually
from tests.support.publishing import (
    ADMIN,
    WITH_ADMIN,
    doubling,
    inside,
    lines,
    publish,
    spec,
    traffic,
    version,
)
from tests.support.server import CORTEX

FIRST_OUTPUT = """
    class ONNXPredictor:
        def __init__(self, onnx_client):
            self.client = onnx_client

        def predict(self, payload):
            return self.client.predict(payload)[0]
"""
WITH_CODE = "path: predictor.py"


def two_outputs(*order, factor=2):
    """`y` is x times the factor, and `minus` is -x."""
    nodes = [helper.make_node("Mul", ["x", "k"], ["y"]), helper.make_node("Neg", ["x"], ["minus"])]
    fields = [models.tensor("x", shape=["N"])], [models.tensor(name) for name in order]
    return {"model.onnx": models.graph(nodes, *fields, k=np.float32([factor]))}


def mapped_weights(factor):
    """y = x * factor, by weights in a second file that is large enough to be mapped."""
    nodes = [helper.make_node("Gather", ["k", "x"], ["y"])]
    fields = [models.tensor("x", "int64", ["N"])], [models.tensor("y")]
    weights = np.arange(300_000, dtype=np.float32) * factor
    model = onnx.load_from_string(models.graph(nodes, *fields, k=weights))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "weights.bin")
    model.graph.initializer[0].ClearField("raw_data")
    return {"model.onnx": model.SerializeToString(), "weights.bin": weights.tobytes()}


def reload(server):
    """Return the process id of a new worker."""
    count = server.log.count("all workers have been replaced")
    server.popen.send_signal(signal.SIGHUP)
    eventually(lambda: server.log.count("all workers have been replaced") > count)
    return int(re.findall(r"is serving \(pid (\d+)", server.log)[-1])


def kill(server, worker):
    count = server.log.count("is serving (pid")
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: server.log.count("is serving (pid") > count)


@pytest.fixture
def new_container(tmp_path):
    """The folder gets new inodes and times, and the cache and the state are gone."""

    def new_container(folder):
        old = folder.rename(tmp_path / "old")
        shutil.copytree(old, folder, copy_function=shutil.copyfile)
        for gone in (old, tmp_path / "cache", tmp_path / "state"):
            shutil.rmtree(gone)

    return new_container


def test_signature_stays_refused_until_it_is_promoted(project, serve, new_container):
    files = inside("m/1", two_outputs("y", "minus"))
    folder = project(spec(predictor=WITH_CODE), FIRST_OUTPUT, files)
    server = serve(folder, "--workers", 2)
    for number in (2, 3):  # only the record tells that version 3's callers know version 1
        publish(folder / f"m/{number}", two_outputs("minus", "y"))
        assert "has moved in the list of outputs" in server.error_of(str(number))
    (folder / "train.py").write_text("# a change to the project, but not to the predictor")
    kill(server, reload(server))
    assert [server.predict([1]) for _ in range(4)] == [[2]] * 4
    server.stop()

    (folder / "notes.txt").write_text("this is no change to the project")
    server = serve(folder)
    assert server.states() == {"1": "serving", "2": "failed", "3": "failed"}
    assert 'version 3 of "m" stays out: version 3 would break the callers' in server.log
    assert "POST /admin/models/m/promote" in server.log
    server.stop()

    shutil.rmtree(folder / "m/3")
    new_container(folder)
    server = serve(folder, env=WITH_ADMIN)
    assert (server.predict([1]), server.states()) == ([2], {"1": "serving", "2": "failed"})
    assert server.post("/admin/models/m/promote", headers=ADMIN).status_code == 200
    server.until_states({"2": "serving"})
    server.stop()
    assert serve(folder).predict([1]) == [-1]


def test_load_judges_a_signature_anew_once_the_predictor_has_changed(
    project, serve, tmp_path, monkeypatch
):
    def answer():
        with cortex.load(folder) as api:
            return api.predict([1])

    monkeypatch.setenv("CORTEX_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("CORTEX_CACHE_DIR", str(tmp_path / "own-cache"))
    files = inside("m/1", two_outputs("y", "minus"))
    files |= inside("m/2", two_outputs("minus", "y", factor=3))
    folder = project(spec(predictor=WITH_CODE), FIRST_OUTPUT, files)
    assert answer() == [2]
    server = serve(folder)
    server.polls()
    project(spec(predictor=WITH_CODE), FIRST_OUTPUT.replace("[0]", "[1]"))
    assert answer() == [3]
    reload(server)
    assert server.predict([1]) == [3]
    assert "That is allowed, as the predictor's code has changed too" in server.log
    server.stop()

    shutil.rmtree(tmp_path / "state")
    project(
        spec(predictor=WITH_CODE), FIRST_OUTPUT, inside("m/3", two_outputs("y", "minus", factor=4))
    )
    assert answer() == [4]  # it undoes the break that version 2 made
    eventually(lambda: not glob.glob("own-cache/**/*.onnx", root_dir=tmp_path, recursive=True))


def test_version_that_has_served_is_not_held_to_its_older_refusal(project, serve, launch, tmp_path):
    files = inside("m/1", two_outputs("y", "minus")) | inside("m/2", two_outputs("minus", "y"))
    strict = spec(predictor=WITH_CODE)
    server = serve(folder := project(strict, FIRST_OUTPUT, files))
    assert server.predict([1]) == [2]
    for text in (spec("path: m, allow_signature_change: true", predictor=WITH_CODE), strict):
        project(text, FIRST_OUTPUT)
        reload(server)
        assert server.predict([1]) == [-1]

    (rows := tmp_path / "rows.jsonl").write_text('{"x": [1]}\n')
    flags = "--input", rows, "--output", tmp_path / "out", "--config", '{"any": 1}'
    assert launch("submit", folder, *flags, command=(CORTEX, "job")).wait() == 0
    (results,) = tmp_path.glob("out/results-*")
    assert "[-1.0]" in results.read_text()


def test_failed_examples_are_tried_again_once_a_data_file_or_a_variable_changes(project, serve):
    predictor = """
        import os

        class PythonPredictor:
            def __init__(self, model_path):
                self.word = open("word").read() + os.environ["END"]

            def predict(self):
                return self.word
    """
    files = {"word": "old", ".env": "END=", "m/1/w": "", "m/2/w": ""}
    files["m/2/examples.jsonl"] = lines({"request": 0, "response": "new!"})
    server = serve(folder := project(spec(predictor=WITH_CODE), predictor, files))
    assert 'got "old"' in server.error_of("2")
    (folder / "word").write_text("new")
    reload(server)
    assert 'got "new"' in server.error_of("2")
    (folder / ".env").write_text("END=!")
    reload(server)
    assert server.states() == {"2": "serving"}


def test_failed_examples_and_a_crash_hold_though_a_second_try_would_pass(project, serve, launch):
    predictor = """
        import os

        class PythonPredictor:
            def __init__(self, model_path):
                self.word = open(model_path + "/w").read()
                if self.word == "fatal" and "FAULTS" in os.environ:
                    os._exit(9)

            def predict(self):
                return "wrong" if "FAULTS" in os.environ else self.word
    """
    folder = project(spec(predictor=WITH_CODE), predictor, {"m/1/w": "one"})
    server = serve(folder, env={"FAULTS": "1"})
    publish(
        folder / "m/2", {"w": "two", "examples.jsonl": lines({"request": 0, "response": "two"})}
    )
    server.error_of("2")
    publish(folder / "m/3", {"w": "fatal"})
    server.expect("a new worker 0 is serving")
    server.stop()

    app = f"cortex:create_app({str(folder)!r})"
    command = [sys.executable, "-m", "gunicorn", "--bind=127.0.0.1:0"]
    server = launch(app, command=command, env={"HOME": folder.parent})
    server.port = int(server.expect(r"Listening at: http://127\.0\.0\.1:(\d+)")[1])
    assert server.post(json=0).text.strip('"') == "one"
    assert server.states() == {"1": "serving", "2": "failed", "3": "failed"}
    publish(folder / "m/3", {"w": "three"})
    server.until_states({"2": "failed", "3": "serving"})
    server.stop()


@pytest.mark.parametrize("mode", ["shadow", "canary"])
def test_rejection_outlasts_the_container_and_not_the_project(project, serve, new_container, mode):
    def rolling(tolerance):
        keys = f"mode: {mode}, share: 1, min_requests: 3, tolerance: {tolerance}"
        return spec(top=f"rollout: {{{keys}}}")

    server = serve(folder := project(rolling(0.1), files=inside("m/1", version(2))))
    with traffic(server, [1], callers=1):
        publish(folder / "m/2", version(3))
        assert "was rejected" in server.error_of("2")
    server.stop()
    (folder / "written.json").write_text("as by a predictor")
    new_container(folder)
    server = serve(folder)
    (folder / "m/1/model.onnx").touch()
    (folder / "m/2/model.onnx").touch()
    server.polls(4)
    server.until_states({"1": "serving", "2": "rejected"})
    assert (server.predict([1]), f"is a {mode}" in server.log) == ({"y": [2]}, False)
    project(rolling(5))
    reload(server)
    server.until_states({"1": "serving", "2": mode})
    for text in (spec(), rolling(0.1)) if mode == "shadow" else ():  # it serves, and so it stays
        project(text)
        reload(server)
        assert server.predict([1]) == {"y": [3]}


def test_remote_rollout_needs_a_named_place_and_reads_the_first_release_s_verdicts(
    bucket, project, serve, refused, tmp_path
):
    for number in (1, 2):
        bucket.put(f"m/{number}/model.onnx", models.times(number))
    text = spec(f"path: {bucket.url}/m", "rollout: {mode: shadow}\n")
    for default in (None, "/tmp/cortex/state"):
        log = refused(project(text), env={"CORTEX_STATE_DIR": default})
        assert "Set metadata_root to an s3:// prefix, or --state-dir" in log.splitlines()[-1]

    written = (Path(__file__).parent / "verdicts_format_1.json").read_text()
    bucket.put("meta/rollouts/m.json", written.replace("s3://models", bucket.url).encode())
    folder = project(f"{text}metadata_root: {bucket.url}/meta")
    server = serve(folder, env={"CORTEX_STATE_DIR": None} | WITH_ADMIN)
    assert (server.predict([1]), server.states()) == ({"y": [1]}, {"1": "serving", "2": "rejected"})
    assert server.post("/admin/models/m/promote", headers=ADMIN).status_code == 200
    record = json.loads(bucket.objects("meta/")["meta/rollouts/m.json"])
    assert record["rulings"][-1]["score"] == json.loads(written)["rulings"][0]["score"]
    assert (record["format"], record["rulings"][-1]["verdict"]["is_promoted"]) == (1, True)


def test_examples_that_arrive_late_and_fail_bring_back_the_version_before(project, serve):
    folder = project(spec(), files=inside("m/1", version(2)) | inside("m/2", version(3)))
    server = serve(folder)
    with traffic(server, [1]) as seen:
        publish(folder / "m/2", {"examples.jsonl": lines(doubling())})
        server.until_states({"1": "serving", "2": "failed"})
    assert {status for status, _, _ in seen} <= {200}
    assert server.predict([1]) == {"y": [2]}
    (folder / "m/2/examples.jsonl").unlink()
    server.until_states({"2": "serving"})
    server.stop()
    publish(folder / "m/2", version(3, doubling()))  # the same model, written again
    assert serve(folder).states() == {"1": "serving", "2": "failed"}


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("\n", "examples.jsonl is empty, so it checks nothing"),
        (lines({"request": [1], "expected": 7}), 'examples.jsonl:1: unknown key "expected"'),
    ],
)
def test_check_fails_examples_that_check_nothing(project, launch, text, problem):
    folder = project(spec(), files=inside("m/1", version(2) | {"examples.jsonl": text}))
    check = launch(folder, command=(CORTEX, "check"))
    assert (check.wait(), problem in check.log.splitlines()[-1]) == (1, True)


def test_weights_that_are_overwritten_reach_no_worker_until_they_pass(project, serve):
    files = inside("m/1", mapped_weights(2) | {"examples.jsonl": lines(doubling())})
    server = serve(folder := project(spec(), files=files))
    weights = folder / "m/1/weights.bin"
    with traffic(server, [200_000]) as seen:
        weights.write_bytes(b"half")
        server.error_of("1")
        weights.write_bytes(mapped_weights(3)["weights.bin"])
        eventually(lambda: "examples failed" in server.error_of("1"))
        worker = reload(server)
    assert seen == {(200, "1", '{"y":[400000.0]}')}
    kill(server, worker)
    assert server.predict([1]) == {"y": [2]}
    server.stop()
    server = serve(folder)
    assert server.predict([1]) == {"y": [2]}
    (folder / "m/1/examples.jsonl").write_text(lines(doubling(3)))
    eventually(lambda: server.predict([1]) == {"y": [3]})


def test_model_that_is_loaded_again_has_the_files_that_it_had(project, serve):
    from sklearn.dummy import DummyRegressor

    def constant(value):
        return pickle.dumps(DummyRegressor().fit([[0]], [value]))

    def answers():
        return [server.predict([[0]], f"/predict?model={x}")["prediction"] for x in "abc"]

    text = "predictor: {models: {dir: all, poll_interval: 0, cache_size: 1, disk_cache_size: 1}}"
    folder = project(text, files={f"all/{x}/model.pkl": constant(1) for x in "abc"})
    server, path = serve(folder, "--allow-pickle"), folder / "all/c/model.pkl"
    assert answers() == [[1]] * 3
    before = path.stat()
    path.write_bytes(constant(2))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` may leave it
    assert answers() == [[1]] * 3
    reload(server)
    assert answers() == [[1], [1], [2]]


@pytest.mark.parametrize(("poll", "top"), [("0", ""), ("1h", "rollout: {mode: shadow}")])
def test_cache_leaves_the_signature_check_to_the_first_use(project, serve, tmp_path, poll, top):
    good, swapped = two_outputs("y", "minus", factor=3), two_outputs("minus", "y")
    files = {}
    for name, later in {"a": [good], "b": [swapped], "c": [good], "d": [swapped]}.items():
        for number, each in enumerate([two_outputs("y", "minus"), *later], 1):
            files |= inside(f"all/{name}/{number}", each)
    keys = f"dir: all, poll_interval: {poll}, cache_size: 1, disk_cache_size: 1"
    text = f"name: m\npredictor: {{{WITH_CODE}, models: {{{keys}}}}}\n{top}"
    server = serve(folder := project(text, FIRST_OUTPUT, files))
    reload(server)
    assert "loaded model.onnx" not in server.log
    for path in ("c/2", "d/1"):  # which changes only their ctimes
        (folder / "all" / path / "model.onnx").chmod(0o600)
    assert [server.predict([1], f"/predict?model={x}") for x in "abcd"] == [[3], [2], [3], [2]]
    assert server.states("b") == {"1": "serving", "2": "failed"}
    eventually(
        lambda: any("would break" in x.read_text() for x in tmp_path.glob("state/**/b.json"))
    )


def test_copies_go_when_their_source_has_gone(project, serve, tmp_path):
    folder = project(spec("path: run-1"), files=inside("run-1", version(2)))
    server = serve(folder)
    server.polls()
    server.stop()
    (old,) = tmp_path.glob("cache/**/model.onnx")
    (folder / "run-1").rename(folder / "run-2")
    serve(project(spec("path: run-2")))
    eventually(lambda: not old.exists())


def test_two_folders_of_one_number_are_an_error_that_names_both(project, serve, refused):
    files = inside("all/a/002", version(2)) | inside("all/b/1", version(1))
    server = serve(folder := project(spec("dir: all"), files=files))
    publish(folder / "all/a/2", version(3))
    publish(folder / "all/b/2", version(5))
    server.until_states({"2": "serving"}, "b")
    problem = 'the folders "002" and "2" are both version 2'
    assert problem in server.model("a")["error"]
    assert server.predict([1], "/predict?model=a") == {"y": [2]}
    assert problem in refused(folder).splitlines()[-1]


def test_single_file_with_a_new_signature_stays_out_only_of_its_own_folder(serve, launch, tmp_path):
    old, new = two_outputs("y", "minus"), two_outputs("y", factor=3)
    here, there = (models.write_files(tmp_path / name, old) for name in ("here", "there"))
    server = serve(here / "model.onnx")
    for folder in here, there:
        models.write_files(folder, new | {"in.jsonl": "1\n"})
    reload(server)
    server.expect(r"stays out: .*would break .* or remove \S+model.json and restart")
    assert server.predict([1])["y"] == [2]
    server.stop()
    places = "--input", here / "in.jsonl", "--output", tmp_path / "out"
    job = launch(here / "model.onnx", *places, command=(CORTEX, "job", "submit"))
    assert (job.wait(), "have not passed the gate" in job.log) == (1, True)
    assert serve(there / "model.onnx").predict([1])["y"] == [3]


def test_reload_flag_follows_a_new_signature(serve, tmp_path):
    folder = models.write_files(tmp_path / "m", two_outputs("y", "minus"))
    server = serve(folder / "model.onnx", "--reload")
    publish(folder, two_outputs("y", factor=3))
    server.expect("all workers have been replaced")
    assert server.predict([1])["y"] == [3]
