"""Real SavedModels, run in the server itself and behind a fake TF Serving."""

import base64
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf.json_format import MessageToDict

from conformance.fake_tf_serving import FakeTfServing, in_typed_fields
from cortex.lib.client.tensorflow import flat_list
from tests.support import models
from tests.support.publishing import doubling, lines, publish, spec, traffic
from tests.support.server import ROOT

# tensorflow_serving/servables/tensorflow/testdata in github.com/tensorflow/serving
TESTDATA = Path(os.environ.get("TF_SERVING_TESTDATA", ROOT.parent / "shared/data/tf-serving"))
TF1, TWO_VERSIONS, TF2 = (
    TESTDATA / f"saved_model_half_plus_two_{name}" for name in ("cpu", "2_versions", "tf2_cpu")
)
needs_testdata = pytest.mark.skipif(
    not TF1.is_dir(), reason="set TF_SERVING_TESTDATA to TF Serving's test models"
)
PREDICTOR = """
    class TensorFlowPredictor:
        def __init__(self, tensorflow_client):
            self.client = tensorflow_client

        def predict(self, payload):
            return self.client.predict(payload)
"""


@pytest.fixture
def fake_tf_serving():
    server = FakeTfServing()
    server.start()
    yield server
    server.stop()


@pytest.fixture(params=["here", "over gRPC"])
def run(request, serve, fake_tf_serving):
    flags = [] if request.param == "here" else [f"--tf-serve-port={fake_tf_serving.port}"]
    return lambda target: serve(target, *flags)


@needs_testdata
@pytest.mark.parametrize(
    ("model", "x", "y", "version"),
    [
        (TF1, [[1], [2], [5]], [[2.5], [3], [4.5]], "123"),
        (TWO_VERSIONS, [1, 2, 5], [[2.5], [3], [4.5]], "124"),
        (TF2, [1], [2.5], "123"),
    ],
    ids=["TF1", "two versions", "TF2"],
)
def test_model_with_no_code(run, model, x, y, version):
    server = run(model)
    response = server.post(json={"x": x})
    assert (response.json(), response.headers["X-Model-Version"]) == ({"y": y}, version)
    assert server.post(json={"z": x}).status_code == 400
    assert server.post(json=server.request("GET", "/predict").json()["example"]).ok


@needs_testdata
def test_cortex_project_gets_the_flat_form_of_any_shape(run, project):
    text = f"- {{name: a, predictor: {{type: tensorflow, path: predictor.py, model: {TF2}}}}}"
    assert run(project(text, PREDICTOR)).post(json={"x": [1, 2, 5]}).text == '{"y":[2.5,3.0,4.5]}\n'


@needs_testdata
def test_examples_as_bytes_under_a_chosen_signature(run, project):
    server = run(project(f"predictor: {{model: {TF1}, signature_key: regress_x_to_y2}}"))
    example = tf.train.Example(features={"feature": {"x": {"float_list": {"value": [5]}}}})
    encoded = base64.b64encode(example.SerializeToString()).decode()
    assert server.predict([{"b64": encoded}]) == {"outputs": [[5.5]]}
    refusal = server.post(json=["no example"])
    assert refusal.status_code == 400
    assert "the model refused the input" in refusal.json()["error"]


@needs_testdata
def test_zip_from_s3(run, bucket):
    files = {f"export/{k}": v for k, v in models.read_files(TF1 / "00000123").items()}
    assert run(bucket.put("m.zip", models.zipped(files))).predict([[2]]) == {"y": [[3]]}


@needs_testdata
def test_predictor_that_uses_tensorflow_and_the_stub(fake_tf_serving, project, serve):
    predictor = """
        import tensorflow as tf
        from tensorflow_serving.apis import predict_pb2

        class TensorFlowPredictor:
            def __init__(self, tensorflow_client):
                self.client = tensorflow_client

            def predict(self, payload):
                request = predict_pb2.PredictRequest(
                    model_spec={"name": "half", "signature_name": "serving_default"},
                    inputs={"x": tf.make_tensor_proto([[2.0]])},
                )
                reply = self.client.stub.Predict(request, 60)
                ours = self.client.predict({"x": tf.constant([[4.0]])})["y"]
                return [tf.make_ndarray(reply.outputs["y"]), ours, str(ours.dtype)]
    """
    fake_tf_serving.load("half", TF1, [123])
    address = f"{{address: '127.0.0.1:{fake_tf_serving.port}', model_name: half}}"
    server = serve(project(f"predictor: {{path: predictor.py, tf_serving: {address}}}", predictor))
    assert server.predict({}) == [[[3]], [[4]], "float32"]


VALUES = {
    "float16": [0.5, 2048],
    "bfloat16": [0.5, -3],
    "float32": [0.1, 3.4e38],
    "float64": [0.1, 1e308],
    "bool": [True, False],
    "string": ["é", ""],
    **{f"int{bits}": [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1] for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": [0, 2**bits - 1] for bits in (8, 16, 32, 64)},
    **{name: [0, 127] for name in ("qint8", "quint8", "qint16", "quint16", "qint32")},
}


def save_echo(folder, names):
    specs = [tf.TensorSpec(None, name, name) for name in names]
    module = tf.Module()
    module.echo = tf.function(lambda *inputs: dict(zip(names, inputs, strict=True)))
    tf.saved_model.save(module, str(folder), module.echo.get_concrete_function(*specs))
    return folder


def test_every_type_in_any_rank(run, tmp_path):
    server = run(save_echo(tmp_path / "echo", list(VALUES)))
    for shaped in (lambda x: x, lambda x: x[1], lambda x: [x, x[::-1]], lambda x: []):
        payload = {name: shaped(each) for name, each in VALUES.items()}
        assert server.predict(payload) == payload


def test_complex_values(run, project, tmp_path):
    code = PREDICTOR.replace("self.client.predict(payload)", "str(self.client.predict([1 + 2j]))")
    folder = project("predictor: {path: predictor.py, model: m}", code)
    shutil.move(save_echo(tmp_path / "echo", ["complex64"]), folder / "m")
    assert run(folder).predict({}) == "{'complex64': array([1.+2.j], dtype=complex64)}"


def test_tf1_graph_with_a_table_and_an_asset(run, tmp_path):
    (tmp_path / "labels.txt").write_text("cat\ndog\n")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        index = tf.compat.v1.placeholder(tf.int64, [None])
        source = tf.lookup.TextFileInitializer(
            str(tmp_path / "labels.txt"), tf.int64, -1, tf.string, -2
        )
        label = tf.compat.v1.lookup.StaticHashTable(source, "?").lookup(index)
        tf.compat.v1.saved_model.simple_save(
            session,
            str(tmp_path / "m"),
            {"index": index},
            {"label": label, "index": tf.identity(index)},
            tf.compat.v1.tables_initializer(),
        )
    (tmp_path / "labels.txt").unlink()
    records = run(tmp_path / "m").predict([{"index": 1}, {"index": 7}])
    assert records == [{"index": 1, "label": "dog"}, {"index": 7, "label": "?"}]


def test_tf1_reference_output_and_examples_declared_as_floats(run, tmp_path):
    v1 = tf.compat.v1
    info, define = v1.saved_model.build_tensor_info, v1.saved_model.build_signature_def
    with tf.Graph().as_default(), v1.Session() as session:
        total = v1.Variable(1.0, use_resource=False)
        delta, serialised = v1.placeholder(tf.float32), v1.placeholder(tf.string)
        x = v1.parse_example(serialised, {"x": v1.FixedLenFeature([1], tf.float32)})["x"]
        misdeclared = info(serialised)
        misdeclared.dtype = tf.float32.as_datatype_enum
        signatures = {
            "get": define({}, {"total": info(total)}),
            "serving_default": define({"d": info(delta)}, {"total": info(total.assign(delta))}),
            "regress": define(
                {"inputs": misdeclared}, {"outputs": info(2 * x)}, "tensorflow/serving/regress"
            ),
        }
        assert tf.as_dtype(signatures["get"].outputs["total"].dtype).name == "float32_ref"
        session.run(total.initializer)
        builder = v1.saved_model.Builder(str(tmp_path / "m"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    server = run(tmp_path / "m")
    assert server.predict({"d": 5}) == {"total": 5}
    body = {"signature_name": "get", "inputs": {}}
    assert server.predict(body, "/v1/models/m:predict") == {"outputs": 5}
    body = {"signature_name": "regress", "examples": [{"x": 3.0}]}
    assert server.predict(body, "/v1/models/m:regress") == {"results": [6]}


def test_keras_export(run, tmp_path):
    layers = tf.keras.layers
    model = tf.keras.Sequential([layers.Input([4], name="x"), layers.Dense(3, "softmax")])
    model.export(str(tmp_path / "m"), verbose=False)
    x = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)
    (y,) = run(tmp_path / "m").predict(x.tolist()).values()
    np.testing.assert_allclose(y, model(x).numpy(), rtol=1e-5)


def save_scaling(folder, factor):
    module = tf.Module()
    module.k = tf.Variable(tf.fill([5_000_000], float(factor)))
    module.scale = tf.function(lambda x: {"y": x * module.k[-1]})
    call = module.scale.get_concrete_function(tf.TensorSpec([None], "float32", "x"))
    tf.saved_model.save(module, str(folder), call)
    return models.read_files(folder)


def test_versions_are_gated_swapped_and_freed(run, project, tmp_path):
    def upload(number, factor):
        files = save_scaling(tmp_path / f"export-{number}", factor)
        publish(folder / f"m/{number}", files | {"examples.jsonl": lines(doubling(number))})

    folder = project(spec())
    upload(1, 1)
    server, sizes = run(folder), []
    with traffic(server, [1]) as seen:
        upload(2, 9)
        assert "expected 2, got 9.0" in server.error_of("2")
        for number in range(3, 11):
            upload(number, number)
            server.until_states({"2": "failed", str(number): "serving"})
            server.until("cortex_models_in_memory", 1)
            sizes.append(server.metrics()["cortex_resident_memory_bytes"])
    assert seen <= {(200, str(n), f'{{"y":[{n}.0]}}') for n in range(1, 11) if n != 2}
    assert min(sizes[-3:]) < max(sizes[:2]) + 60e6  # a leak would add 80 MB or more


def test_damaged_export_is_named(refused, tmp_path):
    folder = save_echo(tmp_path / "m", ["float32"])
    shutil.rmtree(folder / "variables")
    (folder / "saved_model.pb").write_bytes((folder / "saved_model.pb").read_bytes()[:-9])
    log = refused(folder)
    assert "saved_model.pb cannot be read" in log and "Traceback" not in log


@pytest.mark.parametrize(
    "name", ["float32", "float64", "int32", "int64", "uint64", "bool", "string"]
)
def test_flat_form_is_protobufs_json(name):
    values = VALUES[name] + [np.nan, -np.inf] * name.startswith("float")
    proto = in_typed_fields([values], tf.as_dtype(name))
    (expected,) = (x for key, x in MessageToDict(proto).items() if key.endswith("Val"))
    assert flat_list(tf.make_ndarray(proto)) == expected
