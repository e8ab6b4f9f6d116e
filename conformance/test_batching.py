"""A real model is batched in float32, and not once it is quantised."""

from pathlib import Path

import pytest

from tests.support.concurrent_requests import ask_together, count_batched, repeat_until
from tests.support.server import ROOT

SPEC = "predictor: {path: predictor.py, model: model, threads_per_process: 8}\n"
LENGTH_LIMIT = "sentence_bert_config.json"
DISTINCT = [
    {"text": f"the {animal} sat on the {place}"}
    for animal in ("cat", "dog", "bird", "horse")
    for place in ("mat", "roof")
]


@pytest.fixture
def serve_minilm(project, serve):
    from huggingface_hub import hf_hub_download

    def download(name, owner="Xenova"):
        return Path(hf_hub_download(f"{owner}/all-MiniLM-L6-v2", name)).read_bytes()

    def serve_minilm(name):
        files = {
            "model/model.onnx": download(f"onnx/{name}.onnx"),
            "model/tokenizer.json": download("tokenizer.json"),
            f"model/{LENGTH_LIMIT}": download(LENGTH_LIMIT, "sentence-transformers"),
        }
        predictor = (ROOT / "benchmarks/minilm/predictor.py").read_text()
        return serve(project(SPEC, predictor, files))

    return serve_minilm


def test_quantised_minilm_runs_unbatched(serve_minilm):
    """It scales each layer's input by the range of the whole batch."""
    server = serve_minilm("model_quantized")
    server.expect('batching is off.*the operator "DynamicQuantizeLinear"')
    alone = [(200, server.predict(payload)) for payload in DISTINCT]
    for _ in range(5):
        assert ask_together(server, DISTINCT) == alone
    assert server.metrics()["cortex_batch_size_count"] == 0


def test_minilm_in_float32_is_batched(serve_minilm):
    server = serve_minilm("model")
    alone = [
        (200, {"embedding": pytest.approx(server.predict(x)["embedding"], rel=1e-5, abs=1e-6)})
        for x in DISTINCT
    ]

    def step():
        assert ask_together(server, DISTINCT) == alone

    repeat_until(lambda: count_batched(server) > 100 or "batching is off" in server.log, step)
    assert "batching is off" not in server.log
