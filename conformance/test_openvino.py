"""OpenVINO models through a real server, with OVMS's settings."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from conformance.ovms import networks
from conformance.ovms.networks import WEIGHTS, channel_means, dense, named, ops, ov, pair, rows
from tests.support import models
from tests.support.concurrent_requests import ask_together, count_batched, repeat_until
from tests.support.grpc_caller import MODELS, PREDICTIONS
from tests.support.models import write_files
from tests.support.process import eventually

PREDICTOR = """
    class OpenVINOPredictor:
        def __init__(self, openvino_client):
            self.client = openvino_client

        def predict(self, payload):
            first = self.client.predict(payload[0])
            second = self.client.predict(payload[1])
            compiled = self.client.get_model()
            return {
                "y": [first["y"], second["y"]],
                "signature": self.client.input_signature,
                "threads": compiled.get_property("INFERENCE_NUM_THREADS"),
                "precision": compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name(),
            }
"""


@pytest.fixture
def site(tmp_path):
    """Write an OVMS config.json, with each model in the folder of its name or its `base_path`."""

    def site(files, **settings):
        configs = [{"config": {"name": x, "base_path": x} | own} for x, own in settings.items()]
        config = {"config.json": json.dumps({"model_config_list": configs})}
        return write_files(tmp_path / "site", files | config) / "config.json"

    return site


def ask(server, model, inputs):
    """Return a model's outputs, or the text of a 400."""
    inputs = inputs if isinstance(inputs, dict) else inputs.tolist()
    reply = server.post(f"/v1/models/{model}:predict", json={"inputs": inputs})
    assert reply.status_code in (200, 400), f"{reply.text}\n{server.log}"
    return reply.json()["outputs" if reply.ok else "error"]


def is_product(answer, x, factor=1):
    """Return whether the answer is right to float32's precision, which bfloat16 would miss."""
    np.testing.assert_allclose(answer, x @ WEIGHTS * factor, atol=1e-4)
    return True


@pytest.mark.parametrize(
    "target", ["m/1/model.xml", "m/1", "m", "m.zip", "s3:m/1/model.xml", "s3:m"]
)
def test_an_ir_is_served_with_no_code(serve, tmp_path, request, target):
    files = dense("m/1/") | {"m/notes.txt": b"beside the versions"}
    if target.startswith("s3:"):
        bucket = request.getfixturevalue("bucket")
        for name, content in files.items():
            bucket.put(name, content)
        server = serve(f"{bucket.url}/{target[3:]}")
    else:
        server = serve(write_files(tmp_path, files | {"m.zip": models.zipped(files)}) / target)
    assert is_product(server.predict(rows(1).tolist())["y"], rows(1))


def test_every_protocol_gives_the_same_numbers(serve, site):
    server = serve(site(dense("m/1/"), m={"batch_size": 512}), "--grpc-port=0")
    x, buffer = rows(512), io.BytesIO()
    expected = np.float32(ask(server, "m", x))
    assert is_product(expected, x)

    np.save(buffer, np.asfortranarray(x))
    reply = server.post(data=buffer.getvalue(), headers={"Content-Type": "application/x-npy"})
    assert (np.float32(reply.json()["y"]) == expected).all()

    dims = [{"size": size} for size in x.shape]
    proto = {"dtype": 1, "tensor_shape": {"dim": dims}, "tensor_content": x.tobytes()}
    request = {"model_spec": {"name": "m"}, "inputs": {"x": proto}}
    reply = server.grpc.call(PREDICTIONS, "Predict", request)
    assert (np.float32(reply.outputs["y"].float_val) == expected.ravel()).all()

    tensor = {"name": "x", "shape": x.shape, "datatype": "FP32"}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": x.nbytes}}]})
    for padded in (head, head + " "):  # one of the two puts the tensor at an odd address
        headers = {"Inference-Header-Content-Length": str(len(padded))}
        reply = server.post(
            "/v2/models/m/infer", data=padded.encode() + x.tobytes(), headers=headers
        )
        assert (np.float32(reply.json()["outputs"][0]["data"]) == expected.ravel()).all()
    assert server.request("GET", "/v2/models/m").json()["platform"] == "OpenVINO"


def test_batch_sizes(serve, site):
    settings = {
        "own": {},
        "fixed": {"batch_size": "3"},
        "range": {"batch_size": "2:4"},
        "any": {"batch_size": -1},
        "auto": {"batch_size": "auto", "target_device": "AUTO"},
        "shaped": {"batch_size": 3, "shape": "(2,64)"},
    }
    server = serve(site(dense("m/1/"), **{k: x | {"base_path": "m"} for k, x in settings.items()}))
    for name, shown, counts in [
        ("own", 1, [1]),
        ("fixed", 3, [3]),
        ("range", "2:4", [2, 3, 4]),
        ("any", "any", range(1, 6)),
        ("auto", "any", range(1, 6)),
        ("shaped", 2, [2]),
    ]:
        for count in range(1, 6):
            answer = ask(server, name, rows(count))
            if count in counts:
                assert is_product(answer, rows(count))
            else:
                assert f"expected shape [{shown}, 64], got [{count}, 64]" in answer
        assert f"expected shape [{shown}, 64], got [2, 5]" in ask(server, name, np.ones((2, 5)))


def test_a_graph_that_cannot_have_an_open_batch_is_compiled_for_each(serve, site):
    x = networks.tensor("x", [1, 64])
    of_unknown_rank = ops.relu(ov.opset15.squeeze(ops.matmul(x, WEIGHTS, False, False)))
    y = named(ops.reshape(of_unknown_rank, [-1, 8], False), "y")
    server = serve(site(networks.files([x], [y], "m/1/"), m={"batch_size": "auto"}))
    for count in (*range(1, 8), 2):
        expected = np.maximum(rows(count) @ WEIGHTS, 0)
        np.testing.assert_allclose(ask(server, "m", rows(count)), expected, atol=1e-4)
    assert server.request("GET", "/v2/models/m").json()["outputs"][0]["shape"] == [-1, -1]


def test_a_shape_that_the_graph_cannot_take_is_refused(serve, site):
    """Without our check, OpenVINO would answer with numbers where the shape is open."""
    files = dense("auto/1/") | dense("open/1/", (-1, -1))
    server = serve(site(files, auto={"shape": "auto"}, open={}))
    for name in ("auto", "open"):
        assert is_product(ask(server, name, rows(2)), rows(2))
        for width in (5, 65, 0):
            assert f'cannot take "x" [2, {width}]' in ask(server, name, np.ones((2, width)))
        assert is_product(ask(server, name, rows(3)), rows(3))


def test_an_input_need_not_fit_the_branch_that_is_not_taken(serve, site):
    def branch(weights, name):
        node = helper.make_node("MatMul", ["x", weights], [name])
        return helper.make_graph([node], name, [], [models.tensor(name)])

    branches = {"then_branch": branch("wide", "a"), "else_branch": branch("narrow", "b")}
    nodes = [helper.make_node("If", ["is_wide"], ["y"], **branches)]
    inputs = [models.tensor("x", shape=["N", "W"]), models.tensor("is_wide", bool, [])]
    graph = models.graph(nodes, inputs, [models.tensor("y")], wide=WEIGHTS, narrow=WEIGHTS[:4])
    server = serve(site({"m/1/m.onnx": graph}, m={}))
    assert is_product(ask(server, "m", {"x": rows(1).tolist(), "is_wide": True}), rows(1))


@pytest.mark.parametrize("nireq", [0, 1])
def test_many_callers_in_many_shapes_get_their_own_answers(serve, site, nireq):
    server = serve(site(channel_means("m/1/"), m={"shape": "auto", "nireq": nireq}))

    def call(seed):
        shape = 1 + seed % 3, 3, 2 + seed % 7, 5
        image = np.random.default_rng(seed).random(shape, np.float32)
        np.testing.assert_allclose(ask(server, "m", image), image.mean(axis=(2, 3)), atol=1e-5)

    with ThreadPoolExecutor(8) as callers:
        assert len(list(callers.map(call, range(120)))) == 120


def test_layouts_names_and_onnx(serve, site):
    mapping = {"inputs": {"a": "left", "c": "unused"}, "outputs": {"sum": "total"}}
    files = channel_means("last/1/") | pair("pair/1/") | {"onnx/1/m.onnx": models.times(3)}
    files["pair/1/mapping_config.json"] = b"\xef\xbb\xbf" + json.dumps(mapping).encode()
    server = serve(
        site(
            files,
            last={"layout": "NHWC:NCHW", "shape": "(1,3,3,3)"},
            pair={"shape": {"left": "(2,2)", "b": "auto"}},
            onnx={"batch_size": 2},
        )
    )
    assert ask(server, "last", np.tile([1, 2, 3], (1, 3, 3, 1))) == [pytest.approx([1, 2, 3])]
    assert ask(server, "pair", {"left": [[1, 2], [3, 4]], "b": [[1]]}) == {
        "total": [[2, 3], [4, 5]],
        "less": [[0, 1], [2, 3]],
    }
    assert 'input "image"' in ask(server, "last", {"image": [{"b64": "/9j/4A=="}]})
    assert ask(server, "onnx", np.array([1, 2])) == [3, 6]
    assert "loaded m.onnx, version 1, on OpenVINO CPU" in server.log
    assert 'mapping_config.json: not acted on: "c"' in server.log


def test_types(serve, site):
    kinds = {
        "flag": bool,
        "half": np.float16,
        "brain": ov.Type.bf16,
        "byte": np.uint8,
        "id": np.int64,
        "wide": np.float64,
    }
    inputs = [networks.tensor(name, [-1], kind) for name, kind in kinds.items()]
    inputs.append(networks.tensor("scalar", []))
    outputs = [named(ops.convert(x, np.float32), f"{x.output(0).any_name}_") for x in inputs]
    server = serve(site(networks.files(inputs, outputs, "m/1/"), m={}))
    given = {"flag": [True], "half": [0.5], "brain": [1.5], "byte": [255], "id": [-7], "scalar": 2}
    given["wide"] = [0.25]
    assert ask(server, "m", given) == {f"{name}_": value for name, value in given.items()}
    assert '"id": OpenVINO computes integers in 32 bits' in ask(
        server, "m", given | {"id": [2**31]}
    )
    assert "computes floats in 32 bits" in ask(server, "m", given | {"wide": [1e39]})
    assert server.model("m")["versions"][0]["provider"] == "OpenVINO CPU"


def test_a_predictor_gets_a_client(serve, project):
    spec = "predictor: {path: predictor.py, compute_threads: 1, models: {path: m}}"
    answer = serve(project(spec, PREDICTOR, dense("m/"))).predict(rows(2).tolist())
    assert answer["signature"] == {"x": {"shape": [1, 64], "type": "float32"}}
    assert (answer["threads"], answer["precision"]) == (1, "f32")
    assert is_product(np.concatenate(answer["y"]), rows(2))  # the first result is not overwritten


def test_plugin_config_beats_our_defaults(serve, project):
    given = {"INFERENCE_NUM_THREADS": "2", "EXECUTION_MODE_HINT": "PERFORMANCE"}
    keys = {
        "path": "predictor.py",
        "compute_threads": 1,
        "models": {"path": "m", "plugin_config": given},
    }
    folder = project(json.dumps({"predictor": keys}), PREDICTOR, dense("m/"))
    answer = serve(folder).predict(rows(2).tolist())
    direct = ov.Core().compile_model(folder / "m/model.xml", "CPU", given)
    assert answer["threads"] == direct.get_property("INFERENCE_NUM_THREADS")
    assert answer["precision"] == direct.get_property("INFERENCE_PRECISION_HINT").get_type_name()


def test_new_versions_are_checked_before_they_serve(serve, project):
    example = {"request": rows(1).tolist(), "response": {"y": (rows(1) @ WEIGHTS * 3).tolist()}}
    line = json.dumps(example | {"tolerance": 1e-3})
    folder = project("predictor: {models: {path: m, poll_interval: 50ms}}", files=dense("m/1/"))
    server = serve(folder)

    def publish(version, files):
        write_files(folder / "staged", files).rename(folder / "m" / version)

    publish("2", dense(factor=2) | {"examples.jsonl": line})
    assert "1 of 1 examples failed" in server.error_of("2")
    publish("3", dense(shape=(2, 64)))
    assert "would break the callers" in server.error_of("3")
    assert is_product(server.predict(rows(1).tolist())["y"], rows(1))
    publish("4", dense(factor=3) | {"examples.jsonl": line})
    eventually(lambda: server.post(json=rows(1).tolist()).headers["X-Model-Version"] == "4")
    assert is_product(server.predict(rows(1).tolist())["y"], rows(1), 3)


def test_requests_are_batched(serve, project):
    spec = "predictor: {models: {path: m, batch_size: auto}}\nbatching: {max_wait: 20ms}"
    server = serve(project(spec, files=dense("m/")))

    def step():
        answers = ask_together(server, [rows(1, seed).tolist() for seed in range(8)])
        assert all(is_product(x["y"], rows(1, seed)) for seed, (_, x) in enumerate(answers))

    repeat_until(lambda: count_batched(server) > 20 or "WARNING" in server.log, step)
    assert "WARNING" not in server.log


def test_a_new_list_keeps_a_models_settings(serve, site):
    config = site(dense("m/1/") | dense("n/1/", factor=2), m={"batch_size": 2})
    server = serve(config, "--grpc-port=0", env={"CORTEX_ADMIN_KEY": "secret"})
    listed = {"config": [{"name": x, "base_path": str(config.parent / "n")} for x in "mn"]}
    request, key = {"config": {"model_config_list": listed}}, [("x-api-key", "secret")]
    server.grpc.call(MODELS, "HandleReloadConfigRequest", request, metadata=key)
    assert is_product(ask(server, "m", rows(2)), rows(2), 2)
    assert is_product(ask(server, "n", rows(1)), rows(1), 2)


def test_the_supervisor_does_not_load_openvino_and_nothing_is_reported(serve, site, tmp_path):
    (home := tmp_path / "home").mkdir()
    unset = dict.fromkeys(["CI", "OPENVINO_TELEMETRY_OPTOUT"])
    server = serve(site(dense("m/1/"), m={}), env={"HOME": home, **unset})
    assert "openvino" not in Path(f"/proc/{server.popen.pid}/maps").read_text()
    assert not (home / "intel").exists()  # where its telemetry keeps an id


def text():
    x = networks.tensor("x", [1], ov.Type.string)
    return networks.files([x], [ops.result(x)])


def stateful():
    x = networks.tensor("x", [1])
    total = ops.add(ops.read_value(x, "total", np.float32, [1]), x)
    sinks = [ops.assign(total, "total")]
    return networks.files([x], ov.Model([ops.result(total)], sinks, [x], "stateful"))


@pytest.mark.parametrize(
    ("files", "settings", "expected"),
    [
        (lambda: {"model.xml": dense()["model.xml"]}, {}, 'keeps weights in "model.bin"'),
        (lambda: dense() | {"model.bin": b"12"}, {}, "cannot read model.xml: Incorrect weights"),
        (lambda: dense() | {"model.xml": b"<notes>"}, {}, "is neither an OpenVINO IR nor"),
        (lambda: dense() | dense("other/"), {}, "holds several models"),
        (lambda: dense() | {"mapping_config.json": '{"x": "a"}'}, {}, 'expected {"inputs"'),
        (lambda: pair() | {"mapping_config.json": '{"inputs": {"a": "b"}}'}, {}, "two inputs are"),
        (text, {}, '"x" is of type string, which is not supported'),
        (stateful, {}, "keeps state between runs"),
        (pair, {"shape": "(1,2)"}, "shape: the model has 2 inputs; give it for each by name"),
        (dense, {"shape": {"xx": "auto"}}, 'the model has no "xx"; did you mean "x"?'),
        (dense, {"shape": "(1,5)"}, "cannot take that batch_size or shape"),
        (dense, {"layout": "NHWC:NCHW"}, "layout: it does not fit the model"),
        (dense, {"target_device": "ABACUS"}, "cannot compile model.xml for ABACUS"),
        (dense, {"plugin_config": {"SPEED": 11}}, "Unsupported property SPEED"),
    ],
)
def test_a_start_that_fails_says_why(refused, site, files, settings, expected):
    log = refused(site({f"m/1/{name}": x for name, x in files().items()}, m=settings))
    assert expected in log
    assert "Traceback" not in log
