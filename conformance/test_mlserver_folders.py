"""Cortex Serve handles MLServer's own test data, faulty folders, and folders that change."""

import json
import os
import queue
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
from google.protobuf.json_format import Parse

from conformance.mlserver_pair import ADMIN, MODELS, CortexServer, cortex_command
from cortex.lib.protos.messages import message
from tests.support.grpc_caller import V2
from tests.support.models import write_files
from tests.support.process import TIMEOUT, eventually
from tests.support.publishing import traffic
from tests.support.server import ROOT

# tests/testdata in github.com/SeldonIO/MLServer
TESTDATA = Path(os.environ.get("MLSERVER_TESTDATA", ROOT.parent / "shared/data/mlserver"))
RUNTIMES = {"runtimes.py": (MODELS / "runtimes.py").read_text()}
SUM = '{"implementation": "runtimes.Sum"}'
ROW = {"name": "x", "shape": [1, 2], "datatype": "INT32", "data": [1, 2]}
NUMBERED = """
    import asyncio, os
    from mlserver import MLModel
    from mlserver.codecs import NumpyRequestCodec
    from mlserver.utils import get_model_uri
    import numpy as np
    from constants import HUNDREDS

    ONES = %d

    async def until_gone(path):
        while os.path.exists(path):
            await asyncio.sleep(0.01)

    class Model(MLModel):
        async def load(self):
            await get_model_uri(self.settings)
            await until_gone("loads-wait")
            self.is_open = True
            return not os.path.exists("unready")

        async def unload(self):
            self.is_open = False
            print("unloaded", HUNDREDS + ONES, flush=True)
            return True

        async def predict(self, payload):
            if not payload.inputs:
                print("waiting", flush=True)
                await until_gone("calls-wait")
            assert self.is_open
            return NumpyRequestCodec.encode_response(self.name, np.array([HUNDREDS + ONES]))
"""


def numbered(folder, hundreds, ones, **parameters):
    return {
        f"{folder}/model.py": NUMBERED % ones,
        f"{folder}/constants.py": f"HUNDREDS = {hundreds}",
        f"{folder}/model-settings.json": json.dumps(
            {"implementation": "model.Model", "parameters": parameters}
        ),
    }


def number(server, model="a", inputs=(ROW,)):
    status, body, _ = server.infer(model, *inputs)
    return body["outputs"][0]["data"][0] if status == 200 else status


def admin_call(server, action, name="a"):
    return server.rest("POST", f"/v2/repository/models/{name}/{action}", None, ADMIN)[:2]


def states(server):
    return {x["name"]: x["state"] for x in server.rest("POST", "/v2/repository/index")[1]}


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(files, *flags, target="", env=None):
            folder = write_files(tmp_path / "models", files)
            return stack.enter_context(CortexServer(folder / target, tmp_path, *flags, env=env))

        yield start


@pytest.mark.skipif(not TESTDATA.is_dir(), reason="set MLSERVER_TESTDATA to MLServer's test data")
def test_recorded_requests_give_their_results(start):
    def recorded(name):
        return json.loads((TESTDATA / name).read_text())

    def over_rest(model, name):
        return server.rest("POST", f"/v2/models/{model}/versions/v1.2.3/infer", recorded(name))[:2]

    def over_grpc(name):
        return Parse(
            (TESTDATA / "grpc" / name).read_text(), message("inference.ModelInferRequest")()
        )

    sums = recorded("model-settings.json") | {"implementation": "runtimes.Sum"}
    texts = {"implementation": "runtimes.Text", "parameters": {"version": "v1.2.3"}}
    files = {
        "settings.json": (TESTDATA / "settings.json").read_text(),
        "sum/model-settings.json": json.dumps(sums),
        "text-model/model-settings.json": json.dumps(texts),
    }
    server = start(RUNTIMES | files).ready()
    for worker in (0, 1):
        server.expect(f'worker {worker}: loaded the model "sum-model" version "v1.2.3"; batches')
    assert "batches of up to 10 requests within 0.4s" in server.log
    assert 'not acted on for the model "sum-model" version "v1.2.3": cache_enabled' in server.log
    reply = server.infer("sum-model", ROW, headers={"Origin": "https://any.example"})
    assert reply[2]["access-control-allow-origin"] == "*"

    for name in ("inference-request.json", "inference-request-with-output.json"):
        _, body = over_rest("sum-model", name)
        total = {"name": "total", "datatype": "INT64", "shape": [1, 1], "data": [6]}
        assert body["outputs"] == [total | {"parameters": {"content_type": "np"}}]
        assert len(body["id"]) == 36
    reply = server.grpc.call(V2, "ModelInfer", over_grpc("model-infer-request.json"))
    (total,) = reply.outputs
    assert (total.name, total.datatype, total.shape) == ("total", "INT64", [1, 1])
    assert (total.contents.int64_contents, len(reply.id)) == ([6], 36)

    status, body = over_rest("sum-model", "inference-request-invalid-datatype.json")
    code, details = server.grpc.refusal(
        V2, "ModelInfer", over_grpc("model-infer-request-invalid-datatype.json")
    )
    assert (status, code) == (400, "INVALID_ARGUMENT")
    assert "INT322" in body["error"] and "INT322" in details

    question = "What is the capital of France?"
    assert over_rest("text-model", "generate-request.json")[1]["outputs"][0]["data"] == [question]
    (output,) = server.grpc.call(V2, "ModelInfer", over_grpc("model-generate-request.json")).outputs
    assert output.contents.bytes_contents == [question.encode()]


def test_models_keep_their_own_modules_of_one_name(start):
    shared = numbered("c", 300, 3)
    shared["constants.py"] = shared.pop("c/constants.py")
    server = start(numbered("a", 100, 1) | numbered("b", 200, 2) | shared).ready()
    assert [number(server, name) for name in "abc"] == [101, 202, 303]
    write_files(server.folder, {"b/model-settings.json": "{"})
    assert admin_call(server, "load")[0] == 200
    assert [number(server, name) for name in "abc"] == [101, 202, 303]


IMPORTING = """
    from __future__ import annotations
    import asyncio, dataclasses, importlib, pickle, typing
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    from mlserver import MLModel
    from mlserver.codecs import NumpyRequestCodec
    from prep import NUMBER as AT_THE_TOP

    @dataclasses.dataclass
    class Found:
        numbers: list[int]

    def found():
        import prep, late
        import parts.inner
        from parts import other
        by_name = importlib.import_module("parts.named")
        unpickled = pickle.loads(b"cpickled\\nNUMBER\\n.")
        modules = prep, late, parts.inner, other, by_name
        return [AT_THE_TOP, unpickled, *(each.NUMBER for each in modules)]

    class Model(MLModel):
        async def predict(self, payload):
            with ThreadPoolExecutor() as threads:
                numbers = threads.submit(found).result() + found()
            numbers.append(await asyncio.to_thread(pickle.loads, b"cprep\\nNUMBER\\n."))
            copy = pickle.loads(pickle.dumps(Found(numbers)))
            return NumpyRequestCodec.encode_response(self.name, np.array(copy.numbers))
"""


def importing(folder, number):
    files = dict.fromkeys(("prep.py", "late.py", "pickled.py"), f"NUMBER = {number}")
    files |= {"parts/__init__.py": "", "parts/inner.py": f"NUMBER = {number}"}
    files |= dict.fromkeys(("parts/other.py", "parts/named.py"), "from .inner import NUMBER")
    return {folder + name: text for name, text in files.items()}


def test_models_keep_their_own_modules_however_and_whenever_they_import_them(start):
    settings = '{"implementation": "model.Model"}'
    files = {f"{name}/model-settings.json": settings for name in "abcde"}
    files |= dict.fromkeys(("model.py", "b/model.py", "c/model.py"), IMPORTING)
    files |= importing("", 1) | importing("b/", 2) | importing("c/", 3) | importing("d/", 4)
    server = start(files).ready()

    def numbers(names="abcde"):
        return [set(server.infer(name, ROW)[1]["outputs"][0]["data"]) for name in names]

    assert numbers("cb") == [{3}, {2}]
    assert numbers() == [{1}, {2}, {3}, {4}, {1}]
    write_files(server.folder, importing("b/", 20))
    assert admin_call(server, "load", "b")[0] == 200
    assert numbers() == [{1}, {20}, {3}, {4}, {1}]
    write_files(server.folder, {"model.py": IMPORTING.replace("[AT_THE_TOP,", "[0,")})
    assert admin_call(server, "load", "e")[0] == 200
    assert numbers("be") == [{20}, {0, 1}]


def test_records_are_not_cut_from_a_matrix_for_each_target(start):
    code = """
        import numpy as np
        from mlserver import MLModel
        from mlserver.codecs import NumpyRequestCodec

        class Model(MLModel):
            async def predict(self, payload):
                return NumpyRequestCodec.encode_response(self.name, np.arange(4).reshape(2, 2, 1))
    """
    files = {"model.py": code}
    for name, shape in (("undeclared", None), ("stacked", [2, -1, 1]), ("rows", [-1, 2, 1])):
        outputs = [{"name": "output-1", "datatype": "INT64", "shape": shape}] if shape else []
        settings = {"implementation": "model.Model", "outputs": outputs}
        files[f"{name}/model-settings.json"] = json.dumps(settings)
    server, records = start(files).ready(), [{"x": 1}, {"x": 2}]
    for name in ("undeclared", "stacked"):
        assert server.post(f"/predict?model={name}", json=records).status_code == 400
    assert server.predict(records, "/predict?model=rows")[1] == {"output-1": [[2], [3]]}


def test_code_is_imported_from_the_starting_directory(start, tmp_path):
    write_files(tmp_path, RUNTIMES)
    assert number(start({"a/model-settings.json": SUM}).ready()) == 3


def test_reload_swaps_after_loading_and_unloads_after_calls_end(start):
    server = start(numbered("a", 100, 1)).ready()
    write_files(server.folder, numbered("a", 100, 2) | {"loads-wait": "", "calls-wait": ""})
    with ThreadPoolExecutor(2) as threads:
        slow = threads.submit(number, server, inputs=())
        server.expect("waiting")
        loading = threads.submit(admin_call, server, "load")
        assert (number(server), states(server)) == (101, {"a": "READY"})
        (server.folder / "loads-wait").unlink()
        eventually(lambda: number(server) == 102)
        assert "unloaded" not in server.log
        (server.folder / "calls-wait").unlink()
        assert (slow.result(), loading.result()[0]) == (101, 200)
    server.expect("unloaded 101")

    for files, status in (
        (numbered("a", 100, 3, uri="absent"), 422),
        (numbered("a", 100, 3) | {"a/model.py": "ONES = ("}, 500),
        (numbered("a", 100, 3) | {"a/model-settings.json": "{"}, 500),
    ):
        write_files(server.folder, files)
        got = admin_call(server, "load")
        assert (got[0], number(server)) == (status, 102)
        assert str(server.folder) not in got[1]["error"]


def test_no_request_is_lost_as_versions_replace_each_other(start):
    server = start(numbered("a", 100, 0, version="0"), "--threads=2").ready()
    with traffic(server, [[1]], callers=6) as seen:
        for version in range(1, 21):
            write_files(server.folder, numbered("a", 100, version, version=str(version)))
            assert (admin_call(server, "load")[0], number(server)) == (200, 100 + version)
    assert len(seen) > 1
    assert seen <= {(200, str(n), f'{{"output-1":[[{100 + n}]]}}') for n in range(21)}


def test_models_may_be_loaded_later_in_every_worker(start):
    settings = {"settings.json": '{"load_models_at_startup": false, "parallel_workers": 2}'}
    server = start(numbered("a", 100, 1) | settings | {"loads-wait": ""}).ready()
    assert (number(server), states(server)) == (404, {"a": "UNAVAILABLE"})
    with ThreadPoolExecutor(1) as threads:
        loading = threads.submit(admin_call, server, "load")
        eventually(lambda: states(server) == {"a": "LOADING"})
        eventually(lambda: server.infer("a")[1] == {"error": "Model a is not ready yet."})
        assert server.status("/v2/health/ready") == 200
        (server.folder / "loads-wait").unlink()
        assert loading.result()[0] == 200
    assert {number(server) for _ in range(20)} == {101}

    write_files(server.folder, numbered("new", 200, 2))
    assert [admin_call(server, "load", "new")[0], admin_call(server, "unload")[0]] == [200, 200]
    assert {(number(server), number(server, "new")) for _ in range(20)} == {(404, 202)}


def test_model_whose_load_returns_false_is_not_ready(start):
    server = start(numbered("a", 100, 1) | {"unready": ""}).ready()
    assert "is not ready, as its load() did not return True" in server.log
    assert server.infer("a", ROW)[:2] == (400, {"error": "Model a is not ready yet."})
    paths = ("health/ready", "models/a/ready", "models/a", "health/live")
    assert [server.status(f"/v2/{path}") for path in paths] == [503, 400, 200, 200]
    (server.folder / "unready").unlink()
    admin_call(server, "load")
    eventually(lambda: server.status("/v2/health/ready") == 200)


def test_variables_describe_a_model(start):
    given = {"IMPLEMENTATION": "runtimes.Sum", "NAME": "adder", "VERSION": "v2"}
    server = start(RUNTIMES, env={f"MLSERVER_MODEL_{key}": x for key, x in given.items()}).ready()
    assert number(server, "adder/versions/v2") == 3
    assert server.post(json=[[1, 2]]).headers["X-Model-Version"] == "v2"


def test_settings_file_in_any_letter_case_is_a_target(start):
    settings = '\ufeff{\r\n"Implementation": "runtimes.Sum", "Parameters": {"Version": 3}}'
    files = RUNTIMES | {"Model-Settings.JSON": settings, "other/model-settings.json": SUM}
    server = start(files, target="Model-Settings.JSON").ready()
    assert (number(server, "models/versions/3"), number(server, "other")) == (3, 404)


def test_cortex_yaml_adds_limits_keys_batching_and_a_tracker(start):
    spec = """
        predictor: {type: mlserver, path: inner}
        limits: {max_tensor_elements: 50}
        batching: {max_batch_size: 2, max_wait: 60s}
        tracker: {model_type: classification, key: total}
    """
    files = {
        "cortex.yaml": spec,
        "inner/runtimes.py": RUNTIMES["runtimes.py"],
        "inner/a/model-settings.json": '{"implementation": "runtimes.Batched"}',
    }
    server, key = start(files, env={"CORTEX_API_KEYS": "k"}).ready(), {"X-API-Key": "k"}
    assert number(server) == 401
    assert server.infer("a", ROW | {"shape": [51, 1]}, headers=key)[0] == 413
    with ThreadPoolExecutor(1) as threads:
        other = threads.submit(server.rest, "POST", "/predict", [[1, 2]], key)
        given = ROW | {"name": "input-1", "datatype": "INT64"}
        assert server.infer("a", given, headers=key)[1]["outputs"][1]["data"] == [2]
    assert other.result()[1] == {"total": [[3]], "size": [[2]]}
    eventually(lambda: [x for key, x in server.metrics().items() if 'class="3"' in key] == [2])


def test_stream_that_is_cancelled_or_faulty_frees_its_thread(start):
    files = RUNTIMES | {"words/model-settings.json": '{"implementation": "runtimes.Words"}'}
    server = start(files, "--threads=1").ready()
    tensor = {
        "name": "x",
        "shape": [1],
        "datatype": "BYTES",
        "contents": {"bytes_contents": [b"a"]},
    }
    good = {"model_name": "words", "inputs": [tensor]}
    messages = queue.SimpleQueue()
    call = server.grpc.method(V2, "ModelStreamInfer", "inference.ModelInferResponse")(
        iter(messages.get, None), TIMEOUT
    )
    for _ in range(2):  # each answer comes before the next request is sent
        messages.put(good)
        assert next(call).outputs[0].contents.bytes_contents == [b"a"]
    call.cancel()
    messages.put(None)
    assert call.code() == grpc.StatusCode.CANCELLED

    code, got, _ = server.stream([good, good | {"inputs": [tensor | {"datatype": "TEXT"}]}])
    assert code == "INVALID_ARGUMENT"
    assert 'unknown datatype "TEXT"' in got[1]
    assert server.stream([good])[0] == "OK"
    assert "Traceback" not in server.log
    assert server.stop() == 0


@pytest.mark.parametrize(
    ("files", "error"),
    [
        ({"a/model-settings.json": '{\n"name": "a",,}'}, "model-settings.json:2: malformed JSON"),
        ({"a/model-settings.json": "{}"}, 'the key "implementation" is required'),
        (
            {"a/model-settings.json": SUM[:-1] + ',\n"max_batch_size": "many"}'},
            "model-settings.json:2: max_batch_size: should be a valid integer",
        ),
        ({"a/model-settings.json": SUM.replace("Sum", "Sums")}, 'did you mean "Sum"?'),
        (
            {"a/model-settings.json": SUM.replace("runtimes", "mlserver_x")},
            "Install mlserver_x for",
        ),
        (
            {"a/model-settings.json": SUM, "old/a/model-settings.json": SUM},
            'both describe the model "a"',
        ),
        (numbered("a", 1, 1, uri="absent"), "InvalidModelURI: Invalid URI specified for model a"),
        ({"cortex.yaml": "predictor: {type: mlserver, path: .}"}, "has no model-settings.json"),
    ],
)
def test_faulty_folder_does_not_start(start, files, error):
    server = start(RUNTIMES | files)
    assert server.wait() == 1
    assert error in server.log
    assert "cortex/lib" not in server.log


def test_check_runs_a_folders_examples(tmp_path):
    def check(total):
        example = json.dumps({"request": [[1, 2]], "response": {"total": [[total]]}})
        files = RUNTIMES | {"model-settings.json": SUM, "examples.jsonl": example}
        folder = write_files(tmp_path / "a", files)
        return subprocess.run(
            [*cortex_command("check"), folder, f"--cache-dir={tmp_path}"]
        ).returncode

    assert [check(3), check(4)] == [0, 1]
