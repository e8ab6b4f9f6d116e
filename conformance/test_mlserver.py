"""One folder of models gives the same replies under Cortex Serve as under MLServer's own server."""

import json
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests

from conformance.environments import program
from conformance.mlserver_pair import ADMIN, CortexServer, ReferenceServer, copy_of_models
from tests.support.grpc_caller import PREDICTIONS
from tests.support.process import TIMEOUT
from tests.support.server import ROOT

ADMIN_METADATA = [("authorization", ADMIN["Authorization"])]
TRITON = """
import sys, numpy as np, tritonclient.http as http
client = http.InferenceServerClient("127.0.0.1:" + sys.argv[1])
x, words = http.InferInput("x", [1, 2], "FP32"), http.InferInput("words", [2], "BYTES")
x.set_data_from_numpy(np.array([[1.5, 2]], "float32"))
words.set_data_from_numpy(np.array([b"\\xff", b""], object))
print(client.infer("scaled", [x]).as_numpy("output-1").tolist())
print(client.infer("echo", [words]).as_numpy("words").tolist())
"""


def tensor(data, shape, datatype="FP32", name="x", **parameters):
    given = {"name": name, "shape": shape, "datatype": datatype, "data": data}
    return given | ({"parameters": parameters} if parameters else {})


def message(model, shape, datatype, **contents):
    given = {"name": "x", "shape": shape, "datatype": datatype, "contents": contents}
    return {"model_name": model, "id": "r1", "inputs": [given]}


def words(text, model="words"):
    return message(model, [1], "BYTES", bytes_contents=[text.encode()])


ROW = tensor([1, 2, 3], [1, 3])


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("reference")
    with ReferenceServer(copy_of_models(scratch), scratch) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def cortex(tmp_path_factory, engine):
    scratch = tmp_path_factory.mktemp("cortex")
    with CortexServer(copy_of_models(scratch), scratch) as server:
        yield server.ready()


@pytest.fixture
def same(cortex, reference):
    """Return a function that calls both servers, asserts equal replies, and returns one."""

    def same(ask):
        got = ask(cortex)
        assert got == ask(reference)
        return got[:2]

    return same


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        ("sum", [tensor([1, 2, 3, 4], [2, 2], "INT32")]),
        ("sum", [tensor([[0.1, 0.2], [3, None]], [2, 2])]),
        ("sum", [tensor([1, 2, 3, 4], [-1, 2])]),
        ("sum", [tensor([], [0, 2])]),
        ("scaled", [ROW]),
        ("scaled/versions/2", [ROW]),
        ("scaled", [tensor(list(range(5000)), [50, 100])]),
        ("text", [tensor("not in a list", [1], "BYTES")]),
        ("codecs", [tensor(["not base64!"], [1], "BYTES", content_type="base64")]),
        ("arguments", [tensor([1.5], [1], name="prices"), tensor(["tea"], [1], "BYTES", "names")]),
        ("table", [tensor([1.5, 2], [2], name="price"), tensor([2, 3], [2], "INT64", "count")]),
        ("echo", [tensor([[1, 2.0]], [1, 2], unit="kg", scale=0.5), tensor([True], [], "BOOL")]),
        ("echo", [tensor([{"any": ["JSON"]}], [1], "BYTES"), tensor([2**64 - 1], [1], "UINT64")]),
        ("echo", []),
    ],
)
@pytest.mark.parametrize("action", ["infer", "generate", "infer_stream"])
def test_rest_replies_are_the_same(same, model, inputs, action):
    more = {"outputs": [{"name": "y"}], "parameters": {"shop": "north", "headers": {"a": "b"}}}
    headers = {"X-Shop-Customer": "Kari", "Origin": "https://app.example"}
    assert same(lambda x: x.infer(model, *inputs, action=action, headers=headers, **more))[0] == 200


@pytest.mark.parametrize(
    "given",
    [
        message("sum", [2, 2], "INT16", int_contents=[1, 2, 3, 4]),
        message("sum", [1, 2], "INT32", int64_contents=[1, 2]),
        message("scaled", [2, 300], "FP32", fp32_contents=[0.1] * 600),
        message("scaled", [-1, 1], "FP64", fp64_contents=[0.1, 2]) | {"model_version": "2"},
        message("echo", [2], "BYTES", bytes_contents=[b"\xff", b""]),
        message("echo", [300], "INT8", int_contents=[-5] * 300)
        | {"parameters": {"shop": {"string_param": "north"}}, "outputs": [{"name": "y"}]},
        message("sum", [1, 2], "FP32") | {"raw_input_contents": [struct.pack("<2f", 0.1, 2)]},
        message("echo", [9], "BYTES") | {"raw_input_contents": [b"\2\0\0\0\xffa"]},
    ],
)
def test_grpc_replies_are_the_same(same, given):
    assert same(lambda x: x.unary("ModelInfer", given, [("x-shop-customer", "Kari")]))[0] == "OK"


def test_every_codec_gives_the_same_through_mlservers_own_client(cortex, reference):
    def client_results(server):
        script = ROOT / "conformance/mlserver_client.py"
        command = [program("mlserver"), script, str(server.port), str(server.grpc_port)]
        return json.loads(subprocess.check_output(command, cwd=server.folder.parent))

    cases = client_results(cortex)
    assert cases == client_results(reference)
    assert len(cases) == 57
    changed = [name for name, each in cases.items() if each["got"] != each["wanted"]]
    assert changed == ["pd typed", "pd raw"]  # whose decoder leaves text as bytes


@pytest.mark.parametrize("model", ["sum", "scaled", "scaled/versions/2"])
def test_metadata_is_the_same(same, model):
    name, _, version = model.partition("/versions/")
    given = {"name": name, "version": version}
    assert same(lambda x: x.rest("GET", f"/v2/models/{model}"))[1]["name"] == name
    assert same(lambda x: x.unary("ModelMetadata", given))[1]["name"] == name
    assert same(lambda x: x.unary("ModelReady", given))[1] == {"ready": True}


def test_health_and_the_servers_name_are_the_same(same, cortex, reference):
    assert same(lambda x: x.unary("ServerLive"))[1] == {"live": True}
    assert same(lambda x: x.unary("ServerReady"))[1] == {"ready": True}
    for path in ("health/live", "health/ready", "models/sum/ready"):
        assert cortex.status(f"/v2/{path}") == reference.status(f"/v2/{path}") == 200
    extensions = ["binary_tensor_data", "model_repository", "prices"]
    assert cortex.rest("GET", "/v2")[1] == reference.rest("GET", "/v2")[1] | {
        "extensions": extensions
    }


def test_streams_are_the_same(same):
    given = tensor(["one two three"], [1], "BYTES")
    _, events = same(lambda x: x.infer("words", given, action="generate_stream"))
    assert [each["outputs"][0]["data"] for each in events] == [["one"], ["two"], ["three"]]

    second = words("three") | {"id": "r2"}
    code, replies = same(lambda x: x.stream([words("one two"), second]))
    assert (code, [each["id"] for each in replies]) == ("OK", ["r1"] * 3)
    assert len(same(lambda x: x.stream([words("whole", "text")]))[1]) == 1

    code, replies = same(lambda x: x.stream([words("one"), words("fail")]))
    assert (code, replies[1:]) == ("FAILED_PRECONDITION", ["the word was fail"])


@pytest.mark.parametrize(
    ("model", "version", "value", "status", "code"),
    [
        ("absent", "", 1, 404, "NOT_FOUND"),
        ("scaled", "3", 1, 404, "NOT_FOUND"),
        ("failing", "", 400, 400, "INVALID_ARGUMENT"),
        ("failing", "", 404, 404, "NOT_FOUND"),
        ("failing", "", 422, 422, "FAILED_PRECONDITION"),
        ("failing", "", 500, 500, "INTERNAL"),
    ],
)
def test_errors_are_the_same(same, cortex, reference, model, version, value, status, code):
    path = f"{model}/versions/{version}" if version else model
    assert same(lambda x: x.infer(path, tensor([value], [1], "INT32")))[0] == status
    given = message(model, [1], "INT32", int_contents=[value]) | {"model_version": version}
    got = reference.unary("ModelInfer", given)
    assert cortex.unary("ModelInfer", given) == (code, got[1].replace(" with version  ", " "), {})
    assert got[0] == code


def test_a_codecs_error_is_the_same(same):
    status, body = same(lambda x: x.infer("scaled", ROW, ROW | {"name": "y"}))
    assert status == 400
    assert "only supports a single input tensor" in body["error"]


def test_batches_are_the_same(same):
    def concurrent_calls(server):
        rows = [tensor([n, 1] * n, [n, 2]) for n in (1, 2, 3, 4)]
        with ThreadPoolExecutor(4) as threads:
            got = list(threads.map(lambda row: server.infer("batched", row, id="b"), rows))
        return [x[0] for x in got], [x[1] for x in got], [x[2] for x in got]

    _, bodies = same(concurrent_calls)
    assert [x["data"] for x in bodies[2]["outputs"]] == [[4, 4, 4], [10, 10, 10]]


def test_repository_is_the_same(same):
    def index(server, **only):
        listed = server.rest("POST", "/v2/repository/index", only)[1]
        called = server.unary("RepositoryIndex", only)[1]["models"]
        called = [x | {"state": x["state"].removeprefix("State.")} for x in called]
        return sorted(listed, key=str), sorted(called, key=str)

    def change(server, action, name="scaled"):
        return server.rest("POST", f"/v2/repository/models/{name}/{action}", {}, ADMIN)

    def reload_as(server, version):
        file = server.folder / "scaled/10/model-settings.json"
        settings = json.loads(file.read_text())
        settings["parameters"]["version"] = version
        file.write_text(json.dumps(settings))
        return server.unary("RepositoryModelLoad", {"model_name": "scaled"}, ADMIN_METADATA)

    assert len(same(index)[0]) == 12
    assert same(lambda x: change(x, "unload"))[0] == 200
    assert [x["state"] for x in same(index)[0] if "version" in x] == ["UNAVAILABLE"] * 2
    assert len(same(lambda x: index(x, ready=True))[0]) == 10
    assert same(lambda x: x.infer("scaled", ROW))[0] == 404
    assert same(lambda x: x.rest("GET", "/v2/models/scaled/ready"))[0] == 404
    assert same(lambda x: change(x, "unload"))[0] == 404
    assert same(lambda x: change(x, "load", "absent"))[0] == 404
    assert same(lambda x: change(x, "load"))[0] == 200
    assert same(lambda x: x.infer("scaled", ROW))[1]["model_version"] == "10"

    assert same(lambda x: reload_as(x, "1"))[0] == "OK"
    assert same(lambda x: x.infer("scaled", ROW))[1]["model_version"] == "2"
    assert same(lambda x: x.infer("scaled/versions/10", ROW))[0] == 404
    assert same(lambda x: reload_as(x, "10"))[0] == "OK"


def test_a_models_own_metrics_are_shown(cortex):
    def counts():
        text = requests.get(
            f"http://127.0.0.1:{cortex.side_port('metrics')}/metrics", timeout=TIMEOUT
        ).text
        lines = [x for x in text.splitlines() if '="scaled"' in x and 'version="2"' in x]
        return {x.partition("{")[0]: float(x.rpartition(" ")[2]) for x in lines}

    before = counts()
    cortex.infer("scaled/versions/2", tensor([1, 2, 3], [3, 1]))
    after = counts()
    for name, rise in (("scaled_rows_sum", 3), ("model_infer_request_success_total", 1)):
        assert after[name] - before.get(name, 0) == rise


# The deliberate differences, each shown on both servers.


@pytest.mark.parametrize(
    ("given", "reference_status", "error"),
    [
        (tensor([1, 2, 3], [2, 2]), 500, "its data has 3 values, and its shape [2, 2] needs 4"),
        (tensor([[1], [2, 3]], [1, 3]), 500, "all rows must be of one length"),
        (tensor(["a"], [1, 1]), 500, 'expected a number, got "a"'),
        (tensor([1], [1, 1], "FP33"), 422, 'unknown datatype "FP33"'),
        (tensor([1], [1, 1], "BF16"), 422, "take no BF16"),
        (tensor([1], [1, 1], content_type=5), 422, "content_type: should be a valid string, got 5"),
    ],
)
def test_bad_input_is_400(cortex, reference, given, reference_status, error):
    assert reference.infer("sum", given)[0] == reference_status
    status, body, _ = cortex.infer("sum", given)
    assert status == 400
    assert error in body["error"]


def test_an_exceptions_text_goes_only_to_the_log(cortex, reference):
    given = message("failing", [1], "INT32", int_contents=[0])
    assert reference.unary("ModelInfer", given)[:2] == ("INTERNAL", "a secret")
    hidden = "the predictor failed; the server's log has the traceback"
    assert cortex.unary("ModelInfer", given)[:2] == ("INTERNAL", hidden)
    assert cortex.infer("failing", tensor([0], [1], "INT32"))[:2] == (500, {"error": hidden})
    cortex.expect(r'(?s)runtimes\.py", line \d+, in predict.*ValueError: a secret')


def test_grpc_errors_get_the_nearest_code(cortex, reference):
    given = message("failing", [1], "INT32", int_contents=[409])
    assert [x.unary("ModelInfer", given)[0] for x in (reference, cortex)] == ["UNKNOWN", "ABORTED"]
    given = {"name": "absent"}
    assert [x.unary("ModelReady", given)[0] for x in (reference, cortex)] == [
        "UNKNOWN",
        "NOT_FOUND",
    ]


def test_rest_stream_that_fails_at_once_gets_its_status(cortex, reference):
    given = tensor(["fail"], [1], "BYTES")
    with pytest.raises(requests.exceptions.ChunkedEncodingError):
        reference.infer("words", given, action="infer_stream")
    assert cortex.infer("words", given, action="infer_stream")[0] == 422


def test_grpc_index_has_the_protocols_states(cortex, reference):
    states = [x.unary("RepositoryIndex")[1]["models"][0]["state"] for x in (reference, cortex)]
    assert states == ["State.READY", "READY"]


def test_grpc_request_with_no_id_gets_one(cortex, reference):
    given = words("tea", "text") | {"id": ""}
    assert "id" not in reference.unary("ModelInfer", given)[1]
    _, reply, headers = cortex.unary("ModelInfer", given)
    assert len(reply["id"]) == 36
    assert headers["ce-id"] == reply["id"]


def test_stream_goes_on_after_a_model_that_reads_one_request(cortex, reference):
    given = [words("one", "text"), words("two", "text")]
    assert [len(x.stream(given)[1]) for x in (reference, cortex)] == [1, 2]


def test_only_requests_of_one_width_share_a_batch(cortex, reference):
    def totals(server, rows):
        with ThreadPoolExecutor(len(rows)) as threads:
            got = threads.map(lambda x: server.infer("batched", tensor(x, [1, len(x)])), rows)
            return [body["outputs"][0]["data"] if code == 200 else code for code, body, _ in got]

    assert totals(reference, [[1, 1], [2, 2, 2]] * 2) == [500] * 4
    assert totals(cortex, [[1, 1], [2, 2, 2]] * 4) == [[2], [6]] * 4


def test_custom_handlers_are_not_served(cortex, reference):
    assert [x.status("/factor") for x in (reference, cortex)] == [200, 404]
    assert 'has custom handlers, which are not served: "/factor"' in cortex.log


def test_load_needs_the_admin_key(cortex):
    assert cortex.rest("POST", "/v2/repository/models/sum/unload")[0] == 401
    assert cortex.status("/v2/models/sum/ready") == 200


# What MLServer does not offer.


def test_tritonclients_binary_tensors_reach_the_model(cortex):
    printed = subprocess.check_output(
        [program("mlserver"), "-c", TRITON, str(cortex.port)], text=True
    )
    assert printed.splitlines() == ["[[15.0, 20.0]]", r"[b'\xff', b'']"]


def test_every_protocol_gives_the_same_numbers(cortex):
    rows = [[0.1, 16_777_217]]
    v2 = cortex.infer("scaled/versions/2", tensor(rows, [1, 2]))[1]["outputs"][0]["data"]
    assert v2 == [0.20000000298023224, 33_554_432]
    short = [[0.2, 33_554_432]]  # the same, in float32's digits
    for body in (rows, {"x": rows}):
        assert cortex.predict(body, "/predict?model=scaled&version=2") == {"output-1": short}
    path = "/v1/models/scaled/versions/2:predict"
    assert cortex.predict({"instances": rows}, path) == {"predictions": short}
    path = "/api/v1.0/predictions?model=scaled&version=2"
    assert (
        np.float32(cortex.predict({"data": {"ndarray": rows}}, path)["data"]["ndarray"][0]).tolist()
        == v2
    )

    shape = {"dim": [{"size": 1}, {"size": 2}]}
    given = {
        "model_spec": {"name": "scaled", "version": {"value": 2}},
        "inputs": {"x": {"dtype": "DT_FLOAT", "tensor_shape": shape, "float_val": rows[0]}},
    }
    assert cortex.grpc.call(PREDICTIONS, "Predict", given).outputs["output-1"].float_val == v2
    assert "output-1" in cortex.request("GET", "/v1/models/scaled/metadata").text


def test_predict_takes_text_and_records(cortex):
    assert cortex.predict(["blå"], "/predict?model=text") == {"output": [["blå"]]}
    records = [{"price": 1.5, "count": 2}, {"price": 2, "count": 3}]
    assert cortex.predict(records, "/predict?model=table") == [{"cost": 3}, {"cost": 6}]
    for path, body, error in (
        ("/predict", [1], "choose one with ?model="),
        ("/predict?model=table", [records[0], {"price": 1}], 'row 1: expected "price", "count"'),
        ("/predict?model=scaled", [["a"]], 'input "x" at [0, 0]: expected a number, got "a"'),
    ):
        status, got, _ = cortex.rest("POST", path, body)
        assert status == 400
        assert error in got["error"]


def test_calls_of_an_async_model_overlap(cortex):
    with ThreadPoolExecutor(40) as threads:
        assert set(threads.map(lambda _: cortex.infer("barrier")[0], range(40))) == {200}


def test_mlserver_leaves_no_folders_or_log_format(cortex):
    assert not [*cortex.folder.parent.rglob(".metrics"), *cortex.folder.parent.rglob(".envs")]
    assert "INFO the factor is 10" in cortex.log
    assert "[mlserver]" not in cortex.log
