"""Several APIs on one port: their routes, protocols, queues and metrics, and splitters."""

import pickle
import signal
from collections import Counter

import cohere
import openai
import pytest
from sklearn.linear_model import LinearRegression

import cortex
from tests.support import models
from tests.support.grpc_caller import MODELS, V2
from tests.support.hub import TinyModel, assert_close, sentence_files
from tests.support.process import eventually
from tests.support.publishing import inside
from tests.support.server import reply_on

TRIPLES = pickle.dumps(LinearRegression().fit([[0], [1]], [0, 3]))


def test_targets_of_different_kinds_answer_by_name_in_every_protocol(serve, tmp_path, engine):
    reranker = TinyModel(labels=["LABEL_0"])
    files = {"double.onnx": models.times(2), "triple.pkl": TRIPLES}
    files |= inside("embed", TinyModel().files() | sentence_files())
    folder = models.write_files(tmp_path / "m", files | inside("rerank", reranker.files()))
    names = "double.onnx", "triple.pkl", "embed", "rerank"
    server = serve(*(folder / x for x in names), "--allow-pickle", "--grpc-port=0")

    assert server.predict([1, 2], "/double/predict") == {"y": [2, 4]}
    assert server.predict([[2]], "/triple/predict")["prediction"] == pytest.approx([6])
    unnamed = server.post(json=[1])
    assert unnamed.status_code == 404 and "/double/predict" in unnamed.text
    assert server.predict({"inputs": [3]}, "/v1/models/double:predict") == {"outputs": [6]}
    tensor = {"name": "x", "shape": [1], "datatype": "FP32"}
    inferred = server.predict({"inputs": [tensor | {"data": [4]}]}, "/v2/models/double/infer")
    assert inferred["outputs"][0]["data"] == [8]
    request = {"model_name": "double", "inputs": [tensor | {"contents": {"fp32_contents": [1]}}]}
    assert server.grpc.call(V2, "ModelInfer", request).model_name == "double"
    assert server.grpc.refusal(V2, "ModelInfer", request | {"model_name": "x"})[0] == "NOT_FOUND"
    status = server.grpc.call(MODELS, "GetModelStatus", {"model_spec": {"name": "triple"}})
    assert len(status.model_version_status) == 1

    url = f"http://127.0.0.1:{server.port}"
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    vector = client.embeddings.create(model="any", input="a cat").data[0].embedding
    assert_close(vector, server.predict({"inputs": "a cat"}, "/embed/predict"))
    assert {each.id for each in client.models.list()} >= {"embed", "rerank"}
    ranked = cohere.ClientV2("none", base_url=url).rerank(model="x", query="a", documents=["b"])
    assert len(ranked.results) == 1

    listed = server.request("GET", "/models").json()["models"]
    assert [each["name"] for each in listed] == ["double", "triple", "embed", "rerank"]
    paths = server.request("GET", "/openapi.json").json()["paths"]
    assert {"/double/predict", "/rerank/predict"} <= paths.keys() and "/predict" not in paths
    metrics = server.request("GET", "/metrics").text
    assert 'cortex_requests_total{api="double",code="200"} 4' in metrics
    assert 'cortex_requests_total{api="triple",code="200"} 1' in metrics


@pytest.mark.parametrize("keys", ["dir: m", "paths: [{name: a, path: m/a}, {name: b, path: m/b}]"])
def test_models_of_different_kinds_share_one_api(project, keys):
    files = {"m/a/model.onnx": models.times(2), "m/b/model.pkl": TRIPLES}
    folder = project(f"predictor: {{models: {{{keys}}}}}", files=files)
    with cortex.load(folder, allow_pickle=True) as api:
        assert api.predict([1], model="a") == {"y": [2]}
        assert api.predict([[1]], model="b")["prediction"] == pytest.approx([3])


def test_a_full_api_does_not_hold_up_another(serve, scripted, engine):
    folder = scripted()
    spec = """
        apis:
        - {name: slow, predictor: {path: predictor.py}, autoscaling: {max_replica_concurrency: 1}}
        - {name: quick, predictor: {path: predictor.py}}
    """
    models.write_files(folder.folder, {"cortex.yaml": spec})
    server = serve(folder)
    with server.send({"wait": 1}, path="/slow/predict") as waiting:
        server.expect("waiting for the latch")
        assert server.post("/slow/predict", json={}).status_code == 503
        assert server.predict({"name": "q"}, "/quick/predict")["calls"] == ["q"]
        folder.open_latch()
        assert reply_on(waiting).status == 200

    more = "        - {name: later, async: true, predictor: {path: predictor.py}}"
    models.write_files(folder.folder, {"cortex.yaml": f"{spec.rstrip()}\n{more}"})
    server.popen.send_signal(signal.SIGHUP)
    server.expect('a restart is needed to run the queue of "later"')
    assert server.post("/later/predict", json={}).status_code == 404


def test_a_cortex_file_is_served_whole_and_its_splitter_splits(serve, project):
    predictor = """
        class PythonPredictor:
            def __init__(self, config):
                self.name = config["name"]

            def predict(self, payload):
                return [self.name]
    """
    entry = (
        "- {{name: {0}, kind: RealtimeAPI, "
        "predictor: {{type: python, path: predictor.py, config: {{name: {0}}}}}}}\n"
    )
    splitter = (
        "- {name: split, kind: TrafficSplitter, networking: {endpoint: all}, apis: ["
        "{name: a, weight: 50}, {name: b, weight: 50}, {name: c, weight: 100, shadow: true}]}"
    )
    server = serve(project("".join(map(entry.format, "abc")) + splitter, predictor))
    answers = Counter(server.predict({}, "/all")[0] for _ in range(40))
    assert answers.keys() == {"a", "b"}
    copied = 'cortex_requests_total{api="c",code="200"} 40'
    eventually(lambda: copied in server.request("GET", "/metrics").text)
    assert server.predict({}, "/b") == server.predict({}, "/b/predict") == ["b"]
