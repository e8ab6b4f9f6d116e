"""Checks that a Hugging Face model is stored, batched, versioned and scored as any other is."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from openapi_spec_validator import validate

from tests.support import hub, models, publishing
from tests.support.hub import TEXTS, TinyModel, assert_close, sentence_files, unit
from tests.support.process import eventually
from tests.support.server import CORTEX, reply_on

MODEL = TinyModel()
UNNEEDED = ("pytorch_model.bin", "tf_model.h5", "onnx/model_O4.onnx", "openvino/m.xml", "README.md")


@pytest.mark.parametrize(
    ("family", "weights"), [("bert", "model.safetensors"), ("electra", "onnx/model.onnx")]
)
def test_only_the_needed_files_are_downloaded(serve, bucket, tmp_path, family, weights):
    files = TinyModel(model_type=family).files() | sentence_files()
    files["onnx/model.onnx"] = hub.export(MODEL.weights["embeddings.word_embeddings.weight"])
    for name, content in (files | dict.fromkeys(UNNEEDED, "unused")).items():
        bucket.put(f"m/{name}", content)
    assert len(serve(f"{bucket.url}/m").predict({"inputs": "a cat"})) == hub.WIDTH
    (copy,) = (tmp_path / "cache").glob("models/*/*/files")
    expected = files.keys() - {"model.safetensors", "onnx/model.onnx"} | {weights}
    assert models.read_files(copy).keys() == expected


def test_pickled_weights_are_refused_before_their_download(refused, bucket):
    for name, content in {"config.json": "{}", "pytorch_model.bin": "x"}.items():
        bucket.put(f"m/{name}", content)
    log = refused(f"{bucket.url}/m")
    assert "--allow-pickle" in log and "downloading" not in log


def test_batches_join_only_requests_with_the_same_parameters(serve, project):
    spec = "predictor: {models: {path: m}}\nbatching: {max_wait: 50ms}"
    server = serve(project(spec, files=publishing.inside("m", MODEL.files())))
    asked = [(text, normalises) for text in TEXTS * 2 for normalises in (True, False)]

    def call(text, normalises):
        expected = MODEL.vectors([text])[0]
        reply = server.predict({"inputs": text, "normalize": normalises})
        assert_close(reply, unit(expected) if normalises else expected)

    with ThreadPoolExecutor(len(asked)) as pool:
        list(pool.map(call, *zip(*asked, strict=True)))
    metrics = server.metrics()
    assert metrics["cortex_batch_size_sum"] > metrics["cortex_batch_size_count"] > 0


def test_short_request_passes_more_long_ones_than_there_are_threads(serve, project):
    spec = "predictor: {models: {path: m}}\nlimits: {max_texts: 100000, timeout: 0}"
    server = serve(project(spec, files=publishing.inside("m", MODEL.files())))
    callers = [server.send({"inputs": ["ab " * 30] * 20_000}) for _ in range(5)]
    eventually(
        lambda: (
            server.metrics()["cortex_calls_running"] and not server.metrics()["cortex_queue_depth"]
        )
    )
    assert_close(server.predict({"inputs": ["a cat"]}), MODEL.vectors(["a cat"]))
    assert server.metrics()["cortex_requests_in_flight"] == len(callers)
    for caller in callers:
        caller.close()
    server.until("cortex_calls_running", 0)


def test_gate_refuses_another_width_and_a_shadow_other_vectors(serve, project):
    spec = publishing.spec(top="rollout: {mode: shadow, share: 1, min_requests: 5}")
    folder = project(spec, files=publishing.inside("m/1", MODEL.files()))
    server = serve(folder)
    wider = MODEL.files() | sentence_files({"pooling_mode": ["mean", "max"]})
    publishing.publish(folder / "m/2", wider)
    assert 'the output "embedding" was float32[N, 16]' in server.error_of("2")
    with publishing.traffic(server, {"input": "a cat"}, 1, "/v1/embeddings") as seen:
        publishing.publish(folder / "m/3", TinyModel(seed=1).files())
        assert "agree" in server.error_of("3")
        publishing.publish(folder / "m/4", MODEL.files())
        eventually(lambda: server.states().get("4") == "serving")
    assert {status for status, _, _ in seen} == {200}
    assert len({body for _, _, body in seen}) == 1


def test_classifier_is_tracked_described_and_on_the_tensor_protocols(serve, project):
    model = TinyModel(labels=["no", "yes"])
    spec = (
        "name: m\npredictor: {models: {path: m}}\ntracker: {model_type: classification, key: label}"
    )
    server = serve(project(spec, files=publishing.inside("m", model.files())))
    label = ["no", "yes"][model.logits("a cat").argmax()]
    assert server.predict({"inputs": "a cat"})[0][0]["label"] == label
    assert server.metrics()[f'cortex_predictions_total{{class="{label}"}}'] == 1
    tensor = {"name": "text", "datatype": "BYTES", "shape": [1], "data": ["a cat"]}
    assert server.predict({"inputs": [tensor]}, "/v2/models/m/infer")["outputs"][0]["data"] == [
        label
    ]
    (row,) = server.predict({"instances": ["a cat"]}, "/v1/models/m:predict")["predictions"]
    assert row["label"] == label
    document = server.request("GET", "/openapi.json").json()
    validate(document)
    assert "top_k" in json.dumps(document["paths"]["/predict"])
    example = server.request("GET", "/console/api").json()["example"]
    assert server.post(data=example).status_code == 200
    with server.connect() as caller:
        caller.sendall(b'POST /predict HTTP/1.1\r\nContent-Length: 19\r\n\r\n{"inputs":"\\ud800"}')
        assert reply_on(caller).status == 400


def test_predictor_takes_the_model_as_its_client(serve, project):
    code = """
        class HuggingFacePredictor:
            def __init__(self, huggingface_client):
                self.client = huggingface_client

            def predict(self, payload):
                if "input" in payload:
                    return self.client.predict(payload["input"])
                return self.client.predict({"inputs": payload["title"]})
    """
    spec = "predictor: {type: huggingface, path: predictor.py, models: {path: m}}"
    server = serve(project(spec, code, publishing.inside("m", MODEL.files())))
    assert_close(server.predict({"title": "a cat"}), MODEL.vectors(["a cat"])[0])
    reply = server.predict({"input": "a cat"}, "/v1/embeddings")
    assert_close([reply["data"][0]["embedding"]], MODEL.vectors(["a cat"]))
    assert reply["usage"]["total_tokens"] == 6


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("texts.csv", '\ufeffid,review\r\n1,a cat\r\n2,"b, dog"\r\n3,' + "a" * 100_001 + "\r\n"),
        (
            "texts.jsonl",
            publishing.lines(
                {"id": 1, "text": "a cat"}, {"id": 2, "inputs": "b, dog"}, {"id": 3, "text": 7}
            ),
        ),
    ],
    ids=["csv", "jsonl"],
)
def test_job_embeds_a_file_and_a_bad_row_fails_alone(launch, tmp_path, name, content):
    models.write_files(tmp_path, {name: content})
    flags = "--input", tmp_path / name, "--output", tmp_path / "out", "--keep", "id"
    submit = partial(launch, "submit", MODEL.write(tmp_path / "m"), *flags, command=(CORTEX, "job"))
    if name == "texts.csv":
        assert (job := submit()).wait() == 1 and "choose one with --columns" in job.log
    submit(*["--columns", "review"] * (name == "texts.csv")).wait()
    (results,) = (tmp_path / "out").glob("results*.jsonl")
    *good, bad = map(json.loads, results.read_text().splitlines())
    assert_close([x["result"]["embedding"] for x in good], MODEL.vectors(["a cat", "b, dog"]))
    assert "error" in bad


@pytest.mark.parametrize(("family", "has_torch"), [("bert", False), ("electra", True)])
def test_image_has_pytorch_only_if_the_model_needs_it(launch, tmp_path, family, has_torch):
    folder = TinyModel(model_type=family).write(tmp_path / "m", dict.fromkeys(UNNEEDED, "unused"))
    command = launch(folder, "--no-build", "-o", tmp_path / "out", command=(CORTEX, "image"))
    assert command.wait() == 0, command.log
    files = models.read_files(tmp_path / "out")
    extras = files["packages/extras.txt"].decode()
    assert "tokenizers" in extras and ("torch" in extras) == has_torch
    assert not [name for name in files if name.endswith(UNNEEDED)]
