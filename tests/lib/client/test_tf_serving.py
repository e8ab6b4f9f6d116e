import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
import trustme

from cortex.lib.client.tf_connection import CallFailed, StartupRetry, TfServer
from cortex.lib.errors import ModelError
from cortex.lib.protos.messages import message
from tests.support import models
from tests.support.in_process import answer, app_client, refusal
from tests.support.process import TIMEOUT, eventually
from tests.support.publishing import doubling, inside, lines, publish, spec
from tests.support.tf_servables import StatusError
from tests.support.tf_serving import Model, export, info, times

PREDICTOR = """
    class TensorFlowPredictor:
        def __init__(self, tensorflow_client, config):
            self.client = tensorflow_client

        def predict(self, payload):
            return self.client.predict(payload)
"""


def remote(server, options="", predictor="", compat="null"):
    address = f"tf_serving: {{address: '{server.address}', {options}}}"
    return f"{{name: m, compat: {compat}, predictor: {{{address}, {predictor}}}}}"


@pytest.fixture
def client_of(tf_serving, project, tmp_path, statsd):
    """Open the app in this process, with a TF Serving that has the given model as version 1."""
    with ExitStack() as stack:

        def client_of(model, options="", predictor=""):
            tf_serving.start({"m": {1: model}})
            folder = project(remote(tf_serving, options, predictor))
            return stack.enter_context(app_client(folder, tmp_path, statsd))

        yield client_of


def resumed(server, payload):
    """Return the first answer that is not a 503, as gRPC decides when to reconnect."""
    deadline = time.monotonic() + TIMEOUT
    while (response := server.post(json=payload)).status_code == 503:
        assert time.monotonic() < deadline
    return response.json()


def test_server_that_appears_late_and_then_gets_its_model(tf_serving, project, launch):
    server = launch(project(remote(tf_serving, predictor="path: predictor.py"), PREDICTOR))
    server.expect(f"waiting for TF Serving at {tf_serving.address} to answer, for up to 300 s")
    tf_serving.start()
    server.expect('waiting for TF Serving at .* to load the model "m"')
    tf_serving.models = {"m": {7: times(2)}}
    response = server.ready().post(json={"x": [1, 2]})
    assert (response.text, response.headers["X-Model-Version"]) == ('{"y":[2.0,4.0]}', "7")
    assert tf_serving.reloads == []
    assert "downloading" not in server.log


def test_server_that_never_appears(tf_serving, project, refused):
    log = refused(project(remote(tf_serving, "timeout: 300ms")), status=75)
    assert f"error: waited 0.3 s for TF Serving at {tf_serving.address} to answer" in log
    assert "Traceback" not in log


def test_server_that_lacks_the_model(tf_serving, project, refused):
    tf_serving.start({"other": {1: times(2)}})
    log = refused(project(remote(tf_serving, "startup_timeout: 2s, model_name: churn")), status=75)
    assert 'to load the model "churn" (NOT_FOUND: Servable not found' in log.splitlines()[-1]


@pytest.mark.parametrize("code", ["PERMISSION_DENIED", "UNIMPLEMENTED", "INVALID_ARGUMENT"])
def test_permanent_error_is_not_retried(tf_serving, project, refused, code):
    tf_serving.start().refusal = StatusError(code, "no")
    log = refused(project(remote(tf_serving)))
    assert f"cannot be used ({code}: no)" in log


def test_http_port_is_not_waited_for(tf_serving, project, refused, serve, tmp_path):
    (tmp_path / "m.onnx").write_bytes(models.times(2))
    port = serve(tmp_path / "m.onnx").port
    log = refused(project(remote(tf_serving, "timeout: 20s")), "--tf-serve-port", port)
    assert "give its gRPC port" in log


def test_tries_are_quick_at_first_and_end_after_five_minutes():
    pauses = []

    def attempt(timeout):
        raise CallFailed("UNAVAILABLE", "refused")

    retry = StartupRetry(TfServer("a:1", 1, 300, None), lambda: sum(pauses), pauses.append)
    with pytest.raises(ModelError, match="waited 300 s"):
        retry.run(attempt, "m")
    assert pauses[:8] == [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 2, 2]
    assert sum(pauses) == pytest.approx(300)


@pytest.mark.parametrize(
    ("keys", "wanted", "chosen"),
    [
        (["only", "__saved_model_init_op"], "null", "only"),
        (["a", "predict", "serving_default"], "null", "predict"),
        (["a", "serving_default"], "null", "serving_default"),
        (["a", "predict"], "a", "a"),
    ],
)
def test_choice_of_signature(client_of, tf_serving, keys, wanted, chosen):
    answer(client_of(times(2, keys=keys), predictor=f"signature_key: {wanted}"), [1])
    assert tf_serving.asked[-1].signature_name == chosen


@pytest.mark.parametrize(
    ("model", "wanted", "problem"),
    [
        (times(2, keys="ab"), "null", 'signatures "a", "b"; choose one with signature_key'),
        (times(2, keys="ab"), "c", 'no signature "c" .* expected one of "a", "b"'),
        (times(2, inputs={"x": {"name": "x:0"}}), "null", "no signature that can be called"),
        (times(2, inputs={"x": {"coo_sparse": {}, "dtype": 1}}), "null", "not a dense tensor"),
    ],
)
def test_no_usable_signature(client_of, model, wanted, problem):
    with pytest.raises(ModelError, match=problem):
        client_of(model, predictor=f"signature_key: {wanted}")


def test_output_of_a_reference_type(client_of):
    client = client_of(times(2, outputs={"y": info() | {"dtype": 101}}))
    assert answer(client, [1]) == {"y": [2]}
    assert '"dtype":"DT_FLOAT_REF"' in client.get("/v1/models/m/metadata").text


@pytest.mark.parametrize(("verb", "result"), [("regress", 6), ("classify", [["", 6]])])
def test_examples_are_serialised_whatever_type_their_input_declares(client_of, verb, result):
    def run(inputs):
        examples = map(message("tensorflow.Example").FromString, inputs)
        return {"y": 2 * np.float32([x.features.feature["x"].float_list.value for x in examples])}

    model = Model(run, {"inputs": info()}, {"y": info(shape=(-1, 1))})
    model.signatures["serving_default"]["method_name"] = f"tensorflow/serving/{verb}"
    model.input_types = {"inputs": info("string")["dtype"]}
    reply = client_of(model).post(f"/v1/models/m:{verb}", json={"examples": [{"x": 3.0}]})
    assert reply.json == {"results": [result]}


def test_reply_over_grpcs_usual_4_mib(tf_serving, project, serve):
    tf_serving.start({"m": {1: Model(lambda x: {"y": np.arange(1_300_000, dtype=np.float32)})}})
    for compat in ("null", "'0.33'"):
        text = remote(tf_serving, "model_name: m", "path: predictor.py", compat)
        assert serve(project(text, PREDICTOR)).predict({"x": [1]}) == {"y": list(range(1_300_000))}


def test_strings_are_text_unless_marked(client_of):
    strings = {"x": info("string")}
    outputs = {"y": info("string"), "y_bytes": info("string")}
    client = client_of(Model(lambda x: {"y": x, "y_bytes": x}, strings, outputs))
    assert answer(client, [{"b64": "/wA="}, "é"]) == {
        "y": [{"b64": "/wA="}, "é"],
        "y_bytes": [{"b64": "/wA="}, {"b64": "w6k="}],
    }
    assert answer(client, {"b64": "YQ=="})["y"] == ["a"]
    assert "expected text, bytes or" in refusal(client, {"x": [{"b64": "no!"}]})
    assert "expected text, bytes or" in refusal(client, {"x": [1]})


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("INVALID_ARGUMENT", 400),
        ("UNAVAILABLE", 503),
        ("DEADLINE_EXCEEDED", 504),
        ("INTERNAL", 500),
    ],
)
def test_failure_gets_its_status(client_of, code, status):
    def fail(x):
        raise StatusError(code, "at /srv/secret")

    response = client_of(Model(fail)).post("/predict", json=[1])
    assert response.status_code == status
    assert ("at <path>" in response.text, "secret" in response.text) == (status == 400, False)


def test_slow_model_gives_504(client_of):
    release = threading.Event()
    client = client_of(
        Model(lambda x: release.wait(TIMEOUT) and {}), "timeout: 50ms, startup_timeout: 1m"
    )
    assert client.post("/predict", json=[1]).status_code == 504
    release.set()


def test_new_version_brings_its_signature(client_of, tf_serving):
    client = client_of(times(2))
    renamed = Model(lambda n: {"m": n + 1}, {"n": info("int64")}, {"m": info("int64")})
    more = Model(
        lambda n: {"m": n, "k": n}, {"n": info("int64")}, {"m": info("int64"), "k": info("int64")}
    )
    for version, model, payload, expected in [
        (2, times(3), {"x": [1]}, {"y": [3]}),
        (3, renamed, {"n": [2**60]}, {"m": [2**60 + 1]}),
        (4, more, {"n": [1]}, {"m": [1], "k": [1]}),
        (5, times(5), [1], {"y": [5]}),
    ]:
        tf_serving.models["m"][version] = model
        response = client.post("/predict", json=payload)
        assert (response.json, response.headers["X-Model-Version"]) == (expected, str(version))
        assert (
            client.post("/predict", json=client.get("/predict").json["example"]).status_code == 200
        )
    assert list(client.get("/predict").json["signatures"]["m"]["inputs"]) == ["x"]
    assert client.post("/predict?version=2", json=[1]).json == {"y": [3]}
    del tf_serving.models["m"][2]
    for version in ("2", "9", "x", "9" * 30):
        assert client.post(f"/predict?version={version}", json=[1]).status_code == 404


def test_answer_is_kept_when_only_the_version_has_changed(client_of, tf_serving):
    """Versions alternate behind a load balancer, during a rollout."""
    client = client_of(times(1))
    for version in (2, 1, 2, 1):
        tf_serving.models = {"m": {version: times(version)}}
        response = client.post("/predict", json=[1])
        assert (response.json["y"], response.headers["X-Model-Version"]) == (
            [version],
            str(version),
        )
    assert len(tf_serving.asked) == 4


def test_each_answer_names_the_version_that_gave_it(tf_serving, project, serve):
    tf_serving.start({"m": {1: times(1)}})
    server = serve(project(remote(tf_serving)))

    def ask(count):
        if count % 25 == 0:
            version = count // 25 + 2
            tf_serving.models = {"m": {version: times(version)}}
        response = server.post(json=[1])
        return response.json() == {"y": [int(response.headers["X-Model-Version"])]}

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(ask, range(200)))


@pytest.mark.parametrize("compat", ["null", "'0.13'", "'0.33'"])
def test_restart_gives_503_and_then_answers(tf_serving, project, serve, compat):
    tf_serving.start({"m": {1: times(2)}})
    text = remote(tf_serving, "model_name: m", "path: predictor.py", compat)
    server = serve(project(text, PREDICTOR))
    tf_serving.stop()
    away = server.post(json={"x": [1]})
    assert (away.status_code, away.headers["Retry-After"]) == (503, "1")
    tf_serving.start()
    assert server.post(json={"x": [1]}).status_code == 503
    tf_serving.models = {"m": {1: times(2)}}
    assert resumed(server, {"x": [1]}) == {"y": [2]}
    assert tf_serving.reloads == []


def test_downloaded_model_is_registered_and_again_after_a_restart(tf_serving, bucket, serve):
    for name, content in (export(9, "9/") | export(10, "10/") | {"models.config": ""}).items():
        bucket.put(f"churn/{name}", content.encode())
    server = serve(f"{bucket.url}/churn", "--tf-serve-port", tf_serving.start().port)
    assert server.predict([1]) == {"y": [10]}
    eventually(
        lambda: tf_serving.finish_loading() == {"churn": [10]}
    )  # 9 was loaded for its signature
    tf_serving.stop()
    tf_serving.reloads.clear()
    assert server.post(json=[1]).status_code == 503
    tf_serving.start()
    assert resumed(server, [1]) == {"y": [10]}
    assert tf_serving.reloads == [["churn"]]


def test_new_weights_under_an_old_number_are_loaded(tf_serving, tmp_path, serve):
    environment = {
        "CORTEX_TF_SERVING_HOST": "127.0.0.1",
        "CORTEX_TF_SERVING_PORT": tf_serving.start().port,
    }
    for factor in (2, 3):
        (tmp_path / "m.zip").write_bytes(models.zipped(export(factor, "export/")))
        server = serve(tmp_path / "m.zip", "--model-dir", tmp_path / "shared", env=environment)
        response = server.post(json=[1])
        assert (response.json(), response.headers["X-Model-Version"]) == ({"y": [factor]}, "1")
        assert [x.is_symlink() for x in (tmp_path / "shared").glob("*/m/*/*.pb")] == [False]
        server.popen.kill()
        server.wait()


STUB_USER = """
    from cortex.lib.protos.messages import message

    class TensorFlowPredictor:
        def __init__(self, tensorflow_client):
            self.stub = tensorflow_client.stub
            self.request = message("tensorflow.serving.PredictRequest")(
                model_spec={"name": "m", "signature_name": "serving_default"}
            )
            self.request.inputs["x"].dtype = 1
            self.request.inputs["x"].float_val.append(1)

        def predict(self, payload):
            (y,) = self.stub.Predict(self.request, timeout=60).outputs["y"].float_val
            return {"y": [y * x for x in payload]}
"""


def test_only_versions_that_load_and_pass_answer(tf_serving, project, serve):
    def checked(factor):
        return {"examples.jsonl": lines(doubling(factor))}

    files = inside("m/1", export(1) | checked(1)) | inside("m/2", export(9) | checked(2))
    folder = project(spec(predictor="path: predictor.py"), STUB_USER, files)
    server = serve(folder, "--tf-serve-port", tf_serving.start().port)
    assert server.states() == {"1": "serving", "2": "failed"}

    publish(folder / "m/3", export("damaged"))
    assert "(DATA_LOSS: not a graph)" in server.error_of("3")
    assert server.predict([1]) == {"y": [1]}
    assert all(each.HasField("version") for each in tf_serving.asked)  # or the highest answers

    (folder / "m/1/saved_model.pb").write_text("8")
    server.expect('version 1 of "m" does not serve: .* got 8.0')
    tf_serving.stop()
    tf_serving.start()
    eventually(lambda: 1 in tf_serving.finish_loading().get("m", ()))
    assert server.predict([1]) == {"y": [1]}


def test_version_that_tf_serving_cannot_load_stops_the_start(tf_serving, tmp_path, refused):
    folder = models.write_files(tmp_path / "m", export("damaged"))
    log = refused(folder / "saved_model.pb", "--tf-serve-port", tf_serving.start().port)
    assert "(DATA_LOSS: not a graph)" in log


def test_without_tensorflow_the_error_says_what_to_install(tmp_path, refused):
    hidden = "import sys; sys.modules['tensorflow'] = None; from cortex.cli import main; main()"
    folder = models.write_files(tmp_path / "m", export(2))
    log = refused(folder, command=[sys.executable, "-c", hidden, "serve"])
    assert "pip install 'cortex-serve[tensorflow]'" in log


def test_python_predictor_may_load_a_saved_model_itself(project, serve):
    code = "class PythonPredictor:\n    def predict(self): return 'mine'"
    folder = project("predictor: {path: predictor.py, model: m}", code, export(2, "m/"))
    assert serve(folder).predict({}) == "mine"


def test_tls(tf_serving, project, serve, refused):
    authority = trustme.CA()
    theirs, ours = authority.issue_cert("127.0.0.1"), authority.issue_cert("client")
    pair = theirs.private_key_pem.bytes(), theirs.cert_chain_pems[0].bytes()
    credentials = grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True)
    tf_serving.start({"m": {1: times(2)}}, credentials)
    files = {
        "ca.pem": authority.cert_pem.bytes(),
        "cert.pem": ours.cert_chain_pems[0].bytes(),
        "key.pem": ours.private_key_pem.bytes(),
    }
    tls = "tls: {ca_file: ca.pem, cert_file: cert.pem, key_file: key.pem}"
    assert serve(project(remote(tf_serving, tls), files=files)).predict([1]) == {"y": [2]}
    for wrong in ("tls: true", "tls: {ca_file: cortex.yaml}"):
        assert "check predictor.tf_serving.tls" in refused(project(remote(tf_serving, wrong)))


def test_messages_stay_out_of_the_default_pool():
    code = (
        "import cortex.models.tf_serving\n"
        "from google.protobuf import descriptor_pool\n"
        "descriptor_pool.Default().FindMessageTypeByName('tensorflow.TensorProto')"
    )
    assert b"KeyError" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
